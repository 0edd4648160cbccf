"""`cbir serve`: its latency, its first screen, and how it holds up under load and large uploads."""

import io
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from itertools import batched, chain, count, repeat
from pathlib import Path
from statistics import median
from typing import NamedTuple
from urllib.parse import urlencode

import numpy as np
import psutil
from harness import LOCAL_FLAGS, ResultRow, measure_seconds, run_cbir
from PIL import Image
from threadpoolctl import threadpool_limits
from workspace import DATASETS_DIRECTORY, Workspace

import cbir

IMAGE_COUNT = 100_000
QUERY_COUNT = 300
CLIENT_COUNT = 32
REQUEST_COUNT = 10_000
MEMORY_CAP_BYTES = 2_000_000_000

_BLOCK_SIZE = 30
_FORM_HEADER = b'--x\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
_FORM_TRAILER = b"\r\n--x--\r\n"


class Server(NamedTuple):
    process: psutil.Process
    port: int

    def connect(self) -> closing[HTTPConnection]:
        return closing(HTTPConnection("127.0.0.1", self.port, timeout=300))


@contextmanager
def run_server(index_directory: Path, max_bytes: int | None = None) -> Iterator[Server]:
    """`max_bytes` limits the server's address space."""
    command = [Path(sys.executable).with_name("cbir"), "serve", index_directory, "--port", "0"]
    set_limit = max_bytes and partial(resource.setrlimit, resource.RLIMIT_AS, (max_bytes,) * 2)
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=set_limit
    ) as process:
        try:
            match = next(filter(None, map(re.compile(r":(\d+)/").search, process.stderr)))
            server = Server(psutil.Process(process.pid), int(match[1]))
            with server.connect() as connection:
                send_request(connection, "/healthz")
            yield server
        finally:
            process.terminate()


def send_request(
    connection: HTTPConnection, url: str, image: bytes | Iterable[bytes] | None = None
) -> tuple[int, bytes]:
    """Return the status and the body. An iterable `image` is sent with no stated length."""
    if image is None:
        connection.request("GET", url)
    else:
        parts = chain(
            [_FORM_HEADER], [image] if isinstance(image, bytes) else image, [_FORM_TRAILER]
        )
        body = b"".join(parts) if isinstance(image, bytes) else parts
        connection.request("POST", url, body, {"Content-Type": "multipart/form-data; boundary=x"})
    response = connection.getresponse()
    return response.status, response.read()


def read_queries() -> list[bytes]:
    files = sorted((DATASETS_DIRECTORY / "captions").rglob("*.jpg"))
    return [file.read_bytes() for file in files[:QUERY_COUNT]]


def enlarge_photo(content: bytes) -> bytes:
    """Return a JPEG with the pixels and the bytes of a phone's photo."""
    pixels = np.asarray(Image.open(io.BytesIO(content)).convert("RGB").resize((4000, 3000)))
    noise = np.random.default_rng(0).normal(0, 4, (3000, 4000, 1))
    image = Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))
    image.save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue()


def benchmark_latency(workspace: Workspace) -> list[ResultRow]:
    queries = read_queries()
    return [
        measure_latency(workspace, each) for each in (queries, [*map(enlarge_photo, queries[:10])])
    ]


def time_block(search: Callable[[bytes], object], queries: tuple[bytes, ...]) -> float:
    return measure_seconds(lambda: list(map(search, queries))) / len(queries)


def measure_latency(workspace: Workspace, queries: list[bytes]) -> ResultRow:
    index_directory = workspace.get_index(workspace.get_photos(IMAGE_COUNT))
    index, mean_kilobytes = (
        cbir.Index(index_directory),
        sum(map(len, queries)) / len(queries) / 1000,
    )
    with (
        run_server(index_directory) as server,
        server.connect() as connection,
        threadpool_limits(1, "blas"),
    ):
        for query in queries:  # fills both caches
            hits = json.loads(send_request(connection, "/api/search", query)[1])["hits"]
            assert [hit["path"] for hit in hits] == index.search(query)["path"].to_pylist()
        # The host's speed drifts within seconds, so the two sides alternate in short blocks.
        searches = partial(send_request, connection, "/api/search"), index.search
        blocks = [*batched(queries, _BLOCK_SIZE)] * workspace.get_round_count(15)
        rounds = [[time_block(search, block) for search in searches] for block in blocks]
    http_seconds, direct_seconds = map(sum, zip(*rounds, strict=True))
    return ResultRow(
        f"a search by an upload of {mean_kilobytes:,.0f} kB, {IMAGE_COUNT:,} images",
        f"{1000 * http_seconds / len(rounds):.1f} ms",
        f"`Index.search` in process: {1000 * direct_seconds / len(rounds):.1f} ms",
        f"{http_seconds / direct_seconds:.2f}× the time",
    )


def load_first_screen(server: Server) -> None:
    with server.connect() as connection:
        send_request(connection, "/api/info")
        page = json.loads(send_request(connection, "/api/images?k=48&columns=width,height")[1])
        for image in page["images"]:
            url = "/api/thumbnail?" + urlencode({"path": image["path"], "size": 384})
            assert send_request(connection, url)[0] == 200


