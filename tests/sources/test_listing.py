import errno
import os
import tempfile
from bisect import bisect_right
from hashlib import md5
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbir.errors import CbirError
from cbir.filesystem import FileInfo, open_directory
from cbir.filesystem.object_store import ObjectStoreDirectory
from cbir.sources.listing import get_root_partition, list_partition, stat_image_path
from tests import s3 as s3_server

JPEG = b"\xff\xd8\xff\xe0 and so on"
FILES = {
    "_DSC0001.JPG": (JPEG, "image"),
    "a/12:30 #%20[1]é.jpg": (JPEG, "image"),
    "a/empty.png": (b"", "image"),
    "a/no extension": (JPEG, "image"),
    "a/notes.txt": (b"words", "ignored"),
    "a/nothing": (b"", "ignored"),
    r"a/\x5cxe9.jpg": (JPEG, "image"),
    "a/._b.jpg": (JPEG, "ignored"),
    "a/@eaDir/deep/b.jpg": (JPEG, "ignored"),
    "index2/b.CR2": (b"II*\0", "skipped"),
}


@pytest.fixture(autouse=True)
def _sorted_listings(monkeypatch):
    monkeypatch.setenv("CBIR_SORTED_LISTINGS", "1")


def list_all_partitions(source, **options):
    """Return the entries of `source` by path, and the number of listing rounds."""
    entries, partitions, round_count = [], [get_root_partition()], 0
    while partitions:
        round_entries = [
            entry
            for partition in partitions
            for entry in list_partition(source, partition, **options)
        ]
        entries += [entry for entry in round_entries if entry.status != "more"]
        partitions = [entry.path for entry in round_entries if entry.status == "more"]
        round_count += 1
    entries_by_path = {entry.path: entry for entry in entries}
    assert len(entries_by_path) == len(entries)
    return entries_by_path, round_count


def list_statuses(source, **options):
    return {path: entry.status for path, entry in list_all_partitions(source, **options)[0].items()}


def create_tree(root, files=(), links=()):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(JPEG)
    for name, target in dict(links).items():
        (root / name).symlink_to(target)
    return open_directory(root)


@pytest.fixture(params=["local", "s3"])
def source(request, tmp_path):
    root = (
        tmp_path if request.param == "local" else f"{request.getfixturevalue('s3')}/{tmp_path.name}"
    )
    return open_directory(f"{root}/photos")


@pytest.mark.parametrize("max_file_count", [2, 1000])
def test_every_file_gets_one_entry(source, max_file_count):
    for name, (content, _) in FILES.items():
        source.write(name, content)
    source.write("index/thumbnail.jpg", JPEG)
    entries, round_count = list_all_partitions(
        source, exclude=[source.locate("index")], max_file_count=max_file_count
    )
    expected = {name: status for name, (_, status) in FILES.items()}
    assert {path: entry.status for path, entry in entries.items()} == expected
    assert (round_count > 1) == (max_file_count == 2)
    assert "RAW" in entries["index2/b.CR2"].reason
    assert entries["_DSC0001.JPG"][:4] == stat_image_path(source, "_DSC0001.JPG")[:4]


def test_source_that_is_missing_or_a_file_is_rejected(source):
    with pytest.raises(CbirError, match="check the"):
        list_all_partitions(source)
    source.write("a.jpg", JPEG)
    with pytest.raises(CbirError, match="directory"):
        list_all_partitions(open_directory(source.locate("a.jpg")))


def test_stat_image_path_returns_image_or_skipped(source, tmp_path):
    create_tree(tmp_path, ["other/b.txt", "other/b.nef"])
    assert stat_image_path(source, str(tmp_path / "other/b.txt"))[1:3] == ("image", len(JPEG))
    for path in ("absent.jpg", f"{tmp_path}/other", f"{tmp_path}/other/b.nef", "x://y/z", "a\0"):
        entry = stat_image_path(source, path)
        assert (entry.path, entry.status) == (path, "skipped")
        assert entry.reason


def test_undecodable_names_and_special_files_are_classified(tmp_path):
    source = create_tree(tmp_path, [os.fsdecode(b"\xe9/a\n.jpg"), "photo.pdf"])
    os.mkfifo(tmp_path / "pipe.jpg")
    os.mkfifo(tmp_path / "pipe")
    assert list_statuses(source, max_file_count=1) == {
        "\\xe9/a\n.jpg": "image",
        "photo.pdf": "image",
        "pipe.jpg": "skipped",
        "pipe": "ignored",
    }


def test_invalid_keys_are_skipped(s3):
    for key in ("a.jpg", "b//c.jpg", "d\t.jpg", "e.jpg"):
        s3_server.create_client().put_object(
            Bucket=s3_server.BUCKET, Key=f"invalid/{key}", Body=JPEG
        )
    expected = {"a.jpg": "image", "b//c.jpg": "skipped", "d\t.jpg": "skipped", "e.jpg": "image"}
    assert list_statuses(open_directory(f"{s3}/invalid"), max_file_count=2) == expected


