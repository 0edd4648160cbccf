"""Run a partition function in a Spark task."""

import gc
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import SparkSession

from cbir.errors import CbirError, format_error
from cbir.executors.base import PartitionFunction
from cbir.executors.spark.connect import is_connect_session
from cbir.executors.task_context import start_task

TASK_ERROR_PREFIX = "cbir task failed: "

_LOCAL_MASTER = re.compile(r"local(?:\[[^,]*(?:,\s*(\d+))?\])?")


def run_partition(
    function: PartitionFunction, input_schema: pa.Schema, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    start_spark_task()
    tables = (pa.Table.from_batches([batch]).cast(input_schema) for batch in batches if batch)
    try:
        for table in function(tables):
            yield from table.to_batches()
    except (CbirError, OSError) as error:
        # Only text crosses the JVM, so serialize the error for the driver to parse.
        serialized = json.dumps([type(error).__name__, format_error(error)])
        raise RuntimeError(TASK_ERROR_PREFIX + serialized) from error


def start_spark_task() -> None:
    """Call `start_task` with this task's attempt, and select the task's GPU."""
    context = TaskContext.get()
    assert context
    # Spark SQL copies the session's settings to the local properties of the tasks that it starts.
    max_attempts = get_max_attempts(
        context.getLocalProperty("spark.master"), context.getLocalProperty("spark.task.maxFailures")
    )
    start_task(context.attemptNumber(), max_attempts)
    _freeze_objects(len(sys.modules))
    if gpu := context.resources().get("gpu"):
        from cbir.features.neural.device import use_gpu

        use_gpu(gpu.addresses[0])


def is_local_master(master: str | None) -> bool:
    return bool(master and _LOCAL_MASTER.fullmatch(master))


def get_max_attempts(master: str | None, max_failures: str | None) -> int:
    """Return the attempts that Spark gives a task, or 1 if `master` is unknown.

    A local master ignores `spark.task.maxFailures`, and takes F from `local[N,F]`.
    """
    if master is None:
        return 1
    if match := _LOCAL_MASTER.fullmatch(master):
        return int(match[1] or 1)
    return int(max_failures or 4)


@contextmanager
def use_driver_python(spark: SparkSession) -> Iterator[None]:
    """Run the functions defined in the block with this interpreter, on a local master.

    Spark's default is the `python3` on PATH, which lacks cbir unless its environment is active.
    """
    context = None if is_connect_session(spark) else spark.sparkContext
    if (
        not context
        or context.pythonExec != "python3"
        or not str(context.master).startswith("local")
    ):
        yield
        return
    context.pythonExec = sys.executable
    try:
        yield
    finally:
        context.pythonExec = "python3"


@cache
def _freeze_objects(module_count: int) -> None:
    """Exclude newly imported modules from the garbage collection that follows each task."""
    gc.freeze()
