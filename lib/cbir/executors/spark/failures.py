"""Reduce a failure of Spark or of its JVM to a one-line error."""

import json
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException

from cbir import errors
from cbir.errors import CbirError
from cbir.executors.spark.java import wait_for_jvm_exit, write_spark_log
from cbir.executors.spark.tasks import TASK_ERROR_PREFIX
from cbir.executors.submission import is_submitted

_OUT_OF_MEMORY_EXIT_CODE = 52  # SparkExitCode.OOM
_JVM_EXIT_TIMEOUT_SECONDS = 10  # its shutdown hooks run after its sockets close
_HEAP_MESSAGE = (
    "Spark's Java heap is exhausted; raise spark.driver.memory, or on a cluster "
    "spark.executor.memory, under [spark.conf] in --config or with spark-submit's options"
)


@contextmanager
def translate_task_errors() -> Iterator[None]:
    """Raise the `CbirError` that a task raised, in place of Spark's report of it."""
    try:
        yield
    except (Py4JError, PySparkException) as error:
        if not (match := re.search(rf"{TASK_ERROR_PREFIX}(\[.*\])", _format_trace(error))):
            raise
        if is_submitted():
            write_spark_log(_format_trace(error))
        class_name, message = json.loads(match[1])
        raise getattr(errors, class_name, CbirError)(message) from error


@contextmanager
def translate_spark_errors() -> Iterator[None]:
    """Raise a `CbirError` in place of an error that Spark caused."""
    try:
        with translate_task_errors():
            yield
    except Exception as error:
        if not (translated := _translate_error(error)):
            raise
        if is_submitted() and isinstance(translated, CbirError):
            write_spark_log(_format_trace(error))  # in which a failed task is only a warning
        raise translated from error


def get_root_cause(error: BaseException) -> str:
    """Return the one line of a Java or Python stack trace that states the cause."""
    text = _format_trace(error).partition("Driver stacktrace")[0]
    causes = re.findall(r"(?m)[\w.]*(?:Exception|Error): ([^\n]+)|^(\w+Error)$", text)
    return str("".join(causes[-1]) if causes else text.strip().partition("\n")[0]).strip()


def _translate_error(error: Exception) -> BaseException | None:
    """Cleanup that needs a dead JVM fails too, so the cause can be anywhere in the chain."""
    chain = list(_iterate_chain(error))
    if any(isinstance(each, KeyboardInterrupt) for each in chain):
        return KeyboardInterrupt()
    if isinstance(error, CbirError):
        return None
    spark_errors = [each for each in chain if isinstance(each, Py4JError | PySparkException)]
    if any("java.lang.OutOfMemoryError" in _format_trace(each) for each in spark_errors):
        return CbirError(_HEAP_MESSAGE)
    if spark_errors or isinstance(error, OSError | EOFError):
        exit_code = wait_for_jvm_exit(_JVM_EXIT_TIMEOUT_SECONDS)
        if exit_code is not None:
            return _create_exit_error(exit_code)
    if not spark_errors:
        return None
    cause, remedy = get_root_cause(spark_errors[0]), "Spark's log (--verbose) has the rest"
    if cause.startswith("No module named"):
        remedy = "set PYSPARK_PYTHON to a Python that has cbir, on every executor"
    return CbirError(f"Spark failed: {cause}; {remedy}")


def _iterate_chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__


def _format_trace(error: BaseException) -> str:
    try:
        return str(error)
    except Py4JError, OSError:  # the text of a Java exception is fetched from the JVM
        return type(error).__name__


def _create_exit_error(exit_code: int) -> CbirError:
    if exit_code == _OUT_OF_MEMORY_EXIT_CODE:
        return CbirError(_HEAP_MESSAGE)
    if exit_code == -signal.SIGKILL:
        return CbirError(
            "Spark's JVM was killed (SIGKILL), as when the machine runs out of memory; "
            "free some, or use fewer cores with --master 'local[N]'"
        )
    return CbirError(
        f"Spark's JVM exited with code {exit_code}; Spark's log (--verbose) has the cause"
    )
