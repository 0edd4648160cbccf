import os
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from cbir.errors import CbirError, UnknownOutcomeError
from cbir.filesystem import open_directory
from tests import s3 as s3_server

PAGE_SIZE = 10


@pytest.fixture
def directory(s3, uncached_clients, tmp_path):
    return open_directory(f"{s3}/{tmp_path.name}")


@pytest.fixture
def proxy(directory, monkeypatch):
    """A proxy. `intercept_put(forward_request, headers)` returns a status, or None to forward.

    Listings have `PAGE_SIZE` keys per page.
    """

    class ProxyHandler(BaseHTTPRequestHandler):
        def handle_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            upstream = HTTPConnection("127.0.0.1", s3_server.get_port())

            if "list-type=2" in self.path:
                self.path += f"&max-keys={PAGE_SIZE}"

            def forward_request():
                upstream.request(self.command, self.path, body, dict(self.headers))
                response = upstream.getresponse()
                return response.status, response.getheaders(), response.read()

            status = (
                proxy_server.intercept_put(forward_request, self.headers)
                if self.command == "PUT"
                else None
            )
            status, headers, content = (status, [], b"") if status else forward_request()
            upstream.close()
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

    with HTTPServer(("127.0.0.1", 0), ProxyHandler) as proxy_server:
        threading.Thread(target=proxy_server.serve_forever, args=[0.01]).start()
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy_server.server_port}")
        yield proxy_server
        proxy_server.shutdown()


def put_object(directory, key, body=b"1"):
    s3_server.create_client().put_object(
        Bucket=s3_server.BUCKET, Key=f"{directory.prefix}/{key}", Body=body
    )


def test_list_and_delete_span_several_pages(directory, proxy, monkeypatch):
    for module in ("keys", "object_store"):
        monkeypatch.setattr(f"cbir.filesystem.{module}.LIST_PAGE_SIZE", PAGE_SIZE)
    proxy.intercept_put = lambda forward_request, headers: None
    names = [f"{index:02}" for index in range(25)]
    for name in names:
        directory.write(name, b"1")
    assert [entry.name for entry in directory.list()] == names
    put_object(directory, "15//invalid")  # on the second page, where obstore then fails
    assert [entry.name for entry in directory.list()] == sorted([*names, "15//invalid"])
    directory.delete(names)
    assert [entry.name for entry in directory.list()] == ["15//invalid"]


@pytest.mark.parametrize("invalid_keys", [[], ["z//a"]])
def test_directory_markers_are_not_listed(directory, invalid_keys):
    for marker in ("", "empty/", "2020.01/"):
        put_object(directory, marker, b"")
    for key in ("2020.01/a", *invalid_keys):
        put_object(directory, key)
    assert [entry.name for entry in directory.list()] == ["2020.01/a", *invalid_keys]


def test_store_that_ignores_conditional_puts_is_rejected(directory, proxy):
    proxy.intercept_put = lambda forward_request, headers: headers.__delitem__("If-None-Match")
    with pytest.raises(CbirError, match="created twice"):
        directory.check_atomic("scratch")
    assert list(directory.list()) == []


def test_store_without_conditional_puts_is_rejected(directory, proxy):
    proxy.intercept_put = lambda forward_request, headers: 501
    with pytest.raises(CbirError, match="no conditional put"):
        directory.create("a", b"1")


def test_create_succeeds_when_its_retry_conflicts_with_its_first_attempt(directory, proxy):
    statuses = []

    def drop_first_response(forward_request, headers):
        statuses.append(forward_request()[0])
        return 503 if len(statuses) == 1 else statuses[-1]

    proxy.intercept_put = drop_first_response
    directory.create("a", b"content")
    assert (statuses, directory.read("a")) == ([200, 412], b"content")


def test_conflict_without_an_object_is_an_unknown_outcome(directory, proxy):
    proxy.intercept_put = lambda forward_request, headers: 409
    with pytest.raises(UnknownOutcomeError):
        directory.create("a", b"1")


def test_forbidden_put_raises_a_one_line_error(directory, proxy):
    proxy.intercept_put = lambda forward_request, headers: 403
    with pytest.raises(PermissionError, match=r"\A.*403 Forbidden.*\Z"):
        directory.create("a", b"1")


def test_listing_a_missing_bucket_raises(directory):
    with pytest.raises(OSError, match=r"\A.*No such bucket.*\Z"):
        list(open_directory("s3://absent/x").list())


def test_profile_supplies_credentials_and_region(directory, proxy, tmp_path, monkeypatch):
    (tmp_path / "config").write_text("[profile work]\nregion = eu-west-3\n")
    (tmp_path / "keys").write_text("[work]\naws_access_key_id = WORK\naws_secret_access_key = x\n")
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION", "DEFAULT_REGION"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    authorizations = []
    proxy.intercept_put = lambda forward_request, headers: authorizations.append(
        headers["Authorization"]
    )
    directory.write("a", b"1")
    assert "Credential=WORK/" in authorizations[0]
    assert "/eu-west-3/" in authorizations[0]


def test_missing_credentials_raise_permission_error(directory, proxy, monkeypatch):
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(PermissionError, match="No AWS credentials"):
        directory.write("a", b"1")


def test_skip_signature_sends_unsigned_requests(directory, proxy, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    authorizations = []
    proxy.intercept_put = lambda forward_request, headers: authorizations.append(
        headers["Authorization"]
    )
    directory.write("a", b"1")
    assert authorizations == [None]
