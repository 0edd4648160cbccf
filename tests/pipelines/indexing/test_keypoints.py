"""The keypoints table, through builds, updates and history."""

import errno
import shutil
from collections import Counter

import numpy as np
import pytest

import cbir
from cbir.errors import CbirError, DamagedIndexError, UsageError
from cbir.features.handcrafted.extractor import HandcraftedExtractor
from cbir.pipelines import decoding
from cbir.pipelines.indexing import compaction
from tests import stored
from tests.data import REPOSITORY_ROOT
from tests.edits import generate_textured_photo, save_image, write_textured_photos


@pytest.fixture
def collection(keypoint_collection, tmp_path):
    source, index = (shutil.copytree(path, tmp_path / path.name) for path in keypoint_collection)
    return source, index


def match_photo(index, seed, snapshot=None):
    matches = cbir.Index(index, snapshot).match(generate_textured_photo(seed))
    return matches["path"].drop_null().to_pylist()


def count_postings(index):
    """Count the postings of each key, reading the table as docs/format.md describes it."""
    tables = map(stored.read_parquet, stored.list_table_files(index, "keypoints"))
    data = b"".join(value for table in tables for value in table["keys"].to_pylist())
    return Counter(np.frombuffer(data, "<i8").tolist())


def list_keys(index):
    rows = stored.read_vector_rows(index).to_pylist()
    return {row["path"]: row["cluster"] << 43 | row["id"] >> 20 for row in rows}


def test_every_image_is_posted_under_its_key(keypoint_collection):
    counts, keys = count_postings(keypoint_collection[1]), list_keys(keypoint_collection[1])
    assert counts == {key: 4 if path == "flat/teal.png" else 124 for path, key in keys.items()}
    assert stored.read_manifest(keypoint_collection[1])["extensions"] == {"keypoints": "write"}


def test_adding_the_flag_reads_each_file_once_and_changes_no_result(
    tmp_path, monkeypatch, inline_tasks
):
    source, index = tmp_path / "photos", tmp_path / "index"
    files = write_textured_photos(source, 8)
    cbir.build(source, index)
    before = cbir.Index(index)
    cbir.build(source, tmp_path / "fresh", keypoints=True)

    read_counts, read_content = Counter(), decoding.read_content

    def count_read(directory, record):
        read_counts[record.path] += 1
        return read_content(directory, record)

    monkeypatch.setattr(decoding, "read_content", count_read)
    monkeypatch.delattr("cbir.pipelines.indexing.moves.read_content")
    with monkeypatch.context() as patch:
        patch.setattr(HandcraftedExtractor, "describe_images", None)  # the stored ones are copied
        summary = cbir.build(source, index, keypoints=True)
        assert (summary.action, summary.unchanged) == ("update", 8)
        assert cbir.build(source, index).action == "none"
    assert list(read_counts.values()) == [1] * 8
    for other in (index, tmp_path / "fresh"):
        assert cbir.Index(other).search(files) == before.search(files)
    assert match_photo(index, 3) == ["b/003.jpg"]


def test_adding_the_flag_to_an_index_of_decoder_1_keeps_its_clusters(tmp_path):
    root = shutil.copytree(
        REPOSITORY_ROOT / "tests/pipelines/indexing/decoder-1", tmp_path / "with"
    )
    reference = shutil.copytree(root, tmp_path / "without")
    summary = cbir.build(root / "source", root / "index", keypoints=True, workers=2)
    assert summary == cbir.build(reference / "source", reference / "index", workers=2)
    matches = cbir.Index(root / "index").match(root / "source/ordinary.jpg")
    assert "ordinary.jpg" in matches["path"].to_pylist()


