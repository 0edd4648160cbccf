"""A job's routed queries: on the driver if one broadcast can hold them, and otherwise stored."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cbir.errors import CbirError
from cbir.executors.base import Dataset, Executor, Tables, concatenate_tables
from cbir.pipelines.batch.blocks import ROUTED, decode_blocks, encode_blocks
from cbir.pipelines.batch.scheduling import ClusterLoads
from cbir.pipelines.operations import (
    aggregate_rows,
    choose_partition_count,
    format_failure_example,
    reject_repeated_paths,
)

MAX_BROADCAST_BYTES = 128 << 20

SKIPPED_QUERY = pa.schema([("path", pa.string()), ("reason", pa.string())])

_NAME = pa.schema([("path", pa.string())])
_CLUSTER_LOAD = pa.schema([(name, pa.int64()) for name in ("cluster", *ClusterLoads._fields)])


@dataclass(frozen=True)
class RoutedQueries:
    rows: pa.Table | Dataset  # `header` and `body` of `ROUTED`
    query_count: int  # of those that could be read
    byte_count: int
    skipped: pa.Table  # `SKIPPED_QUERY`

    @classmethod
    def compute(cls, executor: Executor, rows: Dataset) -> RoutedQueries:
        """Evaluate `rows`, a dataset of `ROUTED`."""
        rows = executor.materialize(rows)
        summary = executor.collect(executor.select_columns(rows, rows.schema.names[2:]))
        query_count, byte_count = (
            sum(summary[name].drop_null().to_pylist()) for name in ("query_count", "byte_count")
        )
        skipped = summary.select(["name", "reason"]).drop_null().rename_columns(SKIPPED_QUERY.names)
        rows = executor.select_columns(rows, ["header", "body"])
        if byte_count <= MAX_BROADCAST_BYTES:
            rows = executor.collect(rows).drop_null()
        return cls(rows, query_count, byte_count, skipped)

    def reject_repeated_ids(self, executor: Executor, source_name: str) -> None:
        def select_names(tables: Tables) -> Tables:
            return (pa.table([block["name"]], schema=_NAME) for block in decode_blocks(tables))

        def check_names(names: pa.Table) -> Tables:
            reject_repeated_paths(names, source_name, "id")
            yield from ()

        if isinstance(self.rows, pa.Table):
            names = concatenate_tables(select_names(iter([self.rows])), _NAME)
            reject_repeated_paths(names, source_name, "id")
        else:
            headers = executor.select_columns(self.rows, ["header"])
            names = executor.map_partitions(headers, select_names, _NAME)
            partition_count = choose_partition_count(executor, self.query_count)
            executor.collect(executor.cogroup([names], "path", partition_count, check_names, _NAME))

    def count_loads(self, executor: Executor, cluster_count: int) -> ClusterLoads:
        def count_partition(tables: Tables) -> Tables:
            loads = ClusterLoads.from_blocks(decode_blocks(tables), cluster_count)
            yield pa.table([np.arange(cluster_count), *loads], schema=_CLUSTER_LOAD)

        if isinstance(self.rows, pa.Table):
            return ClusterLoads.from_blocks(decode_blocks([self.rows]), cluster_count)
        headers = executor.select_columns(self.rows, ["header"])
        counts = executor.map_partitions(headers, count_partition, _CLUSTER_LOAD)
        sums = [(name, "sum") for name in ClusterLoads._fields]
        totals = aggregate_rows(executor, counts, ["cluster"], sums, merge_in_task=True)
        totals = totals.sort_by("cluster")
        return ClusterLoads(*(totals[name].to_numpy() for name in ClusterLoads._fields))


def compute_routes(
    executor: Executor, rows: Dataset, route: Callable[[Tables, list[pa.Table]], Tables]
) -> RoutedQueries:
    """`route` yields the blocks of a partition, and appends failures to its list as `ROUTED`."""

    def route_partition(tables: Tables) -> Tables:
        failures: list[pa.Table] = []
        yield from encode_blocks(route(tables, failures))
        yield from failures

    return RoutedQueries.compute(executor, executor.map_partitions(rows, route_partition, ROUTED))


def require_queries(query_count: int, skipped: pa.Table, source_name: str, noun: str) -> None:
    if not query_count:
        example = format_failure_example(skipped)
        raise CbirError(f"{source_name} has no {noun} that can be read{example}")
