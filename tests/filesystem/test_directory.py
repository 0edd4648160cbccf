"""The `Directory` contract, on a local file system and in a bucket."""

import os
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cbir.filesystem import open_directory


@pytest.fixture(params=["local", "s3"])
def directory(request, tmp_path):
    root = (
        tmp_path if request.param == "local" else f"{request.getfixturevalue('s3')}/{tmp_path.name}"
    )
    return open_directory(f"{root}/idx [1] #%20é")


def list_names(directory, prefix=""):
    return sorted(entry.name for entry in directory.list(prefix))


@pytest.mark.parametrize("name", ["a", "x/y/a b+%20%#?[1]:é🐈.jpg", r"a\x5cxe9\b"])
@pytest.mark.parametrize("buffer_type", [bytes, memoryview, pa.py_buffer])
def test_read_list_and_stat_reflect_the_last_write(directory, name, buffer_type):
    directory.write(name, b"old")
    directory.write(name, buffer_type(b"content"))
    assert (directory.read(name), directory.read(name, 3)) == (b"content", b"con")
    assert directory.read(name, 1 << 40) == b"content"
    (entry,) = directory.list()
    assert entry[:3] == directory.stat(name)[:3]
    assert entry[:2] == (name, 7)


def test_empty_files_are_listed_and_read(directory):
    directory.write("_SUCCESS", b"")
    directory.write("1.json", pa.BufferOutputStream().getvalue())
    assert list_names(directory) == ["1.json", "_SUCCESS"]
    assert directory.read("_SUCCESS", 10) == b""


def test_multipart_file_round_trips(directory):
    data = os.urandom(1 << 20) * 17
    directory.write("large", pa.py_buffer(data))
    assert directory.read("large") == data


def test_opened_file_supports_parquet_range_reads(directory):
    table, sink = pa.table({"a": range(50_000), "b": range(50_000)}), pa.BufferOutputStream()
    pq.write_table(table, sink, row_group_size=10_000)
    directory.write("t.parquet", sink.getvalue())
    with directory.open("t.parquet") as file:
        assert pq.ParquetFile(file).read_row_group(2, ["b"]) == table.select(["b"])[20_000:30_000]


def test_missing_file_raises_a_one_line_error(directory):
    assert list_names(directory) == []
    for operation in (
        directory.read,
        directory.stat,
        directory.open,
        lambda name: directory.move(name, "b"),
    ):
        with pytest.raises(FileNotFoundError, match=r"\A.*absent.*\Z"):
            operation("absent")


def test_listing_reflects_moves_and_deletes(directory):
    for name in ("a/1", "a/b/2", "ab/3"):
        directory.write(name, name.encode())
    assert list_names(directory, "a") == list_names(directory, "a/") == ["a/1", "a/b/2"]
    directory.move("a/1", "c/d/4")
    directory.delete(iter(["absent", "ab/3"]))
    directory.prune()
    assert {name: directory.read(name) for name in list_names(directory)} == {
        "a/b/2": b"a/b/2",
        "c/d/4": b"a/1",
    }


def test_create_rejects_an_existing_file_with_identical_content(directory):
    directory.check_atomic("scratch")
    directory.create("s/1", b"first")
    for data in (b"first", b"second"):
        with pytest.raises(FileExistsError):
            directory.create("s/1", data)
    assert (list_names(directory), directory.read("s/1")) == (["s/1"], b"first")


def test_absolute_names_resolve_outside_the_directory(directory, tmp_path, s3):
    for other_directory in (
        open_directory(tmp_path / "other"),
        open_directory(f"{s3}/{tmp_path.name}/other"),
    ):
        other_directory.write("a", b"elsewhere")
        name = other_directory.locate("a")
        assert (directory.read(name, 4), directory.locate(name)) == (b"else", name)
        assert directory.stat(name)[:2] == (name, 9)


def test_pickle_contains_no_credentials(directory):
    directory.write("a", b"1")
    assert b"dummy" not in pickle.dumps(directory)
    assert pickle.loads(pickle.dumps(directory)).read("a") == b"1"
