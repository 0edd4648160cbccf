"""What `duplicates` does when a file is not as it was indexed."""

import errno
import os
from dataclasses import dataclass

import pytest
from PIL import Image

from cbir.filesystem import open_directory
from cbir.filesystem.identity import get_identities, get_target_identities
from cbir.filesystem.local import LocalDirectory
from tests.duplicate_groups import group_rows, make_index_row
from tests.photos import generate_photo


@dataclass(frozen=True)
class FailingDirectory(LocalDirectory):
    method: str
    name: str
    error_number: int

    def raise_if_selected(self, method, name):
        if (method, name) == (self.method, self.name):
            raise OSError(self.error_number, "injected", name)

    def read(self, name, limit=None):
        self.raise_if_selected("read", name)
        return super().read(name, limit)

    def stat(self, name):
        self.raise_if_selected("stat", name)
        return super().stat(name)


@pytest.fixture
def rows(tmp_path):
    """The rows of `a.jpg`, and of the newer `b.jpg` with the same bytes, and of a small copy."""
    image = Image.fromarray(generate_photo(0, (320, 240)))
    for age, (name, factor) in enumerate({"a.jpg": 1, "b.jpg": 1, "small.jpg": 2}.items()):
        image.reduce(factor).save(tmp_path / name, quality=90)
        os.utime(tmp_path / name, (1000 + age,) * 2)
    return [make_index_row(path) for path in sorted(tmp_path.iterdir())]


def test_replaced_keeper_with_its_size_and_mtime_restored_is_excluded(rows, tmp_path):
    assert group_rows(open_directory(tmp_path), rows) == {"a.jpg": ["b.jpg", "small.jpg"]}
    data = bytearray((tmp_path / "a.jpg").read_bytes())
    data[-100] ^= 1
    (tmp_path / "a.jpg").write_bytes(data)
    os.utime(tmp_path / "a.jpg", (1000, 1000))
    rows[0]["stamp"] = open_directory(tmp_path).stat("a.jpg").stamp  # as after bit rot
    assert group_rows(open_directory(tmp_path), rows) == {"b.jpg": ["small.jpg"]}


@pytest.mark.parametrize("method", ["read", "stat"])
@pytest.mark.parametrize("error_number", [errno.EACCES, errno.ENOENT])
def test_unreadable_original_has_only_identical_copies(rows, tmp_path, method, error_number):
    directory = FailingDirectory(str(tmp_path), method, "a.jpg", error_number, open_parent=None)
    assert group_rows(directory, [rows[0], rows[2]]) == {}
    assert group_rows(directory, rows[:2]) == {"b.jpg": ["a.jpg"]}


@pytest.mark.parametrize("method", ["read", "stat"])
def test_transient_error_is_raised(rows, tmp_path, method):
    with pytest.raises(OSError, match="injected"):
        group_rows(
            FailingDirectory(str(tmp_path), method, "a.jpg", errno.EIO, open_parent=None), rows
        )


def test_objects_in_a_bucket_are_verified_with_their_sidecars(rows, tmp_path, s3):
    bucket = open_directory(f"{s3}/originals")
    for row in rows:
        bucket.write(row["path"], (tmp_path / row["path"]).read_bytes())
    bucket.write("b.MOV", b"video")
    assert group_rows(bucket, rows) == {"b.jpg": ["a.jpg", "small.jpg"]}


@pytest.mark.parametrize("sidecar", ["{}.MOV", "{}.xmp", "{}.AAE", "{}.jpg.json"])
def test_file_with_a_sidecar_never_loses_to_one_without(rows, tmp_path, sidecar):
    (tmp_path / sidecar.format("b")).write_bytes(b"sidecar")
    assert group_rows(open_directory(tmp_path), rows) == {"b.jpg": ["a.jpg", "small.jpg"]}
    (tmp_path / sidecar.format("b")).rename(tmp_path / sidecar.format("small"))
    assert group_rows(open_directory(tmp_path), rows) == {"a.jpg": ["b.jpg"]}


def test_sidecars_are_compared_by_content(rows, tmp_path):
    (tmp_path / "a.txt").write_text("a dog")
    (tmp_path / "b.txt").write_text("a cat")
    assert group_rows(open_directory(tmp_path), rows[:2]) == {}
    (tmp_path / "b.txt").write_text("a dog")
    assert group_rows(open_directory(tmp_path), rows[:2]) == {"a.jpg": ["b.jpg"]}
    (tmp_path / "b.NEF").write_bytes(b"raw")
    camera_rows = [row | {"camera": True} for row in rows[:2]]
    assert group_rows(open_directory(tmp_path), camera_rows) == {"b.jpg": ["a.jpg"]}


def test_symlink_is_no_keeper_of_a_regular_file(rows, tmp_path):
    (tmp_path / "a.jpg").rename(tmp_path / "target")
    (tmp_path / "a.jpg").symlink_to("target")
    assert group_rows(open_directory(tmp_path), rows[:2]) == {"b.jpg": ["a.jpg"]}
    assert group_rows(open_directory(tmp_path), [rows[0], rows[2]]) == {}


def test_symlink_depends_on_every_link_of_its_chain(rows, tmp_path):
    (tmp_path / "first").symlink_to("second")
    (tmp_path / "second").symlink_to(tmp_path / "a.jpg")
    directory = open_directory(tmp_path)
    expected = [*get_identities(directory, "second", ""), *get_identities(directory, "a.jpg", "")]
    assert get_target_identities(directory, "first") == expected


@pytest.mark.parametrize(
    ("location", "path", "stamp", "is_same"),
    [
        ("abfs://photos/2024", "a.jpg", "0x1", True),
        ("abfss://photos@account.blob.core.windows.net", "2024/a.jpg", "0x1", True),
        ("abfs://photos@backup.dfs.core.windows.net/2024", "a.jpg", "0x2", False),
        ("abfs://photos/2025", "a.jpg", "0x1", False),
    ],
)
def test_azure_blob_is_recognized_under_each_url(location, path, stamp, is_same):
    indexed = open_directory("abfs://photos@account.dfs.core.windows.net/2024")
    identities = set(get_identities(indexed, "a.jpg", "0x1"))
    assert bool(identities & set(get_identities(open_directory(location), path, stamp))) == is_same
