"""Build an index on Spark, from a DataFrame or a location."""

from typing import Any

from pyspark.sql import DataFrame, SparkSession

from cbir.config import IndexOptions, SparkOptions
from cbir.executors.selection import ExecutorFactory
from cbir.executors.spark.failures import translate_spark_errors
from cbir.filesystem.locations import Location
from cbir.pipelines.indexing.pipeline import IndexSummary, run_indexing
from cbir.pipelines.job import Job
from cbir.spark.sources import open_image_frame, open_vector_frame


def build(
    source: DataFrame | Location,
    index: Location,
    *,
    spark: SparkSession | None = None,
    master: str | None = None,
    remote: str | None = None,
    **options: Any,
) -> IndexSummary:
    """`cbir.build`, always on Spark. A DataFrame runs on its own session.

    It has `id` and `vector`, or `path` and optionally the bytes in `content`. Its `label` and
    other columns are stored as metadata.
    """
    if not isinstance(source, DataFrame):
        factory = ExecutorFactory(spark_options=SparkOptions(master, remote), session=spark)
        with factory.start_if_submitted():
            return run_indexing(Job(factory), source, index, IndexOptions(**options))
    job = Job(ExecutorFactory(session=source.sparkSession))
    options.setdefault("vectors", "vector" in source.columns)
    index_options = IndexOptions(**options)
    with translate_spark_errors():
        opened = open_vector_frame(source) if index_options.vectors else open_image_frame(source)
    return run_indexing(job, opened, index, index_options)
