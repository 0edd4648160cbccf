"""`Index.refresh` gives the results of a new `Index`, and does not read a cached file again."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cbir
from cbir.filesystem import open_directory
from cbir.store import parquet
from cbir.store.history import roll_back_snapshot
from tests.edits import write_textured_photos

VECTORS = np.random.default_rng(0).random((900, 8), np.float32)


@pytest.fixture
def read_names(monkeypatch):
    """The names of the Parquet files that this process reads."""
    names, read_table = [], parquet.read_table

    def record_read(directory, name, *arguments, **keywords):
        names.append(name)
        return read_table(directory, name, *arguments, **keywords)

    monkeypatch.setattr(parquet, "read_table", record_read)
    return names


def build_index(root, ids, **options):
    ids = np.asarray(ids)
    table = pa.table({"id": ids, "vector": list(VECTORS[ids]), "shop": ids % 5})
    pq.write_table(table, root / "vectors.parquet")
    cbir.build(root / "vectors.parquet", root / "index", vectors=True, clusters=4, **options)


def search_all(index):
    return index.search_vectors(VECTORS[0], k=900, probes="all", where="shop != 3")


@pytest.mark.usefixtures("inline_tasks")
def test_refresh_reads_only_new_files(tmp_path, read_names):
    build_index(tmp_path, range(800))
    index = cbir.Index(tmp_path / "index")
    search_all(index)
    assert not index.refresh()
    for ids in (range(10, 820), range(15, 824)):
        old_names = {file.name for file in index.snapshot.vector_files}
        build_index(tmp_path, ids)
        expected = search_all(cbir.Index(tmp_path / "index"))
        read_names.clear()
        assert index.refresh()
        assert search_all(index) == expected
        files = index.snapshot.vector_files
        assert any(file.deletion_vector and file.name in old_names for file in files)
        assert set(read_names) == {file.name for file in files} - old_names


@pytest.mark.usefixtures("inline_tasks")
def test_refreshed_index_equals_a_new_one(tmp_path):
    """`lazy_index` skips searches, so it carries data over several snapshots."""
    rng = np.random.default_rng(0)
    build_index(tmp_path, range(800))
    index, lazy_index = (cbir.Index(tmp_path / "index") for _ in range(2))
    for step, action in enumerate(["update", "update", "update", "rollback", "update", "retrain"]):
        if action == "rollback":
            roll_back_snapshot(open_directory(tmp_path / "index"), 1)
        else:
            ids = np.flatnonzero(rng.random(900) < np.where(np.arange(900) < 800, 0.99, 0.1))
            build_index(tmp_path, ids, retrain=action == "retrain")
        assert index.refresh()
        assert lazy_index.refresh()
        expected = search_all(cbir.Index(tmp_path / "index"))
        assert search_all(index) == expected
        assert step % 2 or search_all(lazy_index) == expected


def test_refresh_keeps_postings_and_finds_new_images(keypoint_collection, tmp_path, read_names):
    source, index_directory = (shutil.copytree(p, tmp_path / p.name) for p in keypoint_collection)
    cbir.build(source, index_directory)
    index, queries = cbir.Index(index_directory), sorted(source.glob("[ab]/*.jpg"))
    index.match(queries)
    old_names = {file.name for file in index.snapshot.keypoint_files}
    queries += write_textured_photos(source, 1, first_seed=50)
    cbir.build(source, index_directory)
    expected = cbir.Index(index_directory).match(queries)
    read_names.clear()
    assert index.refresh()
    assert index.match(queries) == expected
    assert expected["path"][-1].as_py() == "a/050.jpg"
    assert old_names < {file.name for file in index.snapshot.keypoint_files}
    assert old_names.isdisjoint(read_names)


@pytest.mark.usefixtures("inline_tasks")
def test_refresh_follows_a_recreated_index_but_not_from_a_pinned_snapshot(tmp_path):
    build_index(tmp_path, range(100))
    index, pinned = cbir.Index(tmp_path / "index"), cbir.Index(tmp_path / "index", 1)
    search_all(index)
    shutil.rmtree(tmp_path / "index")
    build_index(tmp_path, range(50))
    assert (index.refresh(), pinned.refresh()) == (True, False)
    assert (len(search_all(index)), len(pinned)) == (40, 100)
