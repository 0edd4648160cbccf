"""An index of decoder version 1 is corrected by an ordinary run.

Release 0.1.0 wrote `decoder-1/index` from a DataFrame of the bytes in `decoder-1/source`, with
the features `hsv,edges`. Never regenerate it.
"""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import cbir
from cbir.config import IndexOptions
from cbir.executors.selection import ExecutorFactory
from cbir.filesystem import open_directory
from cbir.images.upgrade import is_misread_by_version_1
from cbir.pipelines.indexing import source_state
from cbir.pipelines.indexing.pipeline import run_indexing
from cbir.pipelines.inputs import ImageSource
from cbir.pipelines.job import Job
from tests import stored

FIXTURE = Path(__file__).parent / "decoder-1"
MISREAD_NAMES = ["hdr.heic", "white_icon_3.png", "white_icon_4.png", "white_is_zero.tif"]
SKIPPED_NAMES = ["bad_checksum.png", "no_end_marker.jpg"]


@dataclass
class InMemoryTable:
    """A `TableSource` that stands for a DataFrame."""

    first_rows: pa.Table
    name: str = "the table"

    def count_rows(self):
        return len(self.first_rows)

    def read_rows(self, executor, convert):
        return executor.from_table(convert(self.first_rows))


def open_contents(directory):
    """The stamps of bytes are hashes, so like a bucket's ETags they outlast the upgrade."""
    files = stored.read_tree(directory)
    rows = pa.table({"path": list(files), "content": list(files.values())})
    return ImageSource(
        open_directory("."), "", InMemoryTable(rows.select(["path"])), InMemoryTable(rows)
    )


def test_only_misread_files_are_selected():
    contents = stored.read_tree(FIXTURE / "source")
    del contents["corrupt.jpg"]
    selected = [name for name, data in contents.items() if is_misread_by_version_1(data, (64, 64))]
    assert sorted(selected) == MISREAD_NAMES


def test_misread_and_skipped_files_are_decoded_again(tmp_path):
    index = shutil.copytree(FIXTURE / "index", tmp_path / "index")
    summary = run_indexing(
        Job(ExecutorFactory()), open_contents(FIXTURE / "source"), index, IndexOptions()
    )
    assert (summary.added, summary.changed, summary.unchanged, summary.skipped) == (2, 4, 2, 1)
    for name, descriptors in stored.read_descriptors(index).items():
        expected = cbir.describe(FIXTURE / "source" / name, "hsv,edges")
        assert np.allclose(descriptors, expected, atol=1e-4), name
    for name in MISREAD_NAMES + SKIPPED_NAMES:
        first, second = cbir.Index(index).search(FIXTURE / "source" / name, 2).to_pylist()
        assert (first["path"], first["distance"]) == (name, pytest.approx(0, abs=1e-3))
        assert second["distance"] > 0.01


def test_ordinary_old_index_is_hashed_once_and_not_decoded(tmp_path, monkeypatch):
    from tests.store.test_formats import write_source

    index = shutil.copytree(Path(__file__).parents[2] / "store/format-1", tmp_path / "index")
    manifest_path = index / "snapshots/1.json"
    metadata_path = stored.read_manifest(index)["settings"]["metadata"]
    manifest_path.write_text(
        manifest_path.read_text().replace(metadata_path, str(tmp_path / "stars.csv"))
    )
    write_source(tmp_path / "photos")
    parts = sorted((index / "images").iterdir())
    summary = cbir.build(tmp_path / "photos", index)
    assert (summary.action, summary.unchanged, summary.skipped) == ("update", 6, 1)
    assert sorted((index / "images").iterdir()) == parts

    monkeypatch.setattr(source_state, "match_moved_files", None)
    monkeypatch.setattr(source_state, "describe_files", None)
    assert cbir.build(tmp_path / "photos", index) == replace(summary, action="none")
