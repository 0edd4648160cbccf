import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbir.errors import UsageError
from cbir.filesystem import open_directory, open_parent_directory
from cbir.filesystem.names import decode_name, encode_name

NAME_FRAGMENTS = [
    b"\\",
    b"x",
    b"e9",
    b"5c",
    b"\xe9",
    b"\xc3",
    b"\xa9",
    b"\\xe9",
    b"\\x5c",
    b"\xed\xb3\xa9",
]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(NAME_FRAGMENTS) | st.binary(max_size=2)).map(b"".join))
def test_any_name_round_trips_through_valid_utf8(name_bytes):
    text = encode_name(name_bytes)
    assert decode_name(text.encode().decode()) == name_bytes
    assert encode_name(os.fsdecode(name_bytes)) == text


@pytest.mark.parametrize("name", ["café", "a%20b", "two\nlines", r"a\b\x41\\", "猫🐈"])
def test_ordinary_names_are_unchanged(name):
    assert encode_name(name.encode()) == name


def test_invalid_bytes_and_ambiguous_backslashes_are_escaped():
    assert encode_name(b"caf\xe9") == r"caf\xe9"
    assert encode_name(rb"caf\xe9") == r"caf\x5cxe9"


def test_names_do_not_depend_on_the_locale(tmp_path):
    for name_bytes in (b"caf\xe9", "café".encode()):
        (tmp_path / os.fsdecode(name_bytes)).write_bytes(name_bytes)
    code = (
        "import sys; from cbir.filesystem import open_directory;"
        "directory = open_directory(sys.argv[1]);"
        "print(ascii(sorted((file.name, directory.read(file.name)) for file in directory.list())))"
    )
    ascii_environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path], env=ascii_environment)
    assert output.decode().strip() == ascii([(r"caf\xe9", b"caf\xe9"), ("café", "café".encode())])


@pytest.mark.parametrize("name_bytes", [b"a#b?c [1]", b"a%20b", b"s3:x", b"caf\xe9", rb"caf\xe9"])
def test_equivalent_locations_open_the_same_directory(name_bytes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / os.fsdecode(name_bytes)
    directory = open_directory(path)
    for location in (directory.location, path.as_uri(), encode_name(name_bytes), Path(path.name)):
        assert open_directory(location) == directory
    assert directory.locate("x") == str(path / "x")
    assert open_parent_directory(path) == (open_directory(tmp_path), encode_name(name_bytes))
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3a://b/a%20#?/", "s3://b/a%20#?"),
        ("S3://b/", "s3://b"),
        ("gs://b/x/y", "gs://b/x/y"),
        ("abfss://c@a.dfs.core.windows.net/x", "abfs://c@a.dfs.core.windows.net/x"),
    ],
)
def test_bucket_url_is_normalized(url, expected):
    assert open_directory(url).location == expected
    assert open_parent_directory(f"{expected}/a.jpg") == (open_directory(expected), "a.jpg")


@pytest.mark.parametrize(
    "location", ["", "hdfs://n/x", "s3:///x", "file://n/x", "s3://k:secret@b/x"]
)
def test_unsupported_location_is_rejected_without_printing_secrets(location):
    with pytest.raises(UsageError) as raised:
        open_directory(location)
    assert "secret" not in str(raised.value)
