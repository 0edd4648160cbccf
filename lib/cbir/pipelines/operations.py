"""Relational operations on datasets, built from the methods of `Executor`."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cbir.errors import CbirError
from cbir.executors.base import Dataset, Executor, Tables

ROWS_PER_PARTITION = 200_000  # of a few hundred bytes each, which a cogroup holds at once

type Column = pa.Array | pa.ChunkedArray


def choose_partition_count(
    executor: Executor,
    row_count: int,
    max_row_count: int | None = None,
    min_row_count: int = 10_000,
) -> int:
    """Return a count that keeps partitions under `max_row_count` rows and all cores busy.

    A partition is not split below `min_row_count` rows merely to occupy a core.
    """
    core_count = executor.parallelism
    required_count = -(-row_count // (max_row_count or ROWS_PER_PARTITION))
    if required_count > 1:
        return -(-required_count // core_count) * core_count
    return max(min(core_count, row_count // min_row_count), 1)


def map_tables(
    executor: Executor,
    dataset: Dataset,
    function: Callable[[pa.Table], pa.Table],
    schema: pa.Schema,
) -> Dataset:
    return executor.map_partitions(dataset, partial(map, function), schema)


def filter_rows(
    executor: Executor, dataset: Dataset, predicate: Callable[[pa.Table], Any]
) -> Dataset:
    """Keep the rows for which the mask `predicate(table)` is true."""
    return map_tables(
        executor, dataset, lambda table: table.filter(predicate(table)), dataset.schema
    )


def filter_by_value(executor: Executor, dataset: Dataset, name: str, *values: Any) -> Dataset:
    """Keep the rows whose column `name` holds one of `values`."""
    return filter_rows(executor, dataset, lambda table: has_value(table[name], *values))


def filter_by_membership(
    executor: Executor,
    dataset: Dataset,
    key: str,
    other: Dataset,
    other_key: str,
    partition_count: int,
    *,
    is_member: bool,
) -> Dataset:
    """Semi-join `dataset` with `other` if `is_member`, or else anti-join it."""

    def filter_partition(rows: pa.Table, other_rows: pa.Table) -> Tables:
        yield rows.filter(pc.equal(pc.is_in(rows[key], other_rows[other_key]), is_member))

    datasets = [dataset, executor.select_columns(other, [other_key])]
    return executor.cogroup(
        datasets, [key, other_key], partition_count, filter_partition, dataset.schema
    )


def aggregate_rows(
    executor: Executor,
    dataset: Dataset,
    keys: Sequence[str],
    aggregates: Sequence[tuple[str, str]] = (),
    *,
    merge_in_task: bool = False,
) -> pa.Table:
    """Return `keys`, `count` and each (column, "sum" or "min") of `aggregates`, for each group.

    Without `merge_in_task`, the driver receives a row for each group of each partition.
    """
    functions = [*aggregates, ("count", "sum")]
    names = [*keys, *(name for name, _ in aggregates)]
    inputs = executor.select_columns(dataset, names)
    schema = inputs.schema.append(pa.field("count", pa.int64()))

    def merge_groups(tables: Iterable[pa.Table]) -> Tables:
        result = schema.empty_table()
        for table in tables:
            if "count" not in table.column_names:
                table = table.append_column("count", pa.repeat(1, len(table)))
            groups = pa.concat_tables([result, table]).group_by(keys, use_threads=False)
            columns = [*keys, *(f"{name}_{function}" for name, function in functions)]
            result = groups.aggregate(functions).select(columns).rename_columns(schema.names)
        yield result

    partial_results = executor.map_partitions(inputs, merge_groups, schema)
    if merge_in_task:
        merged = executor.repartition(partial_results, None, 1)
        partial_results = executor.map_partitions(merged, merge_groups, schema)
    return next(merge_groups([executor.collect(partial_results)]))


def count_values(executor: Executor, dataset: Dataset, name: str) -> Counter[Any]:
    """Count the rows by their value in the column `name`, which has few distinct values."""
    return sum_counts(aggregate_rows(executor, dataset, [name]), name)


def sum_counts(groups: pa.Table, key: str) -> Counter[Any]:
    """Add up the `count` of a result of `aggregate_rows` by one of its keys."""
    counts = Counter[Any]()
    for value, count in zip(groups[key].to_pylist(), groups["count"].to_pylist(), strict=True):
        counts[value] += count
    return counts


def count_rows(executor: Executor, dataset: Dataset) -> int:
    def count_partition(tables: Tables) -> Tables:
        yield pa.table({"count": [sum(map(len, tables))]})

    first_column = executor.select_columns(dataset, dataset.schema.names[:1])
    counts = executor.map_partitions(
        first_column, count_partition, pa.schema([("count", pa.int64())])
    )
    return sum(executor.collect(counts)["count"].to_pylist())


def collect_smallest(executor: Executor, dataset: Dataset, key: str, row_count: int) -> pa.Table:
    """Return the `row_count` rows with the smallest `key`, in order."""

    def take_smallest(table: pa.Table) -> pa.Table:
        return table.take(pc.sort_indices(table[key])[:row_count])

    return take_smallest(
        executor.collect(map_tables(executor, dataset, take_smallest, dataset.schema))
    )


def format_failure_example(failures: pa.Table) -> str:
    """Return the first `path` and its `reason` as a clause for an error message."""
    rows = failures[:1].to_pylist()
    return f" ({rows[0]['path']}: {rows[0]['reason']})" if rows else ""


def has_value(column: Column, *values: Any) -> Column:
    return pc.is_in(column, pa.array(values, column.type))


def take_first_by_key(table: pa.Table, key: Column) -> pa.Table:
    """Return the first row of `table` for each distinct value in `key`."""
    return table.take(pc.index_in(pc.unique(key), key))


def join_keys(table: pa.Table, names: Sequence[str]) -> Column:
    """Return one string key for the columns `names`, since `pc.index_in` takes only one."""
    columns = [table[name].cast(pa.string()) for name in names]
    return pc.binary_join_element_wise(*columns, "\0", null_handling="replace")


def set_columns(table: pa.Table, /, **columns: Any) -> pa.Table:
    """Return `table` with each of `columns` replaced or appended. A `str` is repeated."""
    arrays = {
        name: pa.repeat(value, len(table)) if isinstance(value, str) else value
        for name, value in columns.items()
    }
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | arrays)


def build_table(rows: Iterable[Sequence[Any]], schema: pa.Schema) -> pa.Table:
    """Return a table of tuples whose values are in the order of `schema`."""
    columns = list(zip(*rows, strict=True))
    return pa.table(columns, schema=schema) if columns else schema.empty_table()


def find_repeated_value(column: Column) -> tuple[Any, int] | None:
    """Return a value that occurs more than once in `column`, with its count."""
    counts = pc.value_counts(column)
    for row in counts.filter(pc.greater(counts.field("counts"), 1))[:1].to_pylist():
        return row["values"], row["counts"]
    return None


def reject_repeated_paths(table: pa.Table, table_name: str, key_name: str) -> None:
    """`key_name` is what the user's table calls the `path` column."""
    if repeated := find_repeated_value(table["path"]):
        raise CbirError(
            f"{table_name} has the {key_name} {repeated[0]!r} {repeated[1]} times; "
            f"make each {key_name} unique"
        )


def create_empty_dataset(executor: Executor, schema: pa.Schema) -> Dataset:
    return executor.map_items([], iter, schema)
