import errno
from unicodedata import normalize

import pytest

from cbir.errors import CbirError
from cbir.filesystem import open_directory
from cbir.filesystem.local import LocalDirectory
from cbir.sources.path_resolution import (
    PREFIX_BASE,
    SOURCE_BASE,
    TABLE_BASE,
    BaseMatches,
    choose_bases,
    interpret_path,
    stat_listed_path,
)

NFC, NFD = normalize("NFC", "é"), normalize("NFD", "é")


def get_paths(root, table_directory, written_path):
    return [candidate.path for candidate in interpret_path(root, table_directory, written_path)]


@pytest.mark.parametrize(
    "written_path",
    [
        "a/é.jpg",
        "./a//é.jpg",
        "a\\é.jpg",
        "/data/photos/a/é.jpg",
        "../photos/a/é.jpg",
        "C:\\me\\photos\\a\\é.jpg",
        "a/e\u0301.jpg",
    ],
)
def test_every_path_style_resolves_to_the_image(written_path):
    assert "a/é.jpg" in get_paths("/data/photos", "/data/tables", written_path)


def test_source_directory_matches_in_either_unicode_form():
    for written_path in (f"/data/{NFC}/a.jpg", f"{NFC}/a.jpg", f"D:/{NFC}/a.jpg"):
        assert "a.jpg" in get_paths(f"/data/{NFD}", "/data", written_path)


def test_image_of_another_directory_is_not_matched():
    assert "a/b.jpg" not in get_paths("/data/photos", "/data", "/data/other/a/b.jpg")
    assert get_paths("/photos/photos", "/", "/photos/photos/photos/b.jpg")[1:] == ["photos/b.jpg"]
    assert "a/b.jpg" in get_paths("s3://bucket/photos", "s3://bucket", "photos/a/b.jpg")


def test_each_style_of_path_gets_one_base():
    source = BaseMatches("", SOURCE_BASE, "", 2, "b.jpg")
    fallback = BaseMatches("", TABLE_BASE, "", 1, "deleted.jpg")
    absolute = BaseMatches("/", SOURCE_BASE, "", 1, "/data/photos/c.jpg")
    backup = BaseMatches("/", PREFIX_BASE, "/backup/photos", 9, "/backup/photos/d.jpg")
    drive = BaseMatches("C:/", PREFIX_BASE, "C:/photos", 1, "C:/photos/e.jpg")
    matches = [drive, backup, fallback, absolute, source]
    assert choose_bases(matches, "/data/photos", "meta.csv") == [source, absolute, drive]


@pytest.mark.parametrize(
    "matches",
    [
        [("", SOURCE_BASE, "", 1, "a.jpg"), ("", TABLE_BASE, "", 5, "b.jpg")],
        [
            ("/", PREFIX_BASE, "/2019/photos", 5, "a.jpg"),
            ("/", PREFIX_BASE, "/x/photos", 1, "b.jpg"),
        ],
    ],
)
def test_table_with_two_plausible_bases_is_rejected(matches):
    with pytest.raises(CbirError, match=r"meta\.csv has the paths 'a\.jpg' and 'b\.jpg'"):
        choose_bases(map(BaseMatches._make, matches), "/data/photos", "meta.csv")


def test_subdirectory_with_the_name_of_the_source_is_not_the_source(tmp_path):
    root = tmp_path / "photos"
    matches = [BaseMatches("", TABLE_BASE, "", 1, "photos/a.jpg")]
    assert choose_bases(matches, str(root), "meta.csv") == matches
    (root / "photos").mkdir(parents=True)
    assert choose_bases(matches, str(root), "meta.csv") == []


def list_path(directory, written_path):
    entries = stat_listed_path(open_directory(directory), str(directory), written_path)
    return [(entry.path, entry.status) for entry in entries]


@pytest.mark.parametrize(
    ("written_path", "name"),
    [
        ("a\\b.jpg", "a\\b.jpg"),
        ("a\\b.jpg", "a/b.jpg"),
        (f"{NFC}.jpg", f"{NFD}.jpg"),
        (f"{NFD}.jpg", f"{NFC}.jpg"),
        (f"{NFC}\\{NFC}.jpg", f"{NFC}/{NFD}.jpg"),
    ],
)
def test_listed_path_resolves_to_the_stored_name(tmp_path, written_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    assert list_path(tmp_path, written_path) == [(name, "image")]
    assert list_path(tmp_path, f"{tmp_path}/{written_path}") == [(name, "image")]


def test_files_that_differ_only_in_unicode_form_are_distinct(tmp_path):
    assert list_path(tmp_path, f"a\\{NFD}.jpg") == [(f"a/{NFD}.jpg", "skipped")]
    for name in (f"{NFC}.jpg", f"{NFD}.jpg"):
        (tmp_path / name).touch()
        assert list_path(tmp_path, name) == [(name, "image")]


def test_storage_error_on_another_form_is_not_a_missing_file(tmp_path, monkeypatch):
    def fail_on_nfd(self, name, stat=LocalDirectory.stat):
        if NFD in name:
            raise OSError(errno.EIO, "Input/output error")
        return stat(self, name)

    monkeypatch.setattr(LocalDirectory, "stat", fail_on_nfd)
    assert list_path(tmp_path, f"{NFC}.jpg") == [(f"{NFD}.jpg", "unreachable")]
