"""The executor whose datasets are DataFrames and whose tasks are `mapInArrow` stages."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, reduce
from typing import cast

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema
from pyspark.sql.types import StructType

from cbir.arrays import Floats
from cbir.executors.base import (
    KMEANS_ITERATIONS,
    KMEANS_SEED,
    Counter,
    Dataset,
    Executor,
    Handle,
    PartitionFunction,
    SortKeys,
    Tables,
    apply_function,
)
from cbir.executors.spark.connect import NullCounter, broadcast_artifact, is_connect_session
from cbir.executors.spark.failures import translate_task_errors
from cbir.executors.spark.tasks import is_local_master, run_partition, use_driver_python

_DISTANCES_PER_BLOCK = 1 << 17
_MIN_RANGE_LENGTH = 1 << 22  # at 8 bytes a row, over spark.sql.autoBroadcastJoinThreshold
_PACKED_SCHEMA = pa.schema([("stream", pa.binary())])


@dataclass(frozen=True)
class _SparkDataset:
    """`function` of each partition of `frame`. Consecutive functions share one Python stage."""

    schema: pa.Schema
    frame: DataFrame | None  # None if there are no rows
    frame_schema: pa.Schema
    function: PartitionFunction | None = None


class SparkExecutor(Executor):
    name = "spark"

    def __init__(self, spark: SparkSession, cleanup: ExitStack) -> None:
        """`cleanup` receives the callbacks that free materialized datasets."""
        self._spark, self._cleanup = spark, cleanup
        self._is_connect = is_connect_session(spark)
        if self._is_connect:  # a range has as many partitions as the cluster has cores
            indices = spark.range(1 << 16).select(F.spark_partition_id().alias("index"))
            self.parallelism = indices.agg(F.max("index")).collect()[0][0] + 1
        else:
            self.parallelism = spark.sparkContext.defaultParallelism
        self.is_single_machine = not self._is_connect and is_local_master(spark.sparkContext.master)

    def from_frame(self, frame: DataFrame, schema: pa.Schema) -> Dataset:
        """Return the dataset of `frame`, whose rows tasks see with the types of `schema`."""
        return _SparkDataset(schema, frame, schema)

    def to_frame(self, dataset: Dataset) -> DataFrame:
        source = cast(_SparkDataset, dataset)
        spark_schema = _convert_schema(source.schema)
        if source.frame is None:
            return self._spark.createDataFrame(source.schema.empty_table(), spark_schema)
        if source.function is None:
            return source.frame
        with use_driver_python(self._spark):
            function = partial(run_partition, source.function, source.frame_schema)
            return source.frame.mapInArrow(function, spark_schema)

    def from_table(self, table: pa.Table) -> Dataset:
        frame = self._spark.createDataFrame(table, _convert_schema(table.schema))
        return self.from_frame(frame, table.schema)

    def map_items[Item](
        self,
        items: Sequence[Item],
        function: Callable[[Item], Iterable[pa.Table]],
        schema: pa.Schema,
        partition_count: int | None = None,
    ) -> Dataset:
        if not items:
            return _SparkDataset(schema, None, schema)
        handle = self.broadcast(items)

        def map_indices(tables: Tables) -> Tables:
            for table in tables:
                for index in table["id"].to_pylist():
                    yield from function(handle.value[index])

        count = min(partition_count or len(items), len(items))
        # Spark estimates a stage's output from its input, and would broadcast it in a caller's
        # join. A filter leaves the estimate of a long range as it is.
        stride = -(-_MIN_RANGE_LENGTH // len(items))
        indices = self._spark.range(0, len(items) * stride, numPartitions=count)
        indices = indices.where(f"id % {stride} = 0").selectExpr(f"id div {stride} as id")
        dataset = self.from_frame(indices, pa.schema([("id", pa.int64())]))
        return self.map_partitions(dataset, map_indices, schema)

    def map_partitions(
        self, dataset: Dataset, function: PartitionFunction, schema: pa.Schema
    ) -> Dataset:
        source = cast(_SparkDataset, dataset)
        previous_function = source.function or iter

        def map_partition(tables: Tables) -> Tables:
            return apply_function(function, schema, iter(previous_function(tables)))

        return _SparkDataset(schema, source.frame, source.frame_schema, map_partition)

    def select_columns(self, dataset: Dataset, names: Sequence[str]) -> Dataset:
        selected, source = super().select_columns(dataset, names), cast(_SparkDataset, dataset)
        if source.frame is None or source.function:
            return selected
        # The other columns then never leave the JVM.
        return self.from_frame(source.frame.select(*names), selected.schema)

    def filter_less_than(self, dataset: Dataset, name: str, limit: int) -> Dataset:
        source = cast(_SparkDataset, dataset)
        if source.frame is None or source.function:
            return super().filter_less_than(dataset, name, limit)
        return self.from_frame(source.frame.where(F.col(name) < limit), source.schema)

    def concatenate(self, datasets: Sequence[Dataset]) -> Dataset:
        sources = [each for each in datasets if cast(_SparkDataset, each).frame is not None]
        if len(sources) < 2:
            return (sources or datasets)[0]
        frame = reduce(lambda first, second: first.union(second), map(self.to_frame, sources))
        return self.from_frame(frame, sources[0].schema)

    def repartition(
        self, dataset: Dataset, key: str | None, partition_count: int, sort_keys: SortKeys = ()
    ) -> Dataset:
        if cast(_SparkDataset, dataset).frame is None:
            return dataset
        frame = self.to_frame(dataset)
        if key is None:
            frame = frame.repartition(1)
        elif pa.types.is_integer(dataset.schema.field(key).type):
            partition_index = F.pmod(key, F.lit(partition_count)).cast("int")
            frame = frame.repartitionById(partition_count, partition_index)
        else:
            frame = frame.repartition(partition_count, key)
        if sort_keys:
            frame = frame.sortWithinPartitions(
                [
                    F.asc_nulls_last(name) if order == "ascending" else F.desc_nulls_last(name)
                    for name, order in sort_keys
                ]
            )
        return self.from_frame(frame, dataset.schema)

    def materialize(self, dataset: Dataset) -> Dataset:
        if cast(_SparkDataset, dataset).frame is None:
            return dataset
        frame = self.to_frame(dataset).persist()
        self._cleanup.callback(frame.unpersist)
        return self.from_frame(frame, dataset.schema)

    def collect(self, dataset: Dataset) -> pa.Table:
        if cast(_SparkDataset, dataset).frame is None:
            return dataset.schema.empty_table()
        with translate_task_errors():
            return self.to_frame(dataset).toArrow().cast(dataset.schema)

    def iterate(self, dataset: Dataset) -> Tables:
        # `toLocalIterator` builds a Python object for each row, so a row holds a whole table.
        packed = self.to_frame(self.map_partitions(dataset, _pack_tables, _PACKED_SCHEMA))
        with translate_task_errors():
            for (stream,) in packed.toLocalIterator():
                yield pa.ipc.open_stream(stream).read_all()

    def broadcast[Value](self, value: Value) -> Handle[Value]:
        if self._is_connect:
            return broadcast_artifact(self._spark, value)
        return self._spark.sparkContext.broadcast(value)

    def create_counter(self) -> Counter:
        return NullCounter() if self._is_connect else self._spark.sparkContext.accumulator(0)

    def fit_kmeans(self, dataset: Dataset, cluster_count: int) -> Floats:
        from pyspark.ml.clustering import KMeans
        from pyspark.ml.functions import array_to_vector

        frame = self.to_frame(dataset)
        estimator = KMeans(
            k=cluster_count,
            seed=KMEANS_SEED,
            maxIter=KMEANS_ITERATIONS,
            initMode="random",
            solver="block",
        )
        with translate_task_errors():
            dimension = frame.select(F.size("vector")).take(1)[0][0]
            # The solver holds a block's distances to every centroid, which must not grow with k.
            block_bytes = max(_DISTANCES_PER_BLOCK // cluster_count, 64) * dimension * 8
            estimator.setMaxBlockSizeInMB(min(block_bytes / 2**20, 1))
            model = estimator.fit(frame.select(array_to_vector(F.col("vector")).alias("features")))
            return np.array(model.clusterCenters(), np.float32)


def _convert_schema(schema: pa.Schema) -> StructType:
    return from_arrow_schema(schema, prefer_timestamp_ntz=True)


def _pack_tables(tables: Tables) -> Tables:
    for table in tables:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        yield pa.table([[sink.getvalue().to_pybytes()]], schema=_PACKED_SCHEMA)
