"""A scripted HTTP server on loopback, and an environment that points every cloud's client at it."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests import s3 as s3_server
from tests.s3 import clear_client_caches


class ScriptedHandler(BaseHTTPRequestHandler):
    def handle_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        status, body, *headers = self.server.respond(self)
        if not status:
            return  # drops the connection
        self.send_response_only(status)
        default_headers = {"Content-Length": len(body), "ETag": '"1"'}
        default_headers["Last-Modified"] = "Fri, 01 Jan 2027 00:00:00 GMT"
        for header in headers[0] if headers else default_headers.items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request


@pytest.fixture
def uncached_clients():
    """Make the test create its own clients, from the variables that it sets."""
    clear_client_caches()
    yield
    clear_client_caches()


@pytest.fixture
def mock_store(uncached_clients, monkeypatch):
    """A server whose `respond(request)` returns a status, a body and optionally headers."""
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        server.respond = lambda request: (200, b"content")
        for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
            monkeypatch.delenv(name)
        endpoints = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "GOOGLE_BASE_URL")
        endpoints += ("AZURE_MSI_ENDPOINT", "AZURE_AUTHORITY_HOST")
        variables = s3_server.get_environment() | dict.fromkeys(endpoints, server.url)
        variables |= {
            "GOOGLE_SKIP_SIGNATURE": "true",
            "AZURE_STORAGE_CONNECTION_STRING": (
                f"AccountName=first;AccountKey=a2V5;BlobEndpoint={server.url}/first"
            ),
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
