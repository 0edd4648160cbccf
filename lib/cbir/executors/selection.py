"""Choose the executor of a job. pyspark is imported only if the choice is Spark."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from cbir.config import LocalOptions, SparkOptions
from cbir.errors import UsageError
from cbir.executors.base import Executor
from cbir.executors.submission import get_default_remote, is_submitted

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@dataclass(frozen=True)
class ExecutorFactory:
    """Opens the executor that a job's arguments select, once its inputs have been validated.

    `spark_options` is None unless the caller asked for Spark.
    """

    local_options: LocalOptions = field(default_factory=LocalOptions)
    spark_options: SparkOptions | None = None
    session: SparkSession | None = None

    def __post_init__(self) -> None:
        if self.local_options.workers and (self.spark_options or self.session or is_submitted()):
            raise UsageError(
                "`workers` applies to the local executor, and `master`, `remote`, a session, a "
                "[spark] setting or spark-submit selects Spark; give only one of them"
            )

    @classmethod
    def from_keywords(
        cls, workers: int | None, spark: SparkSession | None, master: str | None, remote: str | None
    ) -> ExecutorFactory:
        spark_options = SparkOptions(master, remote) if master or remote else None
        return cls(LocalOptions(workers), spark_options, spark)

    @property
    def starts_spark(self) -> bool:
        """Whether `open_executor` has to start a Spark session."""
        return self.uses_spark and not self.session and not _has_active_session()

    @property
    def uses_spark(self) -> bool:
        if self.spark_options or self.session or is_submitted():
            return True
        return not self.local_options.workers and bool(
            get_default_remote() or _has_active_session()
        )

    def open_executor(self) -> AbstractContextManager[Executor]:
        if self.uses_spark:
            from cbir.executors.spark.session import open_spark_executor

            return open_spark_executor(self.spark_options or SparkOptions(), self.session)
        from cbir.executors.local import open_local_executor

        return open_local_executor(self.local_options.workers)

    @contextmanager
    def start_if_submitted(self) -> Iterator[None]:
        """Under spark-submit, keep a session active for the block, before any input is opened.

        Listing a source or downloading a model can be slow, and in cluster mode YARN fails an
        application that has no SparkContext after `spark.yarn.am.waitTime`, 100 s by default.
        """
        with ExitStack() as stack:
            if is_submitted():
                from cbir.executors.spark.session import open_session

                stack.enter_context(
                    open_session(self.spark_options or SparkOptions(), self.session)
                )
            yield


def _has_active_session() -> bool:
    if "pyspark.sql" not in sys.modules:
        return False
    from cbir.executors.spark.session import get_active_session

    return get_active_session() is not None