def benchmark_first_screen(workspace: Workspace) -> list[ResultRow]:
    def measure_new_server(image_count: int) -> float:
        with run_server(workspace.get_index(workspace.get_photos(image_count))) as server:
            return measure_seconds(partial(load_first_screen, server))

    rounds = [
        [measure_new_server(n) for n in (IMAGE_COUNT, 3000)]
        for _ in range(workspace.get_round_count(5))
    ]
    large_seconds, small_seconds = map(median, zip(*rounds, strict=True))
    return [
        ResultRow(
            f"the 50 requests of the first screen, new server, {IMAGE_COUNT:,} images",
            f"{1000 * large_seconds:.0f} ms",
            f"3,000 images: {1000 * small_seconds:.0f} ms",
            f"{large_seconds / small_seconds:.2f}× the time",
        )
    ]


def benchmark_soak(workspace: Workspace) -> list[ResultRow]:
    """Send at least `REQUEST_COUNT` requests, and continue until the updates have ended."""
    photos, queries = workspace.get_photos(IMAGE_COUNT), read_queries()
    with tempfile.TemporaryDirectory(dir=workspace.directory) as root:
        source = shutil.copytree(photos, Path(root, "photos"), copy_function=os.link)
        index_directory = Path(root, "index")
        run_cbir("index", source, index_directory, *LOCAL_FLAGS)
        paths = cbir.Index(index_directory).paths()
        stable_paths, numbers, sizes = paths[1::100], count(), dict[int, int]()

        def update_index() -> None:
            for step, flags in enumerate([[], ["--retrain"]]):
                for path in paths[2 + step :: 100]:
                    (source / path).unlink()
                shutil.copytree(
                    workspace.get_photos(1000, IMAGE_COUNT + 1000 * step), source / f"new-{step}"
                )
                run_cbir("index", source, index_directory, *LOCAL_FLAGS, *flags)
                run_cbir("vacuum", index_directory, "--keep-days", 0)

        def send_requests(_: int) -> Counter[int]:
            statuses = Counter[int]()
            with server.connect() as connection:
                while (number := next(numbers)) < REQUEST_COUNT or not updates.done():
                    path = urlencode({"": stable_paths[number // 5 % len(stable_paths)]})
                    request = [
                        ("/api/search", queries[number // 5 % len(queries)]),
                        (f"/api/search?indexed{path}&columns=width&offset=20",),
                        (f"/api/search?indexed{path}&where=label!%3Dbeach",),
                        (f"/api/thumbnail?path{path}",),
                        (f"/api/images?offset={number}",),
                    ][number % 5]
                    statuses[send_request(connection, *request)[0]] += 1
                    if number % 500 == 0:
                        sizes[number] = server.process.memory_info().rss
            return statuses

        with run_server(index_directory) as server, ThreadPoolExecutor(CLIENT_COUNT + 1) as pool:
            updates = pool.submit(update_index)
            statuses = sum(pool.map(send_requests, range(CLIENT_COUNT)), Counter[int]())
            updates.result()
            with server.connect() as connection:
                assert json.loads(send_request(connection, "/api/info")[1])["snapshot"] == 3
    print(
        "MB by request:",
        {number: size // 10**6 for number, size in sorted(sizes.items())},
        file=sys.stderr,
    )
    warm_sizes = [size / 1e6 for number, size in sorted(sizes.items()) if number >= 1000]
    return [
        ResultRow(
            f"{CLIENT_COUNT} clients during two updates and vacuums, {IMAGE_COUNT:,} images",
            f"{statuses.total() - statuses[200]:,} of {statuses.total():,} requests failed",
            f"memory after 1,000 requests: {warm_sizes[0]:.0f} MB",
            f"{warm_sizes[-1] / warm_sizes[0]:.2f}× that at the end, "
            f"{max(warm_sizes) / warm_sizes[0]:.2f}× at most",
        )
    ]


def benchmark_oversized_uploads(workspace: Workspace) -> list[ResultRow]:
    def encode_png(side: int) -> bytes:
        Image.new("RGBA", (side, side), "teal").save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()

    def upload_image(image: bytes | Iterable[bytes]) -> int:
        with server.connect() as connection:
            return send_request(connection, "/api/search", image)[0]

    refused = [repeat(bytes(1_000_000), 3000), bytes(150_000_000), *[encode_png(15_000)] * 6]
    accepted = [encode_png(7000)] * 4
    index_directory = workspace.get_index(workspace.get_photos(IMAGE_COUNT))
    with run_server(index_directory, MEMORY_CAP_BYTES) as server, ThreadPoolExecutor(12) as pool:
        statuses = list(pool.map(upload_image, [*refused, *accepted]))
        status_text = Path(f"/proc/{server.process.pid}/status").read_text()
    assert statuses == [413] * len(refused) + [200] * len(accepted), statuses
    peak_bytes = 1024 * int(re.search(r"VmHWM:\s+(\d+)", status_text)[1])
    return [
        ResultRow(
            "at once: uploads of 3 GB and 150 MB, six PNGs of 225 megapixels, and four of 49",
            f"{statuses.count(413)} refused, {statuses.count(200)} answered",
            f"a cap of {MEMORY_CAP_BYTES / 1e9:g} GB",
            f"{peak_bytes / 1e9:.2f} GB at most",
        )
    ]
