"""A caller's DataFrame as the source of a pipeline."""

from dataclasses import dataclass
from typing import cast

import pyarrow as pa
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cbir.executors.base import Dataset, Executor
from cbir.executors.spark.executor import SparkExecutor
from cbir.filesystem import open_directory
from cbir.pipelines.inputs import Converter, ImageSource, VectorSource
from cbir.pipelines.operations import map_tables
from cbir.sources.metadata import nest_metadata
from cbir.spark.columns import convert_non_null


@dataclass(frozen=True)
class FrameSource:
    """A `TableSource` that only the executor of the session of `frame` can read."""

    frame: DataFrame
    first_rows: pa.Table
    name: str = "the DataFrame"

    @classmethod
    def open(cls, frame: DataFrame, row_count: int = 0) -> FrameSource:
        """Fetch the first `row_count` rows, with the Arrow types that Spark gives the columns."""
        rows = frame.limit(row_count).toArrow()
        return cls(frame, rows.cast(pa.schema([f.with_nullable(True) for f in rows.schema])))

    def count_rows(self) -> int:
        return self.frame.count()

    def read_rows(self, executor: Executor, convert: Converter) -> Dataset:
        rows = cast(SparkExecutor, executor).from_frame(self.frame, self.first_rows.schema)
        return map_tables(executor, rows, convert, convert(self.first_rows).schema)


def open_image_frame(frame: DataFrame) -> ImageSource:
    """Stored paths stay as `frame` has them, so the source has no root."""
    has_contents = ("content", "binary") in frame.dtypes
    table = FrameSource.open(frame.drop("content") if has_contents else frame)
    nest_metadata(table.first_rows, table.name)  # raises if there is no `path`
    contents = None
    if has_contents:
        content = F.coalesce("content", F.lit(b"")).alias("content")
        contents = FrameSource.open(
            frame.select(F.col("path").cast("string").alias("path"), content).dropna()
        )
    return ImageSource(open_directory("."), "", table, contents)


def open_vector_frame(frame: DataFrame) -> VectorSource:
    """MLlib vectors, dense or sparse, are read as arrays."""
    names = [field.name for field in frame.schema if isinstance(field.dataType, VectorUDT)]
    if names:
        frame = frame.withColumns({name: convert_non_null(name, vector_to_array) for name in names})
    return VectorSource(FrameSource.open(frame, 1))
