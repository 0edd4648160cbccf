"""S3 servers on loopback, with dummy credentials and every endpoint set to them."""

import json
import os
import socket
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from urllib.request import urlopen

import pytest

from cbir.filesystem import clients

BUCKET = "cbir-tests"


@cache
def get_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def get_environment(endpoint=None):
    """Return the variables that select `endpoint`, by default moto's, which need not run yet."""
    endpoint = endpoint or f"http://127.0.0.1:{get_port()}"
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": endpoint,
        "CBIR_RETRY_SECONDS": "2",
    }


def set_environment(patch, endpoint=None):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        patch.delenv(name)
    for name, value in get_environment(endpoint).items():
        patch.setenv(name, value)


def clear_client_caches():
    clients.get_connection.cache_clear()
    clients.get_s3_client.cache_clear()


def create_client():
    """Return a boto3 client, to access the bucket independently of cbir."""
    import boto3

    return boto3.client("s3", endpoint_url=get_environment()["AWS_ENDPOINT_URL"])


def wait_for_port(server, port):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.05)
    pytest.fail(f"{server.args} did not start")


@pytest.fixture(scope="session")
def s3():
    """The URL of a bucket. Each test uses its own prefix."""
    with pytest.MonkeyPatch.context() as patch:
        set_environment(patch)
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(get_port())]
        output_options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, **output_options) as server:
            try:
                wait_for_port(server, get_port())
                create_client().create_bucket(Bucket=BUCKET)
                yield f"s3://{BUCKET}"
            finally:
                server.terminate()


@pytest.fixture
def measure_requests(tmp_path_factory, monkeypatch):
    """A function that calls `operation` with the URL of a temporary `directory` in a mock bucket.

    It returns the result, and the counters of scripts/tools/mock_bucket.py for a new connection.
    """
    if sys.platform != "linux":
        pytest.skip("the mock reads the states of this process's threads from /proc")
    root = tmp_path_factory.getbasetemp()
    script = Path(__file__).parents[1] / "scripts/tools/mock_bucket.py"
    command = [sys.executable, script, root, "--lockstep", str(os.getpid())]

    def run_operation(directory, operation):
        clear_client_caches()
        result = operation(f"s3://{BUCKET}/{directory.relative_to(root)}")
        with urlopen(f"{endpoint}/statistics") as response:
            return result, json.load(response)

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            endpoint = server.stdout.readline().strip()
            set_environment(monkeypatch, endpoint)
            yield run_operation
        finally:
            server.terminate()
            clear_client_caches()
