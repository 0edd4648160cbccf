"""An S3 policy that grants only `PREFIX/*`, enforced by a proxy in front of the S3 server."""

from http.client import HTTPConnection
from urllib.parse import parse_qs, urlsplit

import pytest

from cbir.config import IndexOptions
from cbir.filesystem import open_directory
from cbir.filesystem.output import JobOutput
from cbir.pipelines.indexing.plan import create_plan
from cbir.pipelines.inputs import ImageSource
from tests import s3 as s3_server
from tests.photos import write_photos

ACCESS_DENIED_RESPONSE = 403, b"<Error><Code>AccessDenied</Code></Error>"
GRANTED_PREFIXES = ("photos/", "index/", "out/", "tables/", "empty/", "unreadable/")


@pytest.fixture
def base_url(s3, mock_store, tmp_path):
    """The URL under which only `GRANTED_PREFIXES` are accessible. `unreadable/` is list-only."""
    granted_keys = tuple(f"{tmp_path.name}/{prefix}" for prefix in GRANTED_PREFIXES)

    def enforce_policy(request):
        url = urlsplit(request.path)
        key = url.path.removeprefix(f"/{s3_server.BUCKET}").removeprefix("/")
        resource = key or parse_qs(url.query).get("prefix", [""])[0]
        is_bulk_delete = url.query == "delete"
        if "/unreadable/" in key or not (resource.startswith(granted_keys) or is_bulk_delete):
            return ACCESS_DENIED_RESPONSE
        upstream = HTTPConnection("127.0.0.1", s3_server.get_port())
        upstream.request(request.command, request.path, request.body, dict(request.headers))
        response = upstream.getresponse()
        # Without s3:ListBucket on the whole bucket, S3 can answer 403 for a missing key.
        if response.status == 404:
            return ACCESS_DENIED_RESPONSE
        return response.status, response.read(), response.getheaders()

    mock_store.respond = enforce_policy
    return f"{s3}/{tmp_path.name}"


def test_job_inputs_and_outputs_need_only_prefix_permissions(base_url, tmp_path):
    write_photos(tmp_path / "photos", 1)
    directory = open_directory(base_url)
    directory.write("photos/a.jpg", next((tmp_path / "photos").rglob("*.jpg")).read_bytes())
    directory.write("tables/labels.csv", b"path,label\na.jpg,cat\n")

    options = IndexOptions(metadata=f"{base_url}/tables/labels.csv")
    plan = create_plan(f"{base_url}/photos", f"{base_url}/index", options)
    assert plan.source.location == f"{base_url}/photos"
    assert plan.metadata.first_rows["label"].to_pylist() == ["cat"]
    assert ImageSource.open(f"{base_url}/photos").may_have_images()  # as QUERIES or --against
    plan.run.directory.check_atomic("scratch")
    JobOutput(open_directory(f"{base_url}/out"), "hits").check_directory()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("photos", IsADirectoryError),
        ("empty", IsADirectoryError),
        ("photos/a", FileNotFoundError),
        ("unreadable/a.jpg", PermissionError),
        ("private/a.jpg", PermissionError),
        ("private", PermissionError),
    ],
)
def test_forbidden_key_is_diagnosed(base_url, name, expected):
    directory = open_directory(base_url)
    for key in ("photos/a.jpg", "unreadable/a.jpg", "private/a.jpg"):
        s3_server.create_client().put_object(
            Bucket=s3_server.BUCKET, Key=f"{directory.prefix}/{key}", Body="1"
        )
    for operation in (directory.stat, directory.read):
        with pytest.raises(expected):
            operation(name)
