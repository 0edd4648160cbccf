"""The stages of the jobs, for your own DataFrames and Spark session."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cbir.spark.frames import describe, nearest, read
    from cbir.spark.indexing import build
    from cbir.spark.transformer import Describer

__all__ = ["Describer", "build", "describe", "nearest", "read"]

# Imported on first use, since `pyspark.ml` is slow to import.
_MODULE_NAMES = {"build": "indexing", "Describer": "transformer"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'cbir.spark' has no attribute {name!r}")
    return getattr(import_module(f"cbir.spark.{_MODULE_NAMES.get(name, 'frames')}"), name)
