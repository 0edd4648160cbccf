"""Functions from DataFrames to DataFrames, on the caller's session."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import batched
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.functions import arrow_udf
from pyspark.sql.types import ArrayType, BinaryType, DataType, StringType

from cbir.arrays import matrix_to_lists
from cbir.config import SearchOptions, SparkOptions
from cbir.errors import UsageError
from cbir.executors.base import Executor
from cbir.executors.spark.session import open_spark_executor
from cbir.executors.spark.tasks import start_spark_task, use_driver_python
from cbir.features import DEFAULT_FEATURES, resolve_extractor
from cbir.filesystem import open_directory
from cbir.filesystem.locations import Location
from cbir.pipelines.batch.knn import search_routed
from cbir.pipelines.batch.pipeline import build_hit_table
from cbir.pipelines.batch.queries import route_images, route_vectors
from cbir.pipelines.batch.routed import RoutedQueries
from cbir.pipelines.batch.searchers import create_searcher
from cbir.pipelines.batch.texts import route_texts
from cbir.pipelines.decoding import decode_records
from cbir.pipelines.snapshot_tables import get_metadata_fields, read_vector_rows
from cbir.search.searcher import HIT, Searcher, TextSearchOptions
from cbir.sources.records import ImageRecord
from cbir.spark.columns import quote_column
from cbir.spark.sources import FrameSource, open_vector_frame
from cbir.store import schema
from cbir.store.snapshot import Snapshot

_KEY = "_cbir_key"
_PUBLIC_COLUMNS = ("id", "path", "label", "width", "height", "file_size", "date_taken")


def describe(
    frame: DataFrame,
    column: str,
    features: str = DEFAULT_FEATURES,
    *,
    output: str = "descriptors",
    reason: str = "reason",
) -> DataFrame:
    """Add the raw descriptors of a `column` of paths or of image bytes, as `array<float>`.

    Where an image cannot be read, `output` is null and `reason` says why.
    """
    record_column = _get_record_column(frame, column)
    _reject_existing_columns(frame, [output, reason], "choose other names with output= and reason=")
    extractor, directory = resolve_extractor(features), open_directory(".")

    def describe_arrays(arrays: Iterator[pa.Array]) -> Iterator[pa.Array]:
        start_spark_task()
        for array in arrays:
            records = [ImageRecord.from_dict({record_column: value}) for value in array.to_pylist()]
            descriptors = np.zeros((len(records), extractor.dimension_count), np.float32)
            decoded = decode_records(directory, records, extractor.decode_size)
            for batch in batched(enumerate(decoded), extractor.batch_size):
                if pixels := {index: image.pixels for index, (_, image) in batch if image}:
                    descriptors[list(pixels)] = extractor.describe_images(list(pixels.values()))
            reasons = pa.array([record.reason for record in records], pa.string())
            indices = pa.array(np.arange(len(records)), mask=np.asarray(reasons.is_valid()))
            yield pa.StructArray.from_arrays(
                [matrix_to_lists(descriptors).take(indices), reasons], ["descriptors", "reason"]
            )

    # Spark may evaluate a deterministic function once for each use of its result.
    udf = arrow_udf(describe_arrays, "descriptors array<float>, reason string")  # type: ignore[call-overload]
    with use_driver_python(frame.sparkSession):
        described = frame.withColumn(_KEY, udf.asNondeterministic()(quote_column(column)))
    new_columns = {output: F.col(f"{_KEY}.descriptors"), reason: F.col(f"{_KEY}.reason")}
    return described.withColumns(new_columns).drop(_KEY)


def nearest(
    frame: DataFrame,
    column: str,
    index: Location,
    k: int = SearchOptions.k,
    *,
    text: bool = False,
    prefix: str = "hit_",
    snapshot: int | None = None,
    **options: Any,
) -> DataFrame:
    """Join each row to its `k` best hits, by a `column` of paths, image bytes or vectors.

    With `text`, the strings of `column` are words to search for, not paths.

    Adds `rank`, `path`, `label`, `distance` and `reason`, each after `prefix`. A row with no hit
    is kept once, with nulls; `reason` says why if its query could not be read. The queries are
    described and routed during this call, and the index is scanned when the result is used.
    """
    names = [*HIT.names[1:], "reason"]
    _reject_existing_columns(frame, [prefix + name for name in names], "choose another prefix=")
    opened = Snapshot.open(open_directory(index), snapshot)
    searcher = create_searcher(opened, (TextSearchOptions if text else SearchOptions)(k, **options))
    column_type = _get_column_type(frame, column)
    if text and not isinstance(column_type, StringType):
        raise UsageError(f"the column holds {column_type.simpleString()}; `text` needs strings")
    value = quote_column(column)
    keyed = frame.withColumn(_KEY, F.concat_ws(":", F.xxhash64(value), F.xxhash64(F.lit(1), value)))
    queries = keyed.select(F.col(_KEY).alias("id"), value.alias("value")).dropDuplicates(["id"])
    with open_spark_executor(SparkOptions(), frame.sparkSession) as executor:
        queries = queries.repartition(executor.parallelism, "id")
        routed = _route_queries(executor, searcher, queries)
        if not isinstance(routed.rows, pa.Table):  # the executor's stored rows end with this block
            checkpoint = executor.to_frame(routed.rows).localCheckpoint()
            routed = replace(routed, rows=executor.from_frame(checkpoint, routed.rows.schema))
        failures = executor.to_frame(executor.from_table(routed.skipped))
        hits = executor.to_frame(search_routed(executor, searcher, routed, build_hit_table, HIT)[0])
    hits = hits.unionByName(failures.toDF("query", "reason"), allowMissingColumns=True)
    hits = hits.select(
        F.col("query").alias(_KEY), *(F.col(name).alias(prefix + name) for name in names)
    )
    return keyed.join(hits, _KEY, "left").drop(_KEY)


def read(spark: SparkSession, index: Location, snapshot: int | None = None) -> DataFrame:
    """Return a row per indexed image: its attributes, `vector`, `cluster` and any `metadata`."""
    opened = Snapshot.open(open_directory(index), snapshot)
    fields = [*map(schema.VECTOR_ROW.field, _PUBLIC_COLUMNS), ("vector", pa.list_(pa.float32()))]
    columns = pa.schema([*fields, *get_metadata_fields(opened)])
    with open_spark_executor(SparkOptions(), spark) as executor:
        return executor.to_frame(read_vector_rows(executor, opened, columns)).drop("address")


def _route_queries(executor: Executor, searcher: Searcher, queries: DataFrame) -> RoutedQueries:
    if searcher.reads_texts:
        texts = FrameSource.open(queries.toDF("name", "text"))
        return route_texts(executor, searcher, texts.read_rows(executor, lambda rows: rows))
    if isinstance(_get_column_type(queries, "value"), ArrayType | VectorUDT):
        source = open_vector_frame(queries.withColumnRenamed("value", "vector").dropna())
        return route_vectors(executor, searcher, source.read_vectors(executor, with_metadata=False))
    files = FrameSource.open(queries.toDF("name", _get_record_column(queries, "value")))
    return route_images(
        executor, searcher, files.read_rows(executor, lambda rows: rows), open_directory(".")
    )


def _get_column_type(frame: DataFrame, column: str) -> DataType:
    if column not in frame.columns:
        raise UsageError(f"no column is called {column!r}; choose from {', '.join(frame.columns)}")
    return frame.schema[column].dataType


def _get_record_column(frame: DataFrame, column: str) -> str:
    """Return the column of an `ImageRecord` that holds values like those of `column`."""
    data_type = _get_column_type(frame, column)
    if not isinstance(data_type, StringType | BinaryType):
        raise UsageError(f"the column holds {data_type.simpleString()}; give paths or image bytes")
    return "path" if isinstance(data_type, StringType) else "content"


def _reject_existing_columns(frame: DataFrame, names: list[str], remedy: str) -> None:
    if existing := {name.lower() for name in names} & {name.lower() for name in frame.columns}:
        raise UsageError(f"the DataFrame has a column {min(existing)!r} already; {remedy}")