def test_updates_write_deltas_and_history_keeps_its_matches(collection, cli):
    source, index = collection
    base_files = set(stored.list_table_files(index, "keypoints"))
    write_textured_photos(source, 1, 100)
    (source / "b/001.jpg").unlink()
    (source / "a/002.jpg").rename(source / "moved.jpg")
    save_image(generate_textured_photo(101), source / "b/003.jpg")
    assert cbir.build(source, index, workers=2).action == "update"
    assert base_files < set(stored.list_table_files(index, "keypoints"))
    expected = {100: ["a/100.jpg"], 1: [], 2: ["moved.jpg"], 3: [], 101: ["b/003.jpg"]}
    assert {seed: match_photo(index, seed) for seed in expected} == expected
    assert match_photo(index, 1, snapshot=1) == ["b/001.jpg"]

    cbir.build(source, index, retrain=True, workers=2)
    assert count_postings(index).keys() == set(list_keys(index).values())
    assert {seed: match_photo(index, seed) for seed in expected} == expected
    assert (
        cli("rollback", index, 1).exit_code == cli("vacuum", index, "--keep-days", 0).exit_code == 0
    )
    assert set(index.glob("keypoints/*/*")) == base_files
    assert match_photo(index, 1) == ["b/001.jpg"]


def test_deltas_are_merged_and_compaction_keeps_keypoints(collection, monkeypatch, inline_tasks):
    source, index = collection
    monkeypatch.setattr(compaction, "MAX_SMALL_FILE_COUNT", 2)
    for seed in range(100, 108):
        write_textured_photos(source, 1, seed)
        assert cbir.build(source, index).action == "update"
    file_counts = Counter(row["cluster"] for row in stored.read_file_rows(index, "keypoints"))
    assert 1 < max(file_counts.values()) <= 3
    assert len(stored.list_table_files(index, "images")) <= 4
    assert sorted(Counter(count_postings(index).values()).items()) == [(4, 1), (124, 33)]
    assert [match_photo(index, seed) for seed in (4, 100, 107)] == [
        ["a/004.jpg"],
        ["a/100.jpg"],
        ["b/107.jpg"],
    ]


def test_image_that_was_unreachable_gets_its_keypoints_later(tmp_path, monkeypatch, inline_tasks):
    source, index = tmp_path / "photos", tmp_path / "index"
    write_textured_photos(source, 4)
    cbir.build(source, index)
    read_content = decoding.read_content

    def fail_one_read(directory, record):
        if record.path == "b/003.jpg":
            raise OSError(errno.EIO, "Input/output error")
        return read_content(directory, record)

    with monkeypatch.context() as patch:
        patch.setattr(decoding, "read_content", fail_one_read)
        assert cbir.build(source, index, keypoints=True).images == 4
    assert [match_photo(index, seed) for seed in (1, 3)] == [["b/001.jpg"], []]
    assert cbir.build(source, index).action == "update"
    assert [match_photo(index, seed) for seed in (1, 3)] == [["b/001.jpg"], ["b/003.jpg"]]


def test_index_can_be_emptied_and_refilled(tmp_path):
    source, index = tmp_path / "photos", tmp_path / "index"
    (file,) = write_textured_photos(source, 1)
    cbir.build(source, index, keypoints=True, workers=2)
    assert match_photo(index, 0) == ["a/000.jpg"]
    file.unlink()
    cbir.build(source, index, allow_removals=True, workers=2)
    assert match_photo(index, 0) == []
    assert cbir.duplicates(index, tmp_path / "out", edited=True, workers=2).groups == 0
    write_textured_photos(source, 1, 1)
    cbir.build(source, index, workers=2)
    assert match_photo(index, 1) == ["b/001.jpg"]


def test_no_keypoints_drops_the_table(collection, cli):
    source, index = collection
    assert cli("index", source, index, "--no-keypoints", "--keep-days", 0).exit_code == 0
    assert not stored.list_table_files(index, "keypoints")
    assert not cbir.Index(index).info()["keypoints"]
    with pytest.raises(CbirError, match="--keypoints"):
        match_photo(index, 1)


def test_vectors_cannot_have_keypoints(tmp_path):
    with pytest.raises(UsageError, match="drop --keypoints"):
        cbir.build(tmp_path / "vectors.parquet", tmp_path / "index", vectors=True, keypoints=True)


@pytest.mark.parametrize("pattern", ["keypoints/cluster=0/*", "models/*-keypoints-*", "images/*"])
def test_damaged_file_is_reported(collection, pattern):
    for path in collection[1].glob(pattern):
        data = bytearray(path.read_bytes())
        data[len(data) * 3 // 5] ^= 1
        path.write_bytes(data)
    for read in (
        lambda index: match_photo(index, 1),
        lambda index: cbir.Index(index).snapshot.verify_files(),
    ):
        with pytest.raises(DamagedIndexError):
            read(collection[1])
