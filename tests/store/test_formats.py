"""An index of every released format still opens, answers and updates.

Each `format-N/` was written by the release that introduced format N, from `write_source` and
`--metadata`. `format-2/` has a second snapshot, in which a changed row gives a delta and a deletion
vector. Never regenerate one: if a test here fails, users' indexes would fail too.
"""

import shutil
from hashlib import sha256
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import cbir
from cbir.errors import CorruptIndexFileError
from cbir.store.manifest import FORMAT
from tests import stored
from tests.photos import generate_photo


def write_source(directory):
    (directory / "a").mkdir(parents=True)
    for seed in range(6):
        Image.fromarray(generate_photo(seed)).save(directory / f"a/{seed}.bmp")
    (directory / "empty.jpg").touch()
    (directory.parent / "stars.csv").write_text("path,stars\na/1.bmp,5\na/2.bmp,1\n")


def copy_fixture(version, directory):
    return shutil.copytree(Path(__file__).parent / f"format-{version}", directory / "index")


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_released_index_opens_searches_and_updates(version, tmp_path):
    index_directory = copy_fixture(version, tmp_path)
    index = cbir.Index(index_directory)
    index.snapshot.check_files_present()
    assert index.skipped()["path"].to_pylist() == ["empty.jpg"]
    for options in ({}, {"rerank": "regions"}, {"metric": "jaccard"}):
        hits = index.search([generate_photo(seed) for seed in range(6)], k=1, **options)
        assert hits["path"].to_pylist() == [f"a/{seed}.bmp" for seed in range(6)]
        assert max(hits["distance"].to_pylist()) < 0.01  # the descriptors have not drifted
    assert index.search(generate_photo(0), where="stars > 3")["path"].to_pylist() == ["a/1.bmp"]

    write_source(tmp_path / "photos")
    parts = sorted((index_directory / "images").iterdir())
    summary = cbir.build(tmp_path / "photos", index_directory, metadata=tmp_path / "stars.csv")
    assert (summary.added, summary.changed, summary.removed, summary.unchanged) == (0, 0, 0, 6)
    assert sorted((index_directory / "images").iterdir()) == parts  # nothing was decoded

    Image.fromarray(generate_photo(6)).save(tmp_path / "photos/new.bmp")
    summary = cbir.build(tmp_path / "photos", index_directory, metadata=tmp_path / "stars.csv")
    assert (summary.action, summary.added, summary.unchanged) == ("update", 1, 6)


def test_format_1_is_upgraded_and_shares_a_history_with_format_2(tmp_path, cli):
    index, source = copy_fixture(1, tmp_path), tmp_path / "photos"
    write_source(source)
    expected_rows = stored.read_vector_rows(index).select(["path", "vector", "cluster", "metadata"])
    expected_covariance = np.load(index / stored.read_manifest(index)["model"])["covariance"]

    def assert_newest_snapshot(format_version):
        assert stored.read_manifest(index)["format"] == format_version
        assert stored.read_vector_rows(index).select(expected_rows.column_names) == expected_rows
        assert np.array_equal(cbir.Index(index).snapshot.covariance, expected_covariance)
        assert cli("info", index, "--verify").exit_code == 0

    cbir.build(source, index, metadata=tmp_path / "stars.csv", keep_days=36_500)
    assert_newest_snapshot(2)
    assert "covariance" not in np.load(index / stored.read_manifest(index)["model"])
    for target_number, format_version in ((1, 1), (2, 2), (3, 1)):
        assert cli("rollback", index, target_number).exit_code == 0
        assert cli("vacuum", index).exit_code == 0
        assert_newest_snapshot(format_version)
    assert [row["snapshot"] for row in cli("history", index, "--format", "json").rows] == [
        *range(1, 6)
    ]
    assert cli("vacuum", index, "--keep-days", 0).exit_code == 0
    assert_newest_snapshot(1)
    assert not list(index.rglob("2-*"))


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_covariance_is_read_only_on_request(version, tmp_path):
    index = copy_fixture(version, tmp_path)
    manifest = stored.read_manifest(index)
    path = index / manifest.get("covariance", manifest["model"])
    data = bytearray(path.read_bytes())
    data[data.index(b"covariance.npy") + 500] ^= 1
    path.write_bytes(data)
    snapshot = cbir.Index(index).snapshot
    assert len(snapshot.model.centroids) == 2
    with pytest.raises(CorruptIndexFileError, match=path.name):
        _ = snapshot.covariance


def test_reader_that_ignores_deletion_vectors_gets_no_paths(tmp_path, cli):
    index = copy_fixture(2, tmp_path)
    assert "files" not in stored.read_manifest(index)
    files = [row for row in cbir.Index(index).files().to_pylist() if row["table"] == "vectors"]
    assert [(row["segment"], row["deletion_vector"]) for row in files] == [
        (0, b"\x80"),
        (0, None),
        (0, None),
    ]
    assert [row["path"] for row in files] == [None, *(str(index / f["name"]) for f in files[1:])]
    printed_rows = cli("info", index, "--files", "--format", "json").rows
    assert files[0] | {"deletion_vector": "80"} in printed_rows


@pytest.mark.parametrize("level", [None, "write", "read"])
def test_additions_to_format_2_are_ignored_unless_declared(level, tmp_path, cli):
    index = copy_fixture(2, tmp_path)
    write_source(tmp_path / "photos")
    manifest = stored.read_manifest(index)
    (index / "tiles").mkdir()
    (index / "tiles/2-a.parquet").write_bytes(b"tile")
    list_path = index / manifest["file_list"]
    files = stored.read_parquet(list_path)
    tile = {"name": "tiles/2-a.parquet", "table": "tiles", "rows": 1, "bytes": 4}
    files = pa.concat_tables([files, pa.Table.from_pylist([tile], files.schema)])
    pq.write_table(files.append_column("new", files["rows"]), list_path)
    manifest["file_checksums"][manifest["file_list"]] = sha256(list_path.read_bytes()).hexdigest()
    manifest |= {"tiles": 1, "extensions": {"tiles": level} if level else {}}
    manifest["settings"]["tiles"] = True
    (index / "snapshots/2.json").write_text(stored.format_manifest(manifest))

    files_before = stored.read_tree(index)
    assert cli("info", index, "--verify").exit_code == (level == "read")
    if level is None:
        assert cli("vacuum", index, "--keep-days", 0).exit_code == 0
        assert (index / "tiles/2-a.parquet").exists()
        return
    for arguments in (
        ("vacuum", index, "--keep-days", 0),
        ("rollback", index, 2),
        ("index", tmp_path / "photos", index, "--rebuild"),
    ):
        assert "extension `tiles`" in cli(*arguments).stderr
    assert stored.read_tree(index) == files_before
