"""The tables of a snapshot as datasets. Tasks read the files, since Spark's readers glob paths."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbir.executors.base import Dataset, Executor, SortKeys, Tables
from cbir.filesystem import Directory
from cbir.pipelines.operations import choose_partition_count, set_columns
from cbir.store import layout, parquet, schema
from cbir.store.parquet import DataFile
from cbir.store.rows import read_image_column
from cbir.store.segments import drop_deleted_rows
from cbir.store.snapshot import Snapshot

ROW_POSITION = pa.schema([("cluster", pa.int32()), ("address", pa.int64())])
# `file_index` is an index into `Snapshot.vector_files`.
STORED_POSITION = pa.schema(dict.fromkeys(("cluster", "file_index", "file_row"), pa.int32()))
# Datasets hold a vector as bytes, which Spark copies whole; it converts a list item by item.
VECTOR = pa.field("vector", pa.binary())

_ROWS_PER_TASK = 500_000
_IMAGES_PER_BATCH = 4096


def read_files(
    executor: Executor, directory: Directory, names: Sequence[str], columns: pa.Schema
) -> Dataset:
    def read_file(name: str) -> Tables:
        yield parquet.read_table(directory, name, columns.names)

    task_count = choose_partition_count(executor, len(names), 128, 16)
    return executor.map_items(names, read_file, columns, task_count)


def read_skipped(executor: Executor, snapshot: Snapshot) -> Dataset:
    names = [file.name for file in snapshot.get_table_files("skipped")]
    return read_files(executor, snapshot.directory, names, schema.SKIPPED)


def read_vector_rows(executor: Executor, snapshot: Snapshot, columns: pa.Schema) -> Dataset:
    """Return `columns` of the vectors table, and each row's `ROW_POSITION`."""

    def read_segment(segment_index: int) -> Tables:
        segment, offset = snapshot.segments[segment_index], snapshot.segment_offsets[segment_index]
        yield set_columns(
            snapshot.read_segment(segment_index, columns.names),
            cluster=np.full(segment.row_count, segment.cluster),
            address=np.arange(offset, offset + segment.row_count),
        )

    output_schema = pa.schema([*columns, *ROW_POSITION])
    return _map_indices(executor, snapshot, len(snapshot.segments), read_segment, output_schema)


def read_stored_rows(executor: Executor, snapshot: Snapshot, columns: pa.Schema) -> Dataset:
    """Return `columns` of the live rows of the vectors table, and each one's `STORED_POSITION`."""

    def read_file(file_index: int) -> Tables:
        file = snapshot.vector_files[file_index]
        rows = set_columns(
            snapshot.read_file(file, columns.names),
            cluster=np.full(file.row_count, file.cluster, np.int32),
            file_index=np.full(file.row_count, file_index, np.int32),
            file_row=np.arange(file.row_count, dtype=np.int32),
        )
        yield drop_deleted_rows(file, rows)

    output_schema = pa.schema([*columns, *STORED_POSITION])
    return _map_indices(executor, snapshot, len(snapshot.vector_files), read_file, output_schema)


def _map_indices(
    executor: Executor,
    snapshot: Snapshot,
    count: int,
    read_rows: Callable[[int], Tables],
    output_schema: pa.Schema,
) -> Dataset:
    task_count = choose_partition_count(executor, snapshot.manifest.image_count, _ROWS_PER_TASK)
    return executor.map_items(range(count), read_rows, output_schema, task_count)


def map_image_column(
    executor: Executor,
    directory: Directory,
    rows: Dataset,
    task_count: int,
    column: str,
    function: Callable[[pa.Table, pa.Array], Tables],
    output_schema: pa.Schema,
) -> Dataset:
    """Call `function` on batches of `rows`, and `column` of the images table at `part` and `row`.

    For `keypoints`, the rows that have none are left out.
    """

    def read_partition(tables: Tables) -> Tables:
        for table in tables:
            if column == "keypoints":
                table = table.filter(pc.match_substring(table["part"], layout.KEYPOINTS_TAG))
            for batch in filter(len, table.to_batches(_IMAGES_PER_BATCH)):
                values = read_image_column(
                    directory, batch["part"], batch["row"].to_numpy(), column
                )
                yield from function(pa.table(batch), values)

    sort_keys: SortKeys = [("part", "ascending"), ("row", "ascending")]
    by_part = executor.repartition(rows, "part", task_count, sort_keys)
    return executor.map_partitions(by_part, read_partition, output_schema)


def get_metadata_fields(snapshot: Snapshot) -> list[pa.Field]:
    """Return the `metadata` field of the vectors table in a list, which is empty if it has none."""
    columns = [
        (name, pa.type_for_alias(alias)) for name, alias in snapshot.manifest.metadata_columns
    ]
    return [pa.field("metadata", pa.struct(columns))] if columns else []


def collect_files(executor: Executor, files: Dataset) -> list[DataFile]:
    """Run the tasks that write `files`, a dataset of `schema.FILES`."""
    return list(map(DataFile, *executor.collect(files).to_pydict().values(), strict=True))
