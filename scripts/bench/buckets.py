"""A cold search against a mock bucket with 25 ms of latency, and its sequential round trips."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch
from urllib.request import urlopen

import synthetic
from commands import QUERY_PATH
from harness import REPOSITORY_ROOT, ResultRow, time_interleaved
from workspace import Workspace

import cbir
from cbir.filesystem import clients

LATENCY_SECONDS = 0.025


@contextmanager
def serve_bucket(directory: Path, *flags: object) -> Iterator[str]:
    """Yield the endpoint of a mock that serves `directory` as every S3 bucket of this process."""
    command = [sys.executable, REPOSITORY_ROOT / "scripts/tools/mock_bucket.py", directory, *flags]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as server:
        try:
            endpoint = server.stdout.readline().strip()
            variables = {name: value for name, value in os.environ.items() if name[:4] != "AWS_"}
            variables |= dict.fromkeys(
                ["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull
            )
            variables |= dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "dummy")
            variables |= {"AWS_ENDPOINT_URL": endpoint, "AWS_EC2_METADATA_DISABLED": "true"}
            with patch.dict(os.environ, variables, clear=True):
                clients.get_s3_client.cache_clear()
                yield endpoint
        finally:
            server.terminate()


def measure_search(
    workload: str, index_directory: Path, search: Callable[[cbir.Index], object], round_count: int
) -> ResultRow:
    def search_disk() -> None:
        search(cbir.Index(index_directory))

    def search_bucket() -> None:
        clients.get_connection.cache_clear()
        search(cbir.Index("s3://bucket"))

    search_disk()  # loads the kernels
    with serve_bucket(index_directory, "--lockstep", os.getpid()) as endpoint:
        search_bucket()
        with urlopen(f"{endpoint}/statistics") as response:
            counters = json.load(response)
    with serve_bucket(index_directory, "--latency", LATENCY_SECONDS):
        bucket_seconds, disk_seconds = time_interleaved(round_count, search_bucket, search_disk)
    megabytes = counters["bytes"] / 1e6
    return ResultRow(
        f"a new `Index` in a bucket with {1000 * LATENCY_SECONDS:.0f} ms of latency, {workload}",
        f"{bucket_seconds:.2f} s; {counters['requests']} requests, {megabytes:.0f} MB",
        f"on a disk: {disk_seconds:.2f} s",
        f"{counters['rounds']} sequential round trips",
    )


def benchmark_bucket_search(workspace: Workspace) -> list[ResultRow]:
    measure = partial(measure_search, round_count=workspace.get_round_count(5))
    image_index = workspace.get_index(workspace.get_photos(100_000))
    vector_index = workspace.get_index(workspace.get_vectors(1_000_000), "--vectors")
    query_vector = synthetic.generate_vectors(1, seed=1)
    image_options = {
        "": {},
        ", `--where 'label = buses'`": {"where": "label = buses"},
        ", `--rerank regions`": {"rerank": "regions"},
    }
    search_vectors = partial(cbir.Index.search_vectors, matrix=query_vector, probes=100)
    return [
        *(
            measure(
                f"100,000 images{flags}",
                image_index,
                partial(cbir.Index.search, images=QUERY_PATH, **options),
            )
            for flags, options in image_options.items()
        ),
        measure("1M vectors, 100 probes", vector_index, search_vectors),
    ]
