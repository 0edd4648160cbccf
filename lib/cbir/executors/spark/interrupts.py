"""Make Ctrl-C cancel the running Spark jobs, and keep py4j's and PySpark's tracebacks quiet."""

import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import Any

from py4j.protocol import Py4JError
from pyspark import SparkContext
from pyspark.accumulators import AccumulatorTCPServer

_CANCEL_TIMEOUT_SECONDS = 5
_PY4J_LOGGER_NAMES = (None, "py4j.clientserver", "py4j.java_gateway")  # None is the root


def _is_not_from_py4j(record: logging.LogRecord) -> bool:
    return PurePath(record.pathname).parent.name != "py4j"


@contextmanager
def silence_py4j() -> Iterator[None]:
    """py4j logs an interrupt or a lost connection, and then raises it too."""
    # A logger's filter does not apply to the records of its descendants, so each needs one.
    loggers = [logging.getLogger(name) for name in _PY4J_LOGGER_NAMES]
    for logger in loggers:
        logger.addFilter(_is_not_from_py4j)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(_is_not_from_py4j)


@contextmanager
def silence_accumulator_server() -> Iterator[None]:
    """Its thread prints a traceback when the JVM exits, which the main thread reports already."""
    server_class: Any = AccumulatorTCPServer
    print_error = server_class.handle_error

    def handle_error(*arguments: object) -> None:
        if not isinstance(sys.exception(), EOFError | ConnectionError):
            print_error(*arguments)

    server_class.handle_error = handle_error
    try:
        yield
    finally:
        server_class.handle_error = print_error


@contextmanager
def restore_interrupt_handler() -> Iterator[None]:
    """A SparkContext installs a SIGINT handler, which outlives it."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)


def cancel_jobs_on_interrupt(context: SparkContext) -> None:
    """Replace PySpark's SIGINT handler, which re-enters the socket that it interrupted."""

    def cancel_jobs() -> None:
        with suppress(Py4JError, OSError):  # spark-submit's JVM gets the signal too
            context.cancelAllJobs()

    def handle_interrupt(*_: object) -> None:
        # py4j gives each thread its own socket. Tasks must stop before their files are deleted.
        thread = threading.Thread(target=cancel_jobs, daemon=True)
        thread.start()
        thread.join(_CANCEL_TIMEOUT_SECONDS)
        raise KeyboardInterrupt

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, handle_interrupt)
