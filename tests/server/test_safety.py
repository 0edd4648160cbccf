"""The guards that hold by default: addresses, hosts, the token, and the limits."""

import io
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import httpx2
import pytest
from PIL import Image

import cbir
from cbir.images import formats
from cbir.server import limits, workers
from tests.photos import write_photo
from tests.server.serving import run_server, wait_until


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8000", 200),
        ("LOCALHOST.", 200),
        ("[::1]:80", 200),
        ("127.0.0.2", 200),
        ("example.com", 400),
        ("localhost.example.com", 400),
        ("127.0.0.1.example.com", 400),
        ("example.com@localhost", 400),
        ("192.0.2.1", 400),
        ("", 400),
    ],
)
def test_host_header_must_be_loopback(client, host, status):
    for url in ("/", "/api/info", "/metrics"):
        assert client.get(url, headers={"Host": host}).status_code == status


def test_no_other_origin_is_allowed(client):
    headers = {"Origin": "https://example.com", "Access-Control-Request-Method": "POST"}
    for response in (
        client.get("/api/info", headers=headers),
        client.options("/api/search", headers=headers),
    ):
        assert not [name for name in response.headers if name.startswith("access-control")]
        assert response.headers["cross-origin-resource-policy"] == "same-origin"


@pytest.mark.parametrize(
    ("destination", "status"), [("empty", 403), ("image", 403), ("document", 200)]
)
def test_another_site_may_only_link(client, destination, status):
    headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": destination}
    assert client.get("/api/thumbnail?path=a/000.jpg", headers=headers).status_code == status


def test_token_guards_everything_but_the_page_and_health(small_collection):
    names = frozenset({"photos.example.com"})
    with run_server(
        small_collection[1], token="secret", host_names=names, is_loopback=False
    ) as client:
        document = client.get("/openapi.json", headers={"Authorization": "bearer secret"}).json()
        for path in {*document["paths"], "/openapi.json", "/static/%2e%2e/api/info"} - {"/healthz"}:
            for value in (b"", b"Bearer", b"Bearer secre", b"Basic secret", b"Bearer \xe9"):
                assert client.get(path, headers={"Authorization": value}).status_code == 401
        for path in ("/", "/healthz", "/static/main.js"):
            assert client.get(path).status_code == 200
        hosts = {"photos.example.com:443": 200, "192.0.2.1": 200, "example.com": 400}
        assert {
            host: client.get("/", headers={"Host": host}).status_code for host in hosts
        } == hosts


@pytest.mark.parametrize("parameter", ["indexed", "like", "unlike", "path", "other"])
def test_request_cannot_name_a_file_or_a_url(client, collection, parameter):
    file = write_photo(collection / "outside.jpg", 7)
    url, defaults = "/api/search", {"indexed": "a/000.jpg"}
    if parameter in ("path", "other"):
        url, defaults = (
            ("/api/thumbnail", {})
            if parameter == "path"
            else ("/api/difference", {"path": "a/000.jpg"})
        )
    own_url = f"{client.base_url}/api/thumbnail?path=a/000.jpg"
    for value in (file, file.as_uri(), "../outside.jpg", "a/../../outside.jpg", own_url):
        assert client.get(url, params=defaults | {parameter: str(value)}).status_code == 404


def test_oversized_upload_is_refused_before_its_body(client):
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        connection.sendall(
            b"POST /api/search HTTP/1.1\r\nHost: localhost\r\nContent-Length: 3000000000\r\n\r\n"
        )
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    ("limit", "status"), [("MAX_UPLOAD_BYTES", 413), ("MAX_BUFFERED_UPLOAD_BYTES", 503)]
)
def test_upload_of_unstated_length_is_cut_off(client, monkeypatch, limit, status):
    monkeypatch.setattr(limits, limit, 1_000_000)
    header = b'--x\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    response = client.post(
        "/api/search", content=iter([header, *[bytes(500_000)] * 6]), headers=headers
    )
    assert (response.status_code, list(response.json())) == (status, ["detail"])
    assert client.post("/api/search", files={"image": bytes(900_000)}).status_code == 422


