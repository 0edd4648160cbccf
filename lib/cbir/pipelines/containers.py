"""Distribute the containers of a source over tasks, each of which streams its splits."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from cbir.executors.base import Dataset, Executor, Tables
from cbir.filesystem import Directory
from cbir.pipelines.decoding import choose_task_count, format_failure
from cbir.sources.containers.members import (
    LOCATOR,
    ArchiveEntry,
    DamagedContainerError,
    Locator,
    Member,
    Split,
)
from cbir.sources.containers.splits import divide_container, read_split
from cbir.sources.entries import ListingEntry, get_container_format
from cbir.sources.records import ImageRecord

_ENTRY = pa.struct(
    [
        ("path", pa.string()),
        ("modified", pa.float64()),
        ("locator", LOCATOR),
        ("reason", pa.string()),
    ]
)
# A row is a `Split`, or else has the `reason` that the rest of its container cannot be listed.
SPLIT = pa.schema(
    [
        ("container", pa.string()),
        ("size", pa.int64()),
        ("modified", pa.float64()),
        ("split_index", pa.int64()),
        ("split_count", pa.int64()),
        ("entries", pa.list_(_ENTRY)),
        ("status", pa.string()),
        ("reason", pa.string()),
        ("task", pa.int64()),
    ]
)
# The statuses of a `Member` that stands for the lost members of the container at its `path`.
DAMAGED, UNREACHABLE = "damaged", "unreachable"

_ESTIMATED_IMAGE_BYTES = 20_000
_SHARES_PER_CORE = 8  # a tar that is larger than one such share of the work is split


def estimate_image_count(containers: Sequence[ListingEntry]) -> int:
    return sum(container.size // _ESTIMATED_IMAGE_BYTES + 1 for container in containers)


def distribute_splits(
    executor: Executor, directory: Directory, containers: Sequence[ListingEntry]
) -> Dataset:
    """Return the `SPLIT` rows of `containers`, in partitions of about equal bytes."""
    sizes = [max(container.size, 1) for container in containers]
    total_size = sum(sizes)
    task_count = choose_task_count(
        executor, 8 * executor.parallelism + estimate_image_count(containers), total_size
    )
    # A task that gets two shards where others get one would leave cores idle at the end.
    task_count = max(task_count, min(len(containers), 2 * task_count))
    task_size = total_size / task_count
    max_unsplit_tar_size = total_size / (_SHARES_PER_CORE * executor.parallelism)

    def plan_container(item: tuple[ListingEntry, int]) -> Tables:
        container, start = item
        undivided = Split(container.path, container.size, container.modified_time)
        split_count = max(round(container.size / task_size), 1)
        if get_container_format(container.path) == "tar" and container.size < max_unsplit_tar_size:
            split_count = 1

        def build_row(split: Split, **failure: Any) -> pa.Table:
            centre = start + (split.split_index + 0.5) * container.size / split_count
            row = _encode_split(split) | failure | {"task": int(centre / task_size)}
            return pa.Table.from_pylist([row], SPLIT)

        try:
            yield from map(build_row, divide_container(directory, undivided, split_count))
        except (DamagedContainerError, OSError) as error:
            failure = _create_failure(container.path, error)
            yield build_row(undivided, status=failure.status, reason=failure.reason)

    items = list(zip(containers, np.cumsum([0, *sizes[:-1]]).tolist(), strict=True))
    splits = executor.map_items(items, plan_container, SPLIT, executor.parallelism)
    return executor.repartition(splits, "task", task_count)


def iterate_members(directory: Directory, row: dict[str, Any]) -> Iterator[Member]:
    """Yield the members of the `SPLIT` row, the last of which may be `DAMAGED` or `UNREACHABLE`."""
    if row["reason"]:
        yield Member(row["container"], row["status"], reason=row["reason"])
        return
    try:
        yield from read_split(directory, _decode_split(row))
    except (DamagedContainerError, OSError) as error:
        yield _create_failure(row["container"], error)


def iterate_rows(tables: Tables) -> Iterator[dict[str, Any]]:
    """Convert one row at a time, since a `SPLIT` row can have many entries."""
    for table in tables:
        for batch in table.to_batches(1 if table["entries"].null_count < len(table) else None):
            yield from batch.to_pylist()


def iterate_query_records(directory: Directory, tables: Tables) -> Iterator[ImageRecord]:
    """Yield the records of rows that are files or `SPLIT` rows. A failure has its `reason`."""
    for table in tables:
        if "container" not in table.column_names:
            yield from map(ImageRecord.from_dict, table.to_pylist())
            continue
        for row in iterate_rows(iter([table])):
            if row["container"]:
                members = iterate_members(directory, row)
                yield from (_create_record(m) for m in members if m.status == "image" or m.reason)
            else:
                yield ImageRecord.from_dict(row)


def _create_record(member: Member) -> ImageRecord:
    size, locator = len(member.content or b""), member.locator
    return ImageRecord(
        member.path, size, content=member.content, locator=locator, reason=member.reason
    )


def _create_failure(container: str, error: DamagedContainerError | OSError) -> Member:
    status = UNREACHABLE if isinstance(error, OSError) else DAMAGED
    return Member(container, status, reason=format_failure(error))


def _encode_split(split: Split) -> dict[str, Any]:
    entries = (
        None
        if split.entries is None
        else [
            (entry.path, entry.modified_time, entry.locator and tuple(entry.locator), entry.reason)
            for entry in split.entries
        ]
    )
    return dict(zip(SPLIT.names, (*split[:-1], entries), strict=False))


def _decode_split(row: dict[str, Any]) -> Split:
    entries = row["entries"] and [
        ArchiveEntry(
            each["path"], each["modified"], Locator.from_dict(each["locator"]), each["reason"]
        )
        for each in row["entries"]
    ]
    return Split(*(row[name] for name in SPLIT.names[:5]))._replace(entries=entries)
