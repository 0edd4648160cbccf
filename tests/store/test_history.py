from dataclasses import replace

import pytest

import cbir
from cbir.errors import ConflictError, DamagedIndexError, UsageError
from cbir.filesystem import open_directory
from cbir.store import manifest
from cbir.store.history import roll_back_snapshot, vacuum_snapshots
from cbir.store.layout import Run
from tests import stored
from tests.store.indexes import backdate_snapshot


def test_snapshot_expires_seven_days_after_it_is_superseded(mutable_collection):
    index, directory = mutable_collection[1], open_directory(mutable_collection[1])
    backdate_snapshot(index, 1, days=30)
    roll_back_snapshot(directory, 1)
    roll_back_snapshot(directory, 1)
    assert vacuum_snapshots(directory).snapshot_count == 0
    backdate_snapshot(index, 2, days=7.1)
    assert vacuum_snapshots(directory).snapshot_count == 1
    assert manifest.list_snapshot_numbers(directory) == [2, 3]
    with pytest.raises(UsageError, match="snapshot 1 has expired"):
        cbir.Index(index, 1)
    with pytest.raises(UsageError, match="snapshot 9 does not exist"):
        roll_back_snapshot(directory, 9)


def test_rollback_to_snapshot_with_missing_file_raises(mutable_collection):
    index = mutable_collection[1]
    file, directory = stored.list_table_files(index, "vectors")[0], open_directory(index)
    file.unlink()
    with pytest.raises(DamagedIndexError) as raised:
        roll_back_snapshot(directory, 1)
    assert str(raised.value) == (
        f"cannot roll back to snapshot 1: index file {file} is missing; "
        "restore it, or choose another"
    )
    assert manifest.list_snapshot_numbers(directory) == [1]


def test_commit_with_expired_snapshot_number_raises_conflict(mutable_collection):
    directory = open_directory(mutable_collection[1])
    first_manifest = manifest.read_manifest(directory, 1)
    roll_back_snapshot(directory, 1)
    vacuum_snapshots(directory, 0)
    with pytest.raises(ConflictError):
        manifest.commit_manifest(directory, replace(first_manifest, image_count=0))
    assert manifest.list_snapshot_numbers(directory) == [2]


def test_vacuum_deletes_only_orphaned_index_files(mutable_collection):
    source, index = mutable_collection
    directory, files_before = open_directory(index), stored.read_tree(index)
    orphaned_name, in_progress_name = (
        Run(directory, number).generate_file_name("vectors/cluster=0") for number in (1, 2)
    )
    retained_names = [
        in_progress_name,
        "notes.txt",
        "images/foreign.jpg",
        "vectors/cluster=0/1-foreign.parquet",
    ]
    for name in (orphaned_name, *retained_names):
        directory.write(name, b"1234")
    assert vacuum_snapshots(directory, 0) == (0, 1, 4)
    assert stored.read_tree(index) == files_before | dict.fromkeys(retained_names, b"1234")
    assert len(cbir.Index(index).search(source / "a/000.jpg")) == 20


@pytest.fixture
def two_snapshots(mutable_collection):
    source, index = mutable_collection
    (source / "a/000.jpg").unlink()
    cbir.build(source, index, retrain=True, workers=2)
    return source, index


def test_open_index_follows_rollback_and_vacuum_unless_pinned(two_snapshots, monkeypatch):
    source, index = two_snapshots
    directory, query = open_directory(index), source / "b/001.jpg"
    unpinned_index, pinned_index = cbir.Index(index), cbir.Index(index, 2)
    expected_hits = cbir.Index(index, 1).search(query, 60)

    def vacuum_then_commit(*arguments, commit=manifest.commit_manifest):
        vacuum_snapshots(directory, 0)  # expires the rollback's target snapshot
        commit(*arguments)

    monkeypatch.setattr(manifest, "commit_manifest", vacuum_then_commit)
    assert roll_back_snapshot(directory, 1).snapshot_number == 3
    assert vacuum_snapshots(directory, 0).file_count > 5
    assert (len(unpinned_index), len(expected_hits)) == (59, 60)
    assert unpinned_index.search(query, 60) == expected_hits
    with pytest.raises(UsageError, match="snapshot 2 has expired"):
        pinned_index.search(query)
    live_names = {
        str(file.relative_to(index))
        for table_name in ("vectors", "images", "models")
        for file in stored.list_table_files(index, table_name)
    }
    names = stored.read_tree(index)
    assert {name for name in names if not name.startswith(("snapshots", "lists"))} == live_names
