"""`--dry-run` predicts a run, and `--exclude` limits it."""

import logging
import os

import pytest

import cbir
from tests import stored
from tests.containers import create_photo_members, encode_photo, write_container
from tests.photos import write_photo

pytestmark = pytest.mark.usefixtures("inline_tasks")


def predict_and_build(source, index, **options):
    """Return the dry run's summary, which must be the run's, and must have written nothing."""
    files = stored.read_tree(index)
    prediction = cbir.build(source, index, dry_run=True, **options)
    assert (stored.read_tree(index), index.exists()) == (files, bool(files))
    summary = cbir.build(source, index, **options)
    for name in ("images", "added", "changed", "removed", "unchanged", "skipped", "action"):
        assert getattr(prediction, name) == getattr(summary, name), name
    return prediction


def test_dry_run_predicts_each_kind_of_change(mutable_collection, tmp_path):
    source, index = mutable_collection
    members = create_photo_members(range(100, 104)) | {"100.cls": b"cat"}
    write_container(source / "a.tar", members)
    assert predict_and_build(source, tmp_path / "new", containers=True).added == 64
    assert predict_and_build(source, index, containers=True).added == 4
    assert predict_and_build(source, index).action == "none"

    write_photo(source / "a/000.jpg", 200)
    os.utime(source / "a/003.jpg", (0, 0))
    (source / "a/006.jpg").rename(source / "moved.jpg")
    del members["103.jpg"]
    write_container(source / "a.tar", members | {"100.cls": b"dog", "101.jpg": encode_photo(201)})
    assert [
        tuple(row.values()) for row in predict_and_build(source, index).preview.to_pylist()
    ] == [
        ("add", "moved.jpg"),
        ("change", "a.tar/100.jpg"),
        ("change", "a.tar/101.jpg"),
        ("change", "a/000.jpg"),
        ("remove", "a.tar/103.jpg"),
        ("remove", "a/006.jpg"),
    ]
    assert predict_and_build(source, index, keypoints=True).action == "update"


def test_dry_run_prints_paths_and_the_guard(mutable_collection, cli):
    result = cli("index", *mutable_collection, "--dry-run", "--exclude", "[ab]", "--format", "json")
    assert [result.rows[0][key] for key in ("snapshot", "removed", "dry_run")] == [1, 40, True]
    for text in (
        "Would remove a/000.jpg",
        "Would remove 20 more",
        "would stop: ",
        "--exclude are right",
    ):
        assert text in result.stderr


def test_globs_are_kept_until_replaced(mutable_collection, cli, caplog):
    source, index = mutable_collection
    (source / "c/corrupt.jpg").write_text("text")

    def list_paths(*flags):
        assert cli("index", source, index, *flags).exit_code == 0
        return set(cbir.Index(index).paths())

    all_paths = list_paths()
    expected = {path for path in all_paths if path[0] != "c" and path != "a/000.jpg"}
    assert list_paths("--exclude", "c/", "--exclude", "000.*", "--allow-removals") == expected
    assert not cbir.Index(index).skipped()
    assert stored.read_manifest(index)["extensions"] == {"exclude": "write"}
    assert list_paths() == list_paths("--rebuild") == expected
    assert list_paths("--exclude", "") == all_paths
    with caplog.at_level(logging.WARNING):
        cbir.build(source, index, exclude=["photos/a", "000.jpg"])
    assert caplog.messages == ["the glob 'photos/a' excludes nothing; write it relative to SOURCE"]
