"""What the commands that run a pipeline share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from typer import Context

from cbir.cli.options import apply_flags
from cbir.cli.output import print_message
from cbir.config import Config, LocalOptions, SparkOptions
from cbir.executors.submission import is_submitted
from cbir.formatting import format_count, shorten_text

if TYPE_CHECKING:
    import pyarrow as pa

    from cbir.executors.selection import ExecutorFactory
    from cbir.pipelines.job import Job

_MAX_PRINTED_SKIPS = 5
_MAX_PRINTED_LENGTH = 250  # the name of a text query is its text


def create_executor_factory(config: Config, context: Context) -> ExecutorFactory:
    """Flags win over `config`, so one that selects an executor overrides the file's choice."""
    from cbir.executors.selection import ExecutorFactory

    local_options, spark_options = config.local, config.spark
    has_spark_flag = context.params["master"] or context.params["remote"]
    if has_spark_flag:
        spark_options = replace(spark_options, master=None, remote=None)
    if has_spark_flag or is_submitted():
        local_options = LocalOptions()
    elif context.params["workers"] is not None or spark_options == SparkOptions():
        return ExecutorFactory(apply_flags(local_options, context))
    return ExecutorFactory(apply_flags(local_options, context), apply_flags(spark_options, context))


@contextmanager
def open_job(config: Config, context: Context) -> Iterator[Job]:
    """Import the pipeline before this call, so that forked workers have it."""
    from cbir.cli.display import open_progress
    from cbir.pipelines.job import Job

    factory, owns_process = create_executor_factory(config, context), context.obj
    job = Job(factory)
    if owns_process and sys.platform == "linux" and not factory.uses_spark:
        _fork_warm_workers(factory.local_options.workers)
    with open_progress() as job.progress:
        yield job


def _fork_warm_workers(worker_count: int | None) -> None:
    """Load what every worker would load, and then fork them, which saves each about a second."""
    import loky
    import numpy as np
    import pyarrow as pa

    from cbir.executors.workers import fork_workers
    from cbir.knn.routing import Router

    pa.table({"key": [0]}).group_by("key", use_threads=False).aggregate([])  # imports lazily
    vectors = np.eye(2, dtype=np.float32)
    Router(vectors, np.ones(2, np.int64)).find_nearest_clusters(vectors, 1)  # starts Numba
    fork_workers(worker_count or loky.cpu_count())


def print_skipped(skipped: pa.Table, output_location: str, noun: str, plural: str = "") -> None:
    from cbir.filesystem.output import SKIPPED_FILE_NAME

    for row in skipped[:_MAX_PRINTED_SKIPS].to_pylist():
        name = shorten_text(row["path"], _MAX_PRINTED_LENGTH).strip() or "''"
        print_message(f"Skipped {name}: {row['reason']}")
    if skipped:
        path = f"{output_location.rstrip('/')}/{SKIPPED_FILE_NAME}"
        print_message(
            f"Skipped {format_count(len(skipped), noun, plural)} in all; {path} lists them."
        )


def print_ignored(file_count: int, container_count: int) -> None:
    """`file_count` includes `container_count`."""
    if other_count := file_count - container_count:
        files = format_count(other_count, "file")
        print_message(f"Ignored {files}: non-images, system files and extra links.")
    if container_count:
        print_message(
            f"Passed over {format_count(container_count, 'container')} (tar, zip or Parquet); "
            "--containers reads the images inside."
        )
