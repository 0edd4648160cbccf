"""Retries, and the errno of each kind of failure, for all three clouds."""

import errno
import socket
from datetime import timedelta
from time import monotonic

import pytest

from cbir.errors import UsageError
from cbir.filesystem import clients, open_directory

ROOTS = ["s3://bucket", "gs://bucket", "abfs://container"]
INVALID_KEY_LISTING = b"""<ListBucketResult><IsTruncated>false</IsTruncated>
<Contents><Key>p/a//b</Key><Size>1</Size><LastModified>2027-01-01T00:00:00Z</LastModified>
</Contents></ListBucketResult>"""


def make_error_body(code):
    return f"<Error><Code>{code}</Code></Error>".encode()


@pytest.mark.parametrize("root", ROOTS)
@pytest.mark.parametrize(
    ("status", "code", "expected"),
    [
        (503, "SlowDown", errno.EIO),
        (429, "TooManyRequests", errno.EIO),
        (0, "dropped connection", errno.EIO),
        (401, "Unauthorized", errno.EACCES),
        (403, "AccessDenied", errno.EACCES),
        (400, "ExpiredToken", errno.EACCES),
        (400, "InvalidRequest", errno.EPROTO),
        (301, "PermanentRedirect", errno.EPROTO),
        (404, "NoSuchKey", errno.ENOENT),
    ],
)
def test_errno_of_failed_read(mock_store, monkeypatch, root, status, code, expected):
    monkeypatch.setenv("CBIR_RETRY_SECONDS", "0")
    mock_store.respond = lambda request: (status, make_error_body(code))
    with pytest.raises(OSError, match=r"\A.*\Z") as raised:
        open_directory(root).read("a")
    assert (raised.value.errno, raised.value.filename) == (expected, f"{root}/a")


def test_transient_errors_are_retried_for_two_minutes_by_default(mock_store, monkeypatch):
    monkeypatch.delenv("CBIR_RETRY_SECONDS")
    monkeypatch.setattr("cbir.filesystem.connection._FAIL_FAST_SECONDS", 0.1)
    outage_end = monotonic() + 0.5
    mock_store.respond = lambda request: (
        (503, b"") if monotonic() < outage_end else (200, b"content")
    )
    assert open_directory("gs://bucket").read("a") == b"content"
    with clients.get_connection("gs://bucket").acquire_store("a") as store:
        assert store.retry_config["retry_timeout"] == timedelta(seconds=120)
        assert store.retry_config["max_retries"] > 100  # obstore's default of 10 ends in seconds


@pytest.mark.parametrize("root", ROOTS)
def test_retry_period_is_configurable(mock_store, monkeypatch, root):
    monkeypatch.setenv("CBIR_RETRY_SECONDS", "0.3")
    directory = open_directory(root)
    directory.read("a")
    mock_store.respond = lambda request: (503, b"")
    start_time = monotonic()
    with pytest.raises(OSError, match="503 Service Unavailable"):
        directory.read("a")
    assert monotonic() - start_time >= 0.3
    assert len(mock_store.requests) <= 8  # obstore's default would send 11


def test_persistent_outage_fails_fast_until_a_request_succeeds(mock_store, monkeypatch):
    monkeypatch.setattr("cbir.filesystem.connection._FAIL_FAST_SECONDS", 0)
    monkeypatch.setenv("CBIR_RETRY_SECONDS", "0.5")
    directory = open_directory("gs://bucket")
    is_retried = []
    for status in (200, 503, 503, 200, 503):
        mock_store.respond = lambda request, status=status: (status, b"")
        mock_store.requests.clear()
        try:
            directory.read("a")
        except OSError:
            is_retried.append(len(mock_store.requests) > 1)
    assert is_retried == [True, False, True]


def test_dropped_first_connections_are_retried(mock_store, monkeypatch):
    monkeypatch.setattr("cbir.filesystem.connection._FAIL_FAST_SECONDS", 0)
    monkeypatch.delenv("CBIR_RETRY_SECONDS")
    statuses = iter([0, 0])
    mock_store.respond = lambda request: (next(statuses, 200), b"content")
    assert open_directory("gs://bucket").read("a") == b"content"


def test_wrong_endpoint_and_forbidden_read_fail_fast(mock_store, monkeypatch):
    monkeypatch.setattr("cbir.filesystem.connection._FAIL_FAST_SECONDS", 0.2)
    monkeypatch.delenv("CBIR_RETRY_SECONDS")
    mock_store.respond = lambda request: (403, b"")
    start_time = monotonic()
    with pytest.raises(PermissionError):
        open_directory("s3://bucket").read("a")
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("GOOGLE_BASE_URL", f"http://127.0.0.1:{unused_socket.getsockname()[1]}")
        with pytest.raises(OSError, match="error sending request"):
            open_directory("gs://bucket").read("a")
    assert monotonic() - start_time < 30


@pytest.mark.parametrize(
    ("statuses", "expected"), [([503] * 19, None), ([503] * 20, errno.EIO), ([403], errno.EACCES)]
)
def test_botocore_listing_is_retried_and_translated(mock_store, monkeypatch, statuses, expected):
    monkeypatch.delenv("CBIR_RETRY_SECONDS")
    delays, pending_statuses = [], iter(statuses)
    monkeypatch.setattr("botocore.endpoint.time.sleep", delays.append)

    def fail_botocore_requests(request):
        is_botocore = "Botocore" in request.headers["User-Agent"]
        status = next(pending_statuses, 200) if is_botocore else 200
        return status, INVALID_KEY_LISTING if status == 200 else b""

    mock_store.respond = fail_botocore_requests
    entries = open_directory("s3://bucket/p").list()
    if expected:
        with pytest.raises(OSError, match=str(statuses[0])) as raised:
            list(entries)
        assert raised.value.errno == expected
    else:
        assert [entry.name for entry in entries] == ["a//b"]
        assert sum(delays) > 30


@pytest.mark.parametrize("value", ["soon", "-1", "nan", "3600"])
def test_invalid_retry_period_is_rejected(mock_store, monkeypatch, value):
    monkeypatch.setenv("CBIR_RETRY_SECONDS", value)
    with pytest.raises(UsageError, match="CBIR_RETRY_SECONDS"):
        open_directory("s3://bucket").read("a")
