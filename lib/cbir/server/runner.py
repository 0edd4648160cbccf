"""Listen on a socket, prepare the index, and serve it until a signal."""

import gc
import logging
import socket
from collections.abc import Callable, Iterable
from ipaddress import ip_address

import cv2
import numpy as np
import uvicorn
from PIL import Image
from threadpoolctl import threadpool_limits

from cbir.errors import CbirError, UsageError
from cbir.filesystem.locations import Location
from cbir.formatting import format_count
from cbir.index import Index
from cbir.server.access import AccessPolicy
from cbir.server.app import create_app
from cbir.server.protocol import BoundedHttpProtocol
from cbir.server.state import ServerState

_KEEP_ALIVE_SECONDS = 75  # longer than proxies keep an idle connection, so they close it first
_SHUTDOWN_TIMEOUT_SECONDS = 5
_GC_THRESHOLD = 2000
_PIXEL_BLOCK_BYTES = 64 << 20


def run_server(
    index: Index,
    host: str,
    port: int,
    *,
    token: str | None,
    allowed_hosts: Iterable[str],
    duplicates: Location | None,
    report: Callable[[str], None],
) -> None:
    family, address = _resolve_address(host, port)
    is_loopback = ip_address(address[0]).is_loopback
    if not is_loopback and token is None:
        raise UsageError(
            f"--host {host} lets other machines read the images, so it needs a token; set "
            "CBIR_TOKEN, for example to the output of `openssl rand -hex 16`"
        )
    own_names = [] if is_loopback else [socket.gethostname()]
    own_names += [host] if host and ":" not in host else []
    policy = AccessPolicy.create(token, [*own_names, *allowed_hosts], is_loopback)
    with open_listener(family, address) as listener:
        state = ServerState(index, duplicates)
        report("Loading the index")
        warm_up(index)
        config = create_config(state, policy)
        _configure_logging()
        _configure_memory()
        image_count = format_count(len(index), "image" if index.snapshot.has_images else "vector")
        report(f"Serving {image_count} at {_format_url(listener)} (Ctrl-C stops the server)")
        cv2.setNumThreads(1)  # requests already run on every core
        with threadpool_limits(1, "blas"):
            uvicorn.Server(config).run([listener])


def create_config(state: ServerState, policy: AccessPolicy) -> uvicorn.Config:
    return uvicorn.Config(
        create_app(state, policy),
        http=BoundedHttpProtocol,
        ws="none",
        log_config=None,
        access_log=False,  # a URL has the words and paths that were searched for
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )


def warm_up(index: Index) -> None:
    """Run each kind of query once, so that no request waits for a model or a compiler."""
    snapshot = index.snapshot
    snapshot.check_features()
    if not snapshot.has_images:
        index.search(indexed=index.paths(1))
        return
    pixels = (
        np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    )
    index.search(pixels, probes=1)
    index.search(indexed=index.paths(1))
    if snapshot.reads_texts:
        index.search_text("a photo", probes=1)
    if snapshot.manifest.settings.keypoints_version:
        index.match(pixels, indexed=index.paths(1))


def open_listener(family: socket.AddressFamily, address: tuple[str, int]) -> socket.socket:
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        cause = error.strerror and error.strerror.partition(" (")[0]
        raise CbirError(
            f"cannot listen on {address[0]} port {address[1]}: {cause}; change --port or --host"
        ) from None
    # Connections inherit this. asyncio would set it only on a socket that it had created.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _resolve_address(host: str, port: int) -> tuple[socket.AddressFamily, tuple[str, int]]:
    try:
        results = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except OSError, UnicodeError:
        raise UsageError(
            f"--host is {host!r}; give an address of this machine, with no port"
        ) from None
    family, *_, address = min(results, key=lambda result: result[0] != socket.AF_INET)
    return family, (str(address[0]), port)


def _format_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ip_address(host).is_unspecified:
        host = socket.gethostname()
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def _configure_memory() -> None:
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)  # other commands collect rarely, as they exit soon
    # glibc keeps freed blocks of up to 32 MB for each thread, and returns larger ones at once.
    Image.core.set_block_size(_PIXEL_BLOCK_BYTES)  # type: ignore[attr-defined]


def _configure_logging() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("cbir.server").setLevel(logging.INFO)
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # the client gets the error
