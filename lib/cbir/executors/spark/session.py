"""Start a quiet Spark session, or use the one that is active."""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from py4j.protocol import Py4JError
from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from cbir.config import SparkOptions
from cbir.errors import CbirError
from cbir.executors.base import MAX_TASK_ATTEMPTS
from cbir.executors.spark.connect import open_connect_session
from cbir.executors.spark.executor import SparkExecutor
from cbir.executors.spark.failures import get_root_cause, translate_spark_errors
from cbir.executors.spark.interrupts import (
    cancel_jobs_on_interrupt,
    restore_interrupt_handler,
    silence_accumulator_server,
    silence_py4j,
)
from cbir.executors.spark.java import get_system_properties, launch_jvm
from cbir.executors.submission import get_default_remote, is_submitted

_DEFAULTS = {
    "spark.app.name": "cbir",
    "spark.ui.showConsoleProgress": "false",
    # Stages are short, so a task should not wait for the executor that has its cached block.
    "spark.locality.wait": "0",
}
_LOCAL_MASTER_DEFAULTS = {
    "spark.ui.enabled": "false",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
}


def get_active_session() -> SparkSession | None:
    """Return this thread's active session, or else the process's default one."""
    try:
        return SparkSession.active()
    except PySparkException:
        return None


@contextmanager
def open_spark_executor(
    options: SparkOptions, spark: SparkSession | None = None
) -> Iterator[SparkExecutor]:
    with open_session(options, spark) as session, ExitStack() as cleanup:
        yield SparkExecutor(session, cleanup)


@contextmanager
def open_session(
    options: SparkOptions, spark: SparkSession | None = None
) -> Iterator[SparkSession]:
    """Yield `spark` or the active session unchanged, or else a new one that ends with the block.

    Spark's failures in the block become one-line errors.
    """
    with ExitStack() as stack:
        spark = spark or (None if options.remote else get_active_session())
        if not spark:
            # Rows travel as Arrow, and are never converted to pandas.
            warnings.filterwarnings("ignore", "PySpark does not yet fully support", FutureWarning)
            properties = {
                key: str(value).lower() if isinstance(value, bool) else str(value)
                for key, value in options.conf.items()
            }
            if remote := options.remote or (None if options.master else get_default_remote()):
                stack.enter_context(translate_spark_errors())
                yield stack.enter_context(open_connect_session(remote, properties))
                return
            spark = stack.enter_context(_open_classic_session(options, properties))
        with translate_spark_errors():
            yield spark


@contextmanager
def _open_classic_session(
    options: SparkOptions, properties: dict[str, str]
) -> Iterator[SparkSession]:
    with silence_py4j(), silence_accumulator_server(), restore_interrupt_handler():
        context = _start_context(options, properties)
        if context is None:  # the caller has a SparkContext and no session
            yield SparkSession.builder.getOrCreate()
            return
        spark = SparkSession(context)
        try:
            cancel_jobs_on_interrupt(context)
            yield spark
        finally:
            with suppress(Py4JError, OSError), warnings.catch_warnings(action="ignore"):
                spark.stop()  # which fails if the JVM has exited


def _start_context(options: SparkOptions, properties: dict[str, str]) -> SparkContext | None:
    """Return a new SparkContext, or None if this process has one already."""
    gateway = launch_jvm(properties, bool(options.verbose))
    # spark-submit's options and spark-defaults.conf arrive as system properties.
    properties = get_system_properties() | properties
    master = options.master or properties.get("spark.master", "local[*]")
    defaults = _DEFAULTS | (_LOCAL_MASTER_DEFAULTS if re.match(r"local($|\[)", master) else {})
    if not options.verbose:
        # spark-submit's output is the only record of a scheduled job.
        defaults["spark.log.level"] = "ERROR" if is_submitted() else "OFF"
    properties = defaults | properties | {"spark.master": add_task_retries(master)}
    try:
        return SparkContext(conf=SparkConf().setAll(list(properties.items())), gateway=gateway)
    except (Py4JError, PySparkException, OSError) as error:
        raise CbirError(
            f"Spark did not start on master {master}: {get_root_cause(error)}; check --master and "
            "the [spark] settings"
        ) from error
    except ValueError as error:
        if "multiple SparkContexts" not in str(error):
            raise
        return None


def add_task_retries(master: str) -> str:
    """Return `master` with retries, since a plain local master fails at the first dead worker."""
    match = re.fullmatch(r"local(?:\[(\d+|\*)\])?", master)
    return f"local[{match[1] or 1},{MAX_TASK_ATTEMPTS}]" if match else master
