"""Run a decoder in a child process, so that a crash fails only one file."""

import multiprocessing
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Self

from cbir.errors import InsufficientMemoryError, UnreadableImageError

_MAX_ATTEMPTS = 2  # an earlier file may have corrupted the first child's heap


class DecoderCrashError(UnreadableImageError):
    """Decoding the file terminated a new process."""


class IsolatedDecoder[Result]:
    """Calls `function` on a file's bytes in a forked child, which is replaced if it dies.

    Forking needs no imports and no pickled `function`. The child only decodes, so it never waits
    for a lock that one of the parent's I/O threads held.
    """

    def __init__(self, function: Callable[[bytes], Result]) -> None:
        self._function = function
        self._child: tuple[BaseProcess, Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_child()

    def __call__(self, data: bytes) -> Result:
        """Return `function(data)`. Re-raises its exception, or raises UnreadableImageError."""
        exit_code = 0
        for _ in range(_MAX_ATTEMPTS):
            process, connection = self._child = self._child or self._start_child()
            try:
                connection.send_bytes(data)
                response: Result | Exception = connection.recv()
            except EOFError, OSError:
                process.join()
                exit_code = process.exitcode or 0
                self._stop_child()
                continue
            if isinstance(response, Exception):
                raise response
            return response
        raise _create_crash_error(exit_code)

    def _start_child(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("fork")
        parent_end, child_end = context.Pipe()
        process = context.Process(
            target=self._serve_requests, args=(child_end, parent_end), daemon=True
        )
        with child_end:
            process.start()
        return process, parent_end

    def _stop_child(self) -> None:
        if self._child:
            (process, connection), self._child = self._child, None
            connection.close()
            process.kill()
            process.join()
            process.close()

    def _serve_requests(self, connection: Connection, parent_end: Connection) -> None:
        parent_end.close()  # so that `recv_bytes` gets EOF when the parent exits
        with suppress(EOFError, ConnectionError):
            while True:
                connection.send(self._call_function(connection.recv_bytes()))

    def _call_function(self, data: bytes) -> Result | Exception:
        try:
            return self._function(data)
        except Exception as error:
            return error


def _create_crash_error(exit_code: int) -> UnreadableImageError:
    """`exit_code` is negative for a signal. The kernel's out-of-memory killer sends SIGKILL."""
    if exit_code == -signal.SIGKILL:
        return InsufficientMemoryError("crashed the decoder (SIGKILL, usually out of memory)")
    cause = signal.Signals(-exit_code).name if exit_code < 0 else f"exit status {exit_code}"
    return DecoderCrashError(f"crashed the decoder ({cause})")
