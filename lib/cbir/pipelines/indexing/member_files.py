"""Read the files of the members table, each with its own metadata columns, as one dataset."""

from collections.abc import Iterable

import pyarrow as pa

from cbir.executors.base import Dataset, Executor, Tables, pad_columns
from cbir.filesystem import Directory
from cbir.pipelines.batch.messages import deserialize_tables
from cbir.pipelines.indexing.container_scan import ScanResults
from cbir.pipelines.operations import choose_partition_count, set_columns
from cbir.sources.containers.annotations import ColumnTypes
from cbir.store import parquet, schema
from cbir.store.containers import ContainerState

_PARTS_PER_TASK = 64


def read_member_files(
    executor: Executor,
    directory: Directory,
    states: Iterable[ContainerState],
    column_types: ColumnTypes,
    scan: ScanResults,
) -> Dataset:
    """Return `schema.MEMBERS`, `metadata` if there are `column_types`, and `priority`.

    `priority` is 0 for the current version of a container, and rises for each retained part.
    """
    metadata_type = pa.struct(column_types)
    fields = [*schema.MEMBERS, ("priority", pa.int64())]
    row_schema = pa.schema([*fields, *([("metadata", metadata_type)] if column_types else [])])

    def convert_rows(rows: pa.Table, priority: int = 0) -> pa.Table:
        rows = set_columns(rows, priority=pa.repeat(priority, len(rows)))
        if column_types and "metadata" in rows.column_names:
            values = pa.Table.from_struct_array(rows["metadata"])
            columns = [
                values[name].cast(data_type, safe=False)
                if name in values.column_names
                else pa.nulls(len(rows), data_type)
                for name, data_type in column_types.items()
            ]
            rows = set_columns(
                rows, metadata=pa.table(columns, list(column_types)).to_struct_array()
            )
        return pad_columns(rows, row_schema)

    def read_part(item: tuple[str, int]) -> Tables:
        yield convert_rows(parquet.read_table(directory, item[0]), item[1])

    def decode_parts(tables: Tables) -> Tables:
        for table in tables:
            yield from map(convert_rows, filter(None, deserialize_tables(table["data"])))

    items: list[tuple[str, int]] = []
    for state in states:
        if not (scan.unwritten_parts and state.path in scan.rows_by_container):
            items += ((name, 0) for name in state.parts)
        items += ((name, priority) for priority, name in enumerate(state.retained_parts, 1))
    task_count = choose_partition_count(executor, len(items), _PARTS_PER_TASK, 4)
    datasets = [executor.map_items(items, read_part, row_schema, task_count)]
    if scan.unwritten_parts:
        datasets.append(executor.map_partitions(scan.unwritten_parts, decode_parts, row_schema))
    return executor.materialize(executor.concatenate(datasets))
