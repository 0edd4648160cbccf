"""Choose a keeper for each copy in OTHER, which may overlap the indexed source or link into it."""

from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from cbir.errors import CbirError
from cbir.executors.base import Dataset, Executor, Tables
from cbir.filesystem import Directory, open_directory
from cbir.filesystem.identity import get_identities
from cbir.pipelines.dedup.cross_join import has_access_point
from cbir.pipelines.dedup.members import MEMBER, Members
from cbir.pipelines.inputs import ImageSource
from cbir.pipelines.job import Job
from cbir.pipelines.listing import Listing
from cbir.pipelines.operations import (
    build_table,
    choose_partition_count,
    count_rows,
    filter_by_membership,
    filter_by_value,
    filter_rows,
    join_keys,
    map_tables,
    take_first_by_key,
)
from cbir.store.snapshot import Snapshot

_IDENTITY = pa.schema([("path", pa.string()), ("identity", pa.string())])
# An indexed file, and a path in OTHER that is that file or a link that it depends on.
_OVERLAP = pa.schema([("indexed_path", pa.string()), ("other_path", pa.string())])
_MATCHES_PER_PARTITION = 20_000  # copies, each with up to `CANDIDATE_COUNT` wide rows


def choose_keepers(
    job: Job,
    rows: Dataset,
    snapshot: Snapshot,
    other: ImageSource,
    listing: Listing,
    query_count: int,
) -> Members:
    """Put each copy of the `MATCH` rows in the group of its best indexed file."""
    executor = job.executor
    partition_count = choose_partition_count(executor, query_count, _MATCHES_PER_PARTITION)
    matches = filter_rows(executor, rows, lambda table: table["copy_path"].is_valid())
    stale_files = filter_by_value(executor, rows, "copy_path", None)
    stale_count = count_rows(
        executor, drop_repeats(executor, stale_files, ["indexed_path"], partition_count)
    )
    if stale_count and not count_rows(executor, matches):
        raise CbirError(
            f"the indexed images that {other.name} matches are no longer in {snapshot.source}; "
            "mount its disk, or run `cbir index` first"
        )
    ignore_bucket = has_access_point(open_directory(snapshot.source), other.directory)
    files = filter_by_value(executor, listing.rows, "status", "image")
    identities = [
        map_tables(
            executor, files, partial(_list_identities, other.directory, ignore_bucket), _IDENTITY
        )
    ]
    if listing.containers:
        identities.append(_explode_identities(executor, matches, "copy_path", "member_identities"))
    dependencies = _explode_identities(executor, matches, "indexed_path", "dependencies")
    datasets = [dependencies, executor.concatenate(identities)]
    overlap = executor.cogroup(datasets, "identity", partition_count, _join_identities, _OVERLAP)
    if count_rows(executor, overlap := executor.materialize(overlap)):
        matches = _drop_unsafe_matches(executor, matches, overlap, partition_count)
    members = executor.cogroup([matches], "copy_path", partition_count, _take_best_matches, MEMBER)
    return Members(
        drop_repeats(executor, members, ["path", "side"], partition_count),
        partition_count,
        stale_count,
    )


def _drop_unsafe_matches(
    executor: Executor, matches: Dataset, overlap: Dataset, partition_count: int
) -> Dataset:
    """Drop `matches` of a file with itself, and pairs that would mark each other as copies.

    A file in `overlap` is a copy only of a file outside OTHER, and is then not a keeper.
    """
    semi_join = partial(
        filter_by_membership, executor, partition_count=partition_count, is_member=True
    )
    anti_join = partial(semi_join, is_member=False)
    external_matches = executor.materialize(
        anti_join(matches, "indexed_path", overlap, "indexed_path")
    )
    marked = semi_join(overlap, "other_path", external_matches, "copy_path")
    unmarked = anti_join(overlap, "indexed_path", marked, "indexed_path")
    internal_matches = semi_join(matches, "indexed_path", unmarked, "indexed_path")
    internal_matches = anti_join(internal_matches, "copy_path", overlap, "other_path")
    return executor.concatenate([external_matches, internal_matches])


def drop_repeats(
    executor: Executor, rows: Dataset, keys: list[str], partition_count: int
) -> Dataset:
    def take_distinct(table: pa.Table) -> Tables:
        yield take_first_by_key(table, join_keys(table, keys))

    return executor.cogroup([rows], keys[0], partition_count, take_distinct, rows.schema)


def _explode_identities(
    executor: Executor, matches: Dataset, path_name: str, list_name: str
) -> Dataset:
    def explode_table(table: pa.Table) -> pa.Table:
        lists = table[list_name].combine_chunks()
        paths = table[path_name].take(pc.list_parent_indices(lists))
        return pa.table([paths, lists.flatten()], schema=_IDENTITY)

    return map_tables(executor, matches, explode_table, _IDENTITY)


def _list_identities(directory: Directory, ignore_bucket: bool, files: pa.Table) -> pa.Table:
    rows = (
        (path, identity)
        for path, stamp in zip(files["path"].to_pylist(), files["stamp"].to_pylist(), strict=True)
        for identity in get_identities(directory, path, stamp, ignore_bucket=ignore_bucket)
    )
    return build_table(rows, _IDENTITY)


def _join_identities(dependencies: pa.Table, identities: pa.Table) -> Tables:
    dependencies, identities = (
        take_first_by_key(rows, join_keys(rows, _IDENTITY.names))
        for rows in (dependencies, identities)
    )
    yield dependencies.rename_columns({"path": "indexed_path"}).join(
        identities.rename_columns({"path": "other_path"}),
        "identity",
        join_type="inner",
        use_threads=False,
    )


def _take_best_matches(matches: pa.Table) -> Tables:
    matches = matches.take(pc.sort_indices(matches["rank"]))
    matches = take_first_by_key(matches, matches["copy_path"])
    for name in ("indexed", "copy"):
        yield pa.Table.from_struct_array(matches[name])
