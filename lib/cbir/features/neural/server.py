"""Run the inference of a machine's worker processes in one process, which has the only model.

The socket is in a directory that only its owner can enter, so its peers are trusted.
"""

import os
import pickle
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import arbitrary_address  # type: ignore[attr-defined]
from socketserver import StreamRequestHandler, ThreadingUnixStreamServer
from threading import Thread
from typing import cast

from cbir.errors import CbirError

_SHUTDOWN_POLL_SECONDS = 0.05


class _InferenceServer(ThreadingUnixStreamServer):
    """Receives requests in parallel, and runs them one at a time on `inference_thread`."""

    daemon_threads = True
    request_queue_size = socket.SOMAXCONN
    inference_thread: ThreadPoolExecutor


class _RequestHandler(StreamRequestHandler):
    server: _InferenceServer

    def handle(self) -> None:
        with suppress(ConnectionError, EOFError, pickle.UnpicklingError):  # the worker was killed
            function = pickle.load(self.rfile)
            response: tuple[object, Exception | None]
            try:
                response = self.server.inference_thread.submit(function).result(), None
            except Exception as error:
                response = None, error
            pickle.dump(response, self.wfile)


@contextmanager
def serve_inference() -> Iterator[str]:
    """Yield an address at which this process serves `run_inference` until the block ends."""
    address = arbitrary_address("AF_UNIX")  # unlike tempfile, this respects the path limit
    with _InferenceServer(address, _RequestHandler) as server:
        server.inference_thread = ThreadPoolExecutor(1)
        Thread(target=server.serve_forever, args=[_SHUTDOWN_POLL_SECONDS], daemon=True).start()
        try:
            yield address
        finally:
            server.shutdown()
            server.inference_thread.shutdown(cancel_futures=True)
            os.unlink(address)


def run_inference[Result](function: Callable[[], Result], address: str | None) -> Result:
    """Call the picklable `function` in the server at `address`, or here if that is None."""
    if address is None:
        return function()
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address)
            with connection.makefile("rwb") as stream:
                pickle.dump(function, stream, protocol=5)  # which does not copy arrays
                stream.flush()
                result, error = pickle.load(stream)
    except (OSError, EOFError) as cause:
        raise CbirError(
            f"a worker lost its connection to the driver's model ({cause!r}); run this again"
        ) from cause
    if error:
        raise error
    return cast(Result, result)
