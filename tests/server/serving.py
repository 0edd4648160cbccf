"""Run a server on a thread, and the files of the collection that most tests serve."""

import time
from contextlib import contextmanager
from socket import AF_INET
from threading import Thread

import httpx2
import uvicorn

import cbir
from cbir.server.access import AccessPolicy
from cbir.server.runner import create_config, open_listener
from cbir.server.state import ServerState

INJECTION_LABEL = "<script>alert(1)&amp; it's"
INJECTION_PATH = f"{INJECTION_LABEL}/\"'><img src=x onerror=alert(2)>.jpg"
INJECTION_NOTE = "<img src=x onerror=alert(3)>"
PRIVATE_METADATA = "Taken at home"
IMAGE_COUNT = 67


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def run_server(index_directory, duplicates=None, **policy):
    """Yield an HTTP client for a server on a free loopback port."""
    state = ServerState(cbir.Index(index_directory), duplicates)
    server = uvicorn.Server(create_config(state, AccessPolicy(**policy)))
    listener = open_listener(AF_INET, ("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    (thread := Thread(target=server.run, args=([listener],))).start()
    try:
        with httpx2.Client(base_url=url, timeout=120, trust_env=False) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()
