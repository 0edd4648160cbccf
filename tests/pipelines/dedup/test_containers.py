"""Copies among the members of containers."""

import os

import pyarrow.parquet as pq
import pytest

import cbir
from tests.containers import (
    CONTAINER_NAMES,
    create_photo_members,
    encode_photo,
    get_member_path,
    write_container,
)

pytestmark = pytest.mark.usefixtures("inline_tasks")

PHOTOS = create_photo_members(range(12))


@pytest.fixture
def find_copies(tmp_path):
    """A function that indexes `source`, and returns the path and relation of each group's rows."""

    def run_jobs(**options):
        if not (tmp_path / "index").exists():
            cbir.build(tmp_path / "source", tmp_path / "index", containers=True)
        run_jobs.summary = cbir.duplicates(tmp_path / "index", tmp_path / "groups", **options)
        groups = {}
        for row in pq.read_table(tmp_path / "groups").to_pylist():
            assert row["keep"] == (row["relation"] == "keeper")
            groups.setdefault(row["group"], []).append((row["path"], row["relation"]))
        return sorted(groups.values())

    return run_jobs


@pytest.mark.parametrize("name", CONTAINER_NAMES)
def test_copies_are_verified_and_loose_files_are_kept(name, find_copies, tmp_path):
    members = PHOTOS | {"coarse.jpg": encode_photo(0, quality=60)}
    path = write_container(tmp_path / "source" / name, members)
    os.utime(path, (0, 0))
    (tmp_path / "source/z-identical.jpg").write_bytes(PHOTOS["001.jpg"])
    (tmp_path / "source/z-coarse.jpg").write_bytes(encode_photo(2, quality=60))
    paths = {member: get_member_path(name, members, member) for member in members}
    assert find_copies() == [
        [(paths["000.jpg"], "keeper"), (paths["coarse.jpg"], "copy")],
        [("z-identical.jpg", "keeper"), (paths["001.jpg"], "identical")],
    ]
    write_container(path, create_photo_members(range(20, 33)))
    assert (find_copies(), find_copies.summary.stale > 0) == ([], True)


@pytest.mark.parametrize("name", CONTAINER_NAMES)
def test_against_marks_members_and_never_loose_files(name, find_copies, tmp_path):
    write_container(tmp_path / "source/train.tar", PHOTOS)
    members = {"new.jpg": encode_photo(50), "leak.jpg": encode_photo(3, quality=60)}
    path = write_container(tmp_path / "test" / name, members)
    (tmp_path / "test/loose.jpg").write_bytes(PHOTOS["004.jpg"])
    leak = [("train.tar/003.jpg", "keeper"), (get_member_path(name, members, "leak.jpg"), "copy")]
    assert find_copies(against=path) == [leak]
    assert find_copies(against=path.parent, containers=True) == [
        leak,
        [("train.tar/004.jpg", "keeper"), ("loose.jpg", "keeper")],
    ]
    assert (find_copies.summary.copies, find_copies.summary.matched) == (1, 2)


def test_member_is_not_its_own_copy(find_copies, tmp_path):
    path = write_container(tmp_path / "source/a.tar", PHOTOS | {"twin.jpg": PHOTOS["000.jpg"]})
    (tmp_path / "link.tar").symlink_to(path)
    assert find_copies(against=path) == find_copies(against=tmp_path / "link.tar") == []
