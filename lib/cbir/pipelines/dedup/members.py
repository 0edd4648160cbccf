"""Verify each component on its files, and split it into groups of a keeper and its copies."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched, groupby
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cbir.executors.base import Dataset, Tables
from cbir.filesystem import Directory
from cbir.matching.coverage import FileRecord
from cbir.matching.keepers import get_sort_key, group_files
from cbir.pipelines.dedup.originals import (
    INDEXED_FILE,
    OriginalReader,
    get_file_identities,
    is_stale,
    parse_file_records,
)
from cbir.pipelines.dedup.self_join import choose_task_count
from cbir.pipelines.job import Job
from cbir.pipelines.operations import (
    choose_partition_count,
    count_values,
    filter_by_value,
    set_columns,
)
from cbir.pipelines.snapshot_tables import read_vector_rows
from cbir.sources.containers.members import LOCATOR
from cbir.store.snapshot import Snapshot

MEMBER = pa.schema(
    [
        ("keeper", pa.string()),  # the path that identifies the group
        ("is_first", pa.bool_()),  # whether this row is that file's
        ("inode", pa.string()),
        ("link_count", pa.int64()),
        ("path", pa.string()),
        ("keep", pa.bool_()),
        ("identical", pa.bool_()),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("file_size", pa.int64()),
        ("side", pa.string()),
        ("label", pa.string()),
        ("relation", pa.string()),
        ("locator", LOCATOR),
    ]
)

_COMPONENT_FILE = INDEXED_FILE.append(pa.field("component", pa.int64()))
# A row is a `MEMBER`, or else stands for a file that is no longer as it was indexed.
_VERIFIED_FILE = MEMBER.append(pa.field("is_stale", pa.bool_()))
_ROWS_PER_BATCH = 10_000


@dataclass(frozen=True)
class Members:
    rows: Dataset  # `MEMBER`
    partition_count: int
    stale_count: int


def verify_components(job: Job, snapshot: Snapshot, components: Dataset) -> Members:
    job.start_stage("verify", "Verifying copies")
    executor = job.executor

    def verify_partition(tables: Tables) -> Tables:
        reader = OriginalReader.open_source(snapshot)
        files = (
            pair
            for table in tables
            for pair in zip(
                table["component"].to_pylist(),
                reader.inspect_files(parse_file_records(table)),
                strict=True,
            )
        )
        rows = (
            row
            for _, pairs in groupby(files, lambda pair: pair[0])
            for row in _verify_component(reader, [file for _, file in pairs])
        )
        for batch in batched(rows, _ROWS_PER_BATCH):
            yield pa.Table.from_pylist(list(batch), _VERIFIED_FILE)

    partition_count = choose_partition_count(executor, snapshot.manifest.image_count)
    datasets = [components, read_vector_rows(executor, snapshot, INDEXED_FILE)]
    files = executor.cogroup(
        datasets, "address", partition_count, _attach_components, _COMPONENT_FILE
    )
    files = executor.repartition(
        files, "component", choose_task_count(executor, snapshot), [("component", "ascending")]
    )
    rows = executor.materialize(executor.map_partitions(files, verify_partition, _VERIFIED_FILE))
    stale_count = count_values(executor, rows, "is_stale")[True]
    members = executor.select_columns(
        filter_by_value(executor, rows, "is_stale", None), MEMBER.names
    )
    return Members(members, partition_count, stale_count)


def create_member(
    keeper: FileRecord, file: FileRecord, side: str, is_covered: bool = True
) -> dict[str, Any]:
    """Return the `MEMBER` row for `file` in the group of `keeper`."""
    keep = file is keeper or not is_covered
    is_identical = file.hash == keeper.hash and not keep
    return {
        "keeper": keeper.path,
        "is_first": file is keeper,
        "inode": file.inode,
        "link_count": file.link_count,
        "path": file.path,
        "label": file.label,
        "keep": keep,
        "relation": "keeper" if keep else "identical" if is_identical else "copy",
        "identical": is_identical,
        "width": file.width,
        "height": file.height,
        "file_size": file.file_size,
        "side": side,
        "locator": file.locator and file.locator.to_dict(),
    }


def _attach_components(components: pa.Table, files: pa.Table) -> Tables:
    files = files.take(pc.index_in(components["address"], files["address"]))
    yield set_columns(files, component=components["component"])


def _verify_component(
    reader: OriginalReader, files: list[FileRecord | None]
) -> Iterator[dict[str, Any]]:
    yield from ({"is_stale": True} for file in files if is_stale(file))
    for keeper, *copies in group_files(
        _drop_aliases(filter(None, files), reader.directory), reader.load_file
    ):
        if copies:
            yield from (create_member(keeper, file, "index") for file in (keeper, *copies))


def _drop_aliases(files: Iterable[FileRecord], directory: Directory) -> Iterator[FileRecord]:
    """Yield `files` less those that are a second path to a better one's directory entry."""
    seen_identities = set[str]()
    for file in sorted(files, key=get_sort_key):
        if seen_identities.isdisjoint(identities := get_file_identities(directory, file)):
            yield file
        seen_identities.update(identities)
