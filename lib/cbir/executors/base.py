"""The `Executor` protocol, which every pipeline is written against."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from cbir.arrays import Floats

type Tables = Iterator[pa.Table]
type PartitionFunction = Callable[[Tables], Iterable[pa.Table]]
type SortKeys = Sequence[tuple[str, Literal["ascending", "descending"]]]

KMEANS_ITERATIONS = 10
KMEANS_SEED = 1
MAX_TASK_ATTEMPTS = 3

_KEY, _SIDE = "cogroup_key", "cogroup_side"


class Dataset(Protocol):
    """Lazy, partitioned rows. Only the executor that created a dataset can evaluate it."""

    @property
    def schema(self) -> pa.Schema: ...


class Handle[Value](Protocol):
    """A picklable reference to a broadcast value."""

    @property
    def value(self) -> Value: ...

    def destroy(self) -> None:
        """Free the value. No task may read it afterwards."""


class Counter(Protocol):
    """A count that tasks increment. It is for progress only: a retried task counts twice."""

    @property
    def value(self) -> int: ...

    def add(self, term: int) -> None: ...


class Executor(Protocol):
    """Runs functions as tasks. A function is pickled, and may run again if its worker dies.

    A function yields tables that have at least the columns of `schema`. They are cast to it.
    """

    name: str
    parallelism: int
    is_single_machine: bool  # whether every task runs on the driver's machine

    def from_table(self, table: pa.Table) -> Dataset:
        """Return a dataset of the rows of `table`, which the driver holds."""

    def map_items[Item](
        self,
        items: Sequence[Item],
        function: Callable[[Item], Iterable[pa.Table]],
        schema: pa.Schema,
        partition_count: int | None = None,
    ) -> Dataset:
        """Call `function` on each of `items`. By default, each item is a partition."""

    def map_partitions(
        self, dataset: Dataset, function: PartitionFunction, schema: pa.Schema
    ) -> Dataset:
        """Call `function` once per partition, on its non-empty tables in order."""

    def concatenate(self, datasets: Sequence[Dataset]) -> Dataset:
        """Return the partitions of all `datasets`, which have the same schema."""

    def repartition(
        self, dataset: Dataset, key: str | None, partition_count: int, sort_keys: SortKeys = ()
    ) -> Dataset:
        """Shuffle rows so that equal values of `key` share a partition, and sort each partition.

        An integer key must not be null, and selects the partition `key % partition_count`. A
        string or binary key is hashed. `key` may be None if `partition_count` is 1.
        """

    def materialize(self, dataset: Dataset) -> Dataset:
        """Store the rows, now or at their first use, so that later uses do not compute them."""

    def collect(self, dataset: Dataset) -> pa.Table:
        """Return all rows on the driver, in partition order."""

    def iterate(self, dataset: Dataset) -> Tables:
        """Yield all rows on the driver, holding at most one partition at a time."""

    def broadcast[Value](self, value: Value) -> Handle[Value]:
        """Send `value` to each worker once, instead of with each task."""

    def create_counter(self) -> Counter: ...

    @contextmanager
    def preload_kmeans(self) -> Iterator[None]:
        """Load what `fit_kmeans` needs while the block runs, if that saves time."""
        yield

    def fit_kmeans(self, dataset: Dataset, cluster_count: int) -> Floats:
        """Return the centroids of `vector`, a list column of distinct points.

        `cluster_count` is at least 2, and at most the row count.
        """

    def select_columns(self, dataset: Dataset, names: Sequence[str]) -> Dataset:
        schema = pa.schema([dataset.schema.field(name) for name in names])
        return self.map_partitions(dataset, iter, schema)

    def filter_less_than(self, dataset: Dataset, name: str, limit: int) -> Dataset:
        """Keep the rows whose column `name` is below `limit`, and not null."""

        def filter_table(table: pa.Table) -> pa.Table:
            return table.filter(pc.less(table[name], limit))

        return self.map_partitions(dataset, partial(map, filter_table), dataset.schema)

    def cogroup(
        self,
        datasets: Sequence[Dataset],
        key: str | Sequence[str],
        partition_count: int,
        function: Callable[..., Iterable[pa.Table]],
        schema: pa.Schema,
    ) -> Dataset:
        """Partition `datasets` alike, and call `function` with a whole table from each.

        `key` names the key column of all datasets, or of each. `function` is not called for a
        partition that has no rows.
        """
        keys = [key] * len(datasets) if isinstance(key, str) else key
        schemas = [dataset.schema for dataset in datasets]
        # The datasets travel as one table, in which equal fields share a column.
        fields = dict.fromkeys((field.name, field.type) for each in schemas for field in each)
        aliases = {field: f"column_{index}" for index, field in enumerate(fields)}
        column_names = [[aliases[field.name, field.type] for field in each] for each in schemas]
        union_schema = pa.schema(
            [
                *((alias, data_type) for (_, data_type), alias in aliases.items()),
                (_KEY, schemas[0].field(keys[0]).type),
                (_SIDE, pa.int8()),
            ]
        )

        def add_side(side: int, tables: Tables) -> Tables:
            for table in tables:
                columns = dict(zip(column_names[side], table.columns, strict=True))
                columns[_KEY] = table[keys[side]]
                columns[_SIDE] = pa.repeat(pa.scalar(side, pa.int8()), len(table))
                yield pad_columns(pa.table(columns), union_schema)

        def split_sides(tables: Tables) -> Iterable[pa.Table]:
            rows = concatenate_tables(tables, union_schema)
            sides = (
                rows.select(names)
                .rename_columns(schemas[side].names)
                .filter(pc.equal(rows[_SIDE], side))
                .combine_chunks()
                for side, names in enumerate(column_names)
            )
            return function(*sides) if rows else ()

        union = self.concatenate(
            [
                self.map_partitions(dataset, partial(add_side, side), union_schema)
                for side, dataset in enumerate(datasets)
            ]
        )
        return self.map_partitions(
            self.repartition(union, _KEY, partition_count), split_sides, schema
        )


def concatenate_tables(tables: Iterable[pa.Table], schema: pa.Schema) -> pa.Table:
    """`pa.concat_tables`, for any number of `tables`."""
    return pa.concat_tables(list(tables) or [schema.empty_table()])


def group_tables(tables: Iterable[pa.Table], min_byte_count: int) -> Tables:
    """Concatenate consecutive `tables` until each result but the last has `min_byte_count`."""
    buffered, byte_count = [], 0
    for table in tables:
        buffered.append(table)
        byte_count += table.nbytes
        if byte_count >= min_byte_count:
            yield _pop_tables(buffered)
            byte_count = 0
    if buffered:
        yield _pop_tables(buffered)


def _pop_tables(tables: list[pa.Table]) -> pa.Table:
    """Concatenate `tables` and empty the list, so that only the result refers to their memory."""
    result = pa.concat_tables(tables)
    tables.clear()
    return result


def pad_columns(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return the columns of `schema`, with nulls for those that `table` lacks."""
    names = set(table.column_names)
    return pa.table(
        [table[f.name] if f.name in names else pa.nulls(len(table), f.type) for f in schema],
        schema=schema,
    )


def apply_function(function: PartitionFunction, schema: pa.Schema, tables: Tables) -> Tables:
    """Yield the non-empty tables of `function(tables)`, cast to `schema`."""
    for table in function(tables):
        if table:
            yield table if table.schema == schema else table.select(schema.names).cast(schema)