def test_oversized_selection_is_refused(client):
    assert client.post("/api/duplicates/paths", json={"keep": ["a" * 10**7]}).status_code == 413


@pytest.mark.parametrize("start", [b"GET /", b"GET / HTTP/1.1\r\nName: "])
def test_endless_header_is_refused(client, start):
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        connection.sendall(start.ljust(limits.MAX_HEADER_BYTES + 1, b"a"))
        assert connection.recv(1000).startswith(b"HTTP/1.1 400")


def test_stalled_upload_times_out(client, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_TIMEOUT_SECONDS", 0.05)
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        connection.sendall(
            b"POST /api/search HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n"
            b"Content-Type: multipart/form-data; boundary=x\r\n\r\n"
        )
        assert connection.recv(1000).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("url", ["/api/search", "/api/match", "/api/thumbnail"])
def test_small_file_of_too_many_pixels_is_refused(client, url):
    Image.new("1", (12_000, 12_000)).save(buffer := io.BytesIO(), "PNG", compress_level=1)
    response = client.post(url, files={"image": buffer.getvalue()})
    assert response.status_code == 413
    assert "0.5 GB of memory" in response.json()["detail"]


def test_large_decodes_exclude_each_other():
    def is_lock_free_after_decode(byte_count):
        formats.memory_budget.get().reserve_bytes(byte_count)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(workers._run_in_budget, try_lock, 0).result()

    def try_lock():
        return (
            workers._large_decode_lock.acquire(blocking=False)
            and not workers._large_decode_lock.release()
        )

    assert workers._run_in_budget(lambda: is_lock_free_after_decode(1 << 20), 1 << 30)
    assert not workers._run_in_budget(lambda: is_lock_free_after_decode(1 << 28), 1 << 30)
    assert try_lock()


def test_request_beyond_the_pending_limit_is_refused(client, monkeypatch):
    is_released, search = Event(), cbir.Index.search
    monkeypatch.setattr(limits, "MAX_PENDING_REQUEST_COUNT", 3)
    monkeypatch.setattr(
        cbir.Index, "search", lambda *a, **k: is_released.wait(60) and search(*a, **k)
    )
    with ThreadPoolExecutor(3) as pool:
        responses = pool.map(client.get, ["/api/search?indexed=a/000.jpg"] * 3)
        wait_until(lambda: "cbir_pending_requests 4.0" in client.get("/metrics").text)
        refusal = client.get("/api/info")
        is_released.set()
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        assert [response.status_code for response in responses] == [200] * 3
    assert client.get("/api/info").status_code == 200


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "needs a token"),
        (["--host", "0.0.0.0", "--token", ""], "the token is empty"),
        (["--allow-host", "https://example.com/"], "--allow-host is"),
        (["--port", "70000"], "--port"),
    ],
)
def test_command_rejects_unsafe_or_invalid_flags(small_collection, cli, flags, message):
    result = cli("serve", small_collection[1], *flags)
    assert result.exit_code == 2
    assert message in result.stderr


def test_command_reports_a_port_in_use(client, small_collection, cli):
    result = cli("serve", small_collection[1], "--port", client.base_url.port)
    assert (result.exit_code, "already in use" in result.stderr) == (1, True)


def test_command_serves_on_loopback_until_interrupted(collection, monkeypatch):
    monkeypatch.setenv("CBIR_TOKEN", "secret")
    command = [
        sys.executable,
        "-m",
        "cbir",
        "serve",
        collection / "index",
        "--port",
        "0",
        "--duplicates",
        collection / "copies",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = [process.stderr.readline() for _ in range(2)]
            url = re.search(r"Serving 67 images at (http://127\.0\.0\.1:\d+/)", lines[1])[1]
            with httpx2.Client(base_url=url, trust_env=False, timeout=60) as client:
                assert client.get("api/info").status_code == 401
                assert client.get("api/info", headers={"Authorization": "Bearer secret"}).json()[
                    "duplicates"
                ]
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.stderr.read().strip(), process.wait()) == ("", 130)