@pytest.mark.parametrize("max_file_count", [1, 1000])
def test_symbolic_links_are_followed_without_duplicates(tmp_path, max_file_count):
    root = tmp_path.resolve()
    create_tree(
        root, ["out/b.jpg", "external/c.jpg"], {"out/back": "../in", "out/self": ".", "alias": "in"}
    )
    links = {
        "duplicate.jpg": "d/a.jpg",
        "same": "d",
        "d/loop": "..",
        "up": "..",
        "dangling.jpg": "absent",
        "cycle.jpg": "cycle.jpg",
        "outside": "../out",
        "c.jpg": "../external/c.jpg",
        "annexed.jpg": ".git/blob",
    }
    create_tree(root / "in", ["d/a.jpg", ".git/blob"], links)
    entries, _ = list_all_partitions(open_directory(root / "alias"), max_file_count=max_file_count)
    assert {
        path: entry.link_target for path, entry in entries.items() if entry.status == "image"
    } == {
        "d/a.jpg": None,
        "outside/b.jpg": f"{root}/out/b.jpg",
        "c.jpg": f"{root}/external/c.jpg",
        "annexed.jpg": f"{root}/in/.git/blob",
    }
    assert {path for path, entry in entries.items() if entry.status == "skipped"} == {
        "dangling.jpg",
        "cycle.jpg",
    }
    assert len(entries) == 13


def test_permission_error_gives_an_unreachable_entry(tmp_path, monkeypatch):
    source = create_tree(tmp_path, ["a.jpg", "locked/b.jpg", "locked.dat", "lost+found/c.jpg"])
    os_open = os.open

    def deny_open(path, *arguments):  # permissions would not stop root
        if Path(path).name.startswith("lo"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return os_open(path, *arguments)

    monkeypatch.setattr(os, "open", deny_open)
    assert list_statuses(source) == {
        "a.jpg": "image",
        "locked": "unreachable",
        "locked.dat": "unreachable",
        "lost+found": "ignored",
    }


DIRECTORIES = ["in", "in/a", "in/a/b", "in/.cache", "x", "x/y", "z"]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(DIRECTORIES), st.sampled_from(DIRECTORIES)), max_size=8))
def test_listing_of_any_link_graph_terminates_without_duplicates(links):
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        link_targets = {
            f"{origin}/link{index}": root / target for index, (origin, target) in enumerate(links)
        }
        create_tree(root, [f"{directory}/p.jpg" for directory in DIRECTORIES], link_targets)
        entries, _ = list_all_partitions(open_directory(root / "in"), max_file_count=3)
        images = [entry for entry in entries.values() if entry.status == "image"]
        assert {entry.path for entry in images if not entry.link_target} == {
            "p.jpg",
            "a/p.jpg",
            "a/b/p.jpg",
        }
        for entry in images:
            assert entry.link_target in (None, os.path.realpath(root / "in" / entry.path))


def make_fake_bucket(keys, root="s3://b"):
    """Return a directory that lists `keys`, which may be more than a test could upload."""
    keys = sorted(keys)

    class FakeBucket(ObjectStoreDirectory):
        def list(self, prefix="", after=""):
            return (
                FileInfo(keys[index], 1, "", 0)
                for index in range(bisect_right(keys, after), len(keys))
            )

    return FakeBucket(root, "", open_parent=None)


@pytest.mark.parametrize(
    "format_key", ["flat/IMG_{:07}".format, lambda index: md5(b"%d" % index).hexdigest()]
)
def test_flat_prefix_is_split_into_parallel_partitions(format_key):
    keys = {f"{format_key(number)}.jpg" for number in range(20_000)}
    entries, round_count = list_all_partitions(make_fake_bucket(keys), max_file_count=200)
    assert set(entries) == keys
    assert round_count <= 4  # sequential partitions would take 100


@pytest.mark.parametrize(
    ("root", "is_split"), [("s3://b", False), ("abfs://c", False), ("gs://b", True)]
)
def test_only_stores_with_sorted_listings_are_split(s3, monkeypatch, root, is_split):
    monkeypatch.delenv("CBIR_SORTED_LISTINGS")
    entries, round_count = list_all_partitions(
        make_fake_bucket([f"{number}.jpg" for number in range(9)], root), max_file_count=2
    )
    assert (len(entries), round_count > 1) == (9, is_split)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.sets(st.text("ab09/-é猫", min_size=1, max_size=5), min_size=1), st.integers(1, 4))
def test_ranges_cover_any_keys_once(stems, max_file_count):
    keys = {f"{stem}.jpg" for stem in stems}
    assert (
        set(list_all_partitions(make_fake_bucket(keys), max_file_count=max_file_count)[0]) == keys
    )
