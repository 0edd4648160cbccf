"""List the images of a directory, of a table of paths, or of a DataFrame of bytes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched

import pyarrow as pa
import pyarrow.compute as pc

from cbir.executors.base import Dataset, Executor, Tables, pad_columns
from cbir.pipelines.inputs import ImageSource, TableSource, read_path_table
from cbir.pipelines.job import Job
from cbir.pipelines.operations import (
    aggregate_rows,
    build_table,
    choose_partition_count,
    count_rows,
    filter_by_value,
    filter_rows,
    has_value,
    map_tables,
    reject_repeated_paths,
    set_columns,
    sum_counts,
    take_first_by_key,
)
from cbir.sources.containers.detection import count_containers
from cbir.sources.containers.members import LOCATOR
from cbir.sources.entries import ListingEntry
from cbir.sources.exclusion import Exclusion
from cbir.sources.listing import get_root_partition, list_partition
from cbir.sources.path_resolution import stat_listed_path
from cbir.store.hashing import hash_content

LISTING = pa.schema(
    [
        ("path", pa.string()),
        ("status", pa.string()),
        ("file_size", pa.int64()),
        ("stamp", pa.string()),
        ("modified", pa.float64()),
        ("reason", pa.string()),
        ("target", pa.string()),
        ("link", pa.bool_()),  # whether there is a `target`
        ("glob", pa.string()),  # that excludes the path
        ("locator", LOCATOR),
    ]
)
REJECTED_STATUSES = ("skipped", "unreachable")

_TASKS_PER_CORE = 8


@dataclass(frozen=True)
class Listing:
    rows: Dataset  # `LISTING`
    counts: Counter[str]  # by status
    image_byte_count: int
    link_count: int  # the images that have a `target`
    matched_globs: frozenset[str]
    containers: Sequence[ListingEntry] = ()  # to be read, sorted by path
    ignored_container_count: int = 0

    @property
    def rejected_count(self) -> int:
        return sum(self.counts[status] for status in REJECTED_STATUSES)

    @property
    def known_image_count(self) -> int | None:
        """None if there are containers, whose images are counted only as they are read."""
        return None if self.containers else self.counts["image"]


def list_images(job: Job, source: ImageSource) -> Listing:
    """List in rounds: a task that reaches its limit leaves `more` rows for the next round."""
    job.start_stage("list", "Listing files")
    executor, directory = job.executor, source.directory
    excluded, exclusion = source.excluded_locations, source.exclusion

    def list_entries(partition: str) -> Tables:
        return _build_tables(
            list_partition(directory, partition, exclude=excluded, exclusion=exclusion)
        )

    def list_remaining(tables: Tables) -> Tables:
        for table in tables:
            for partition in table["path"].to_pylist():
                yield from list_entries(partition)

    if source.contents:
        rows = _list_contents(executor, source.contents)
    elif source.table:
        rows = _stat_paths(executor, source, source.table)
    elif source.containers:
        rows = executor.map_items([source.containers], _build_tables, LISTING)
    else:
        rows = executor.map_items([get_root_partition()], list_entries, LISTING)
    rounds = [_count_entries(executor, source, rows)]
    while remaining_count := rounds[-1].counts.pop("more", 0):
        remaining = filter_by_value(executor, rounds[-1].rows, "status", "more")
        task_count = min(remaining_count, _TASKS_PER_CORE * executor.parallelism)
        remaining = executor.repartition(remaining, "path", task_count)
        rows = executor.map_partitions(remaining, list_remaining, LISTING)
        rounds.append(_count_entries(executor, source, rows))
    listing = _merge_listings(executor, rounds)
    if listing.link_count > 1:
        rows, ignored_count = _ignore_extra_links(executor, listing.rows, listing.link_count)
        listing.counts.update(image=-ignored_count, ignored=ignored_count)
        listing = replace(listing, rows=rows)
    return (
        _collect_containers(executor, source, listing) if listing.counts["container"] else listing
    )


def extend_listing(
    executor: Executor, source: ImageSource, listing: Listing, entries: Dataset
) -> Listing:
    """Return `listing` with `entries`, which have some of the columns of `LISTING`."""
    rows = map_tables(executor, entries, partial(pad_columns, schema=LISTING), LISTING)
    return _merge_listings(executor, [listing, _count_entries(executor, source, rows)])


def select_unreachable_paths(executor: Executor, listing: Listing) -> Dataset:
    """Return the rejected paths that could not be stat'ed, and so may be directories.

    A linked directory whose disk is not mounted is listed as one dangling link.
    """
    rows = filter_by_value(executor, listing.rows, "status", *REJECTED_STATUSES)
    return executor.select_columns(filter_by_value(executor, rows, "stamp", ""), ["path"])


def _count_entries(executor: Executor, source: ImageSource, rows: Dataset) -> Listing:
    if source.exclusion:
        rows = map_tables(executor, rows, partial(_mark_excluded, source.exclusion), LISTING)
    rows = executor.materialize(rows)
    totals = aggregate_rows(executor, rows, ["status", "link", "glob"], [("file_size", "sum")])
    image_totals = totals.filter(has_value(totals["status"], "image"))
    return Listing(
        rows,
        sum_counts(totals, "status"),
        sum(image_totals["file_size"].to_pylist()),
        sum_counts(image_totals, "link")[True],
        frozenset(totals["glob"].drop_null().to_pylist()),
    )


def _mark_excluded(exclusion: Exclusion, entries: pa.Table) -> pa.Table:
    pairs = zip(entries["path"].to_pylist(), entries["status"].to_pylist(), strict=True)
    globs = pa.array(
        [None if status == "more" else exclusion.find_glob(path) for path, status in pairs],
        pa.string(),
    )
    return set_columns(
        entries, status=pc.if_else(globs.is_valid(), "excluded", entries["status"]), glob=globs
    )


def _merge_listings(executor: Executor, listings: Sequence[Listing]) -> Listing:
    return replace(
        listings[0],
        rows=executor.concatenate([listing.rows for listing in listings]),
        counts=sum((listing.counts for listing in listings), Counter[str]()),
        image_byte_count=sum(listing.image_byte_count for listing in listings),
        link_count=sum(listing.link_count for listing in listings),
        matched_globs=frozenset().union(*(listing.matched_globs for listing in listings)),
    )


def _collect_containers(executor: Executor, source: ImageSource, listing: Listing) -> Listing:
    rows = executor.collect(filter_by_value(executor, listing.rows, "status", "container"))
    rows = rows.sort_by("path")
    rows = take_first_by_key(rows, pc.coalesce(rows["target"], rows["path"]))  # of several links
    entries = [
        ListingEntry(*row.values())
        for row in rows.select(range(len(ListingEntry._fields))).to_pylist()
    ]
    if source.reads_containers:
        listing.counts["ignored"] += listing.counts["container"] - len(entries)
        return replace(listing, containers=entries)
    listing.counts["ignored"] += listing.counts["container"]
    return replace(listing, ignored_container_count=count_containers(source.directory, entries))


def _build_tables(entries: Iterable[ListingEntry]) -> Tables:
    for batch in batched(entries, 10_000):
        yield build_table(
            ((*entry, entry.link_target is not None, None, None) for entry in batch), LISTING
        )


def _stat_paths(executor: Executor, source: ImageSource, table: TableSource) -> Dataset:
    directory, root = source.directory, source.root

    def stat_partition(tables: Tables) -> Tables:
        paths = (path for rows in tables for path in rows["path"].to_pylist())
        return _build_tables(e for path in paths for e in stat_listed_path(directory, root, path))

    def drop_repeats(entries: pa.Table) -> Tables:
        yield take_first_by_key(entries, entries["path"])

    partition_count = choose_partition_count(executor, table.count_rows(), min_row_count=100)
    paths = executor.select_columns(read_path_table(executor, table), ["path"])
    paths = executor.repartition(paths, "path", partition_count)
    entries = executor.map_partitions(paths, stat_partition, LISTING)
    return executor.cogroup([entries], "path", partition_count, drop_repeats, LISTING)


def _list_contents(executor: Executor, contents: TableSource) -> Dataset:
    """Bytes have no modification time, so their hash is their stamp."""
    table_name = contents.name

    def build_entries(rows: pa.Table) -> pa.Table:
        entries = set_columns(
            rows.select(["path"]),
            status="image",
            file_size=pc.binary_length(rows["content"]),
            stamp=[hash_content(value.as_py()).hex() for value in rows["content"]],
            link=pa.repeat(False, len(rows)),
        )
        return pad_columns(entries, LISTING)

    def check_paths(entries: pa.Table) -> Tables:
        reject_repeated_paths(entries, table_name, "path")
        yield entries

    partition_count = choose_partition_count(executor, contents.count_rows())
    entries = contents.read_rows(executor, build_entries)
    return executor.cogroup([entries], "path", partition_count, check_paths, LISTING)


def _ignore_extra_links(executor: Executor, rows: Dataset, link_count: int) -> tuple[Dataset, int]:
    """Of several links to one file outside the source, keep the first by path."""

    def is_link(entries: pa.Table) -> pa.ChunkedArray:
        return pc.and_(entries["link"], has_value(entries["status"], "image"))

    def take_first_links(links: pa.Table) -> Tables:
        links = links.sort_by("path")
        yield take_first_by_key(links, links["target"])

    partition_count = choose_partition_count(executor, link_count)
    links = filter_rows(executor, rows, is_link)
    links = executor.cogroup([links], "target", partition_count, take_first_links, LISTING)
    links = executor.materialize(links)
    others = filter_rows(executor, rows, lambda entries: pc.invert(is_link(entries)))
    return executor.concatenate([others, links]), link_count - count_rows(executor, links)
