"""Directories and path lists with unusual names, files and sizes."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cbir
from cbir.errors import CbirError
from cbir.filesystem.names import encode_name
from cbir.sources import listing
from tests import stored
from tests.data import REPOSITORY_ROOT
from tests.messy import make_messy_directory
from tests.photos import write_photo, write_photos

UNUSUAL_NAME = os.fsdecode(b"[1] #%20 12:30 \xe6\x9d\xb1 \xe9")


@pytest.fixture(scope="module")
def messy_collection(tmp_path_factory):
    source = tmp_path_factory.mktemp("messy") / f"Photos {UNUSUAL_NAME}"
    cases = make_messy_directory(source)
    index = source / f"index {UNUSUAL_NAME}"
    return source, index, cases, cbir.build(source, index)


def list_paths(cases, status):
    return sorted(encode_name(name) for name, case in cases.items() if case.status == status)


def test_every_file_is_indexed_skipped_or_ignored(messy_collection):
    source, index, cases, summary = messy_collection
    status_counts = Counter(case.status for case in cases.values())
    assert status_counts == {
        "indexed": summary.images,
        "skipped": summary.skipped,
        "ignored": summary.ignored,
    }
    opened_index = cbir.Index(index)
    assert sorted(opened_index.paths()) == list_paths(cases, "indexed")
    assert opened_index.skipped()["path"].to_pylist() == list_paths(cases, "skipped")
    assert all(opened_index.skipped()["reason"].to_pylist())
    files = {str(source / name) for name, case in cases.items() if case.status == "indexed"}
    assert set(map(opened_index.locate, opened_index.paths())) == files
    rerun = cbir.build(source, index)
    assert (rerun.action, rerun.ignored) == ("none", summary.ignored)


def test_batch_finds_each_reference_and_reports_unreadable_files(messy_collection, tmp_path):
    source, index, cases, _ = messy_collection
    output = tmp_path / UNUSUAL_NAME
    summary = cbir.batch(index, source, output, k=2)
    hits = [
        row for file in output.glob("*.parquet") for row in stored.read_parquet(file).to_pylist()
    ]
    assert sorted({hit["query"] for hit in hits}) == list_paths(cases, "indexed")
    others = sorted((hit for hit in hits if hit["path"] != hit["query"]), key=lambda h: -h["rank"])
    nearest_paths = {hit["query"]: hit["path"] for hit in others}
    references = {
        encode_name(name): encode_name(case.reference_path)
        for name, case in cases.items()
        if case.reference_path
    }
    assert {name: nearest_paths[name] for name in references} == references
    reported = list(map(json.loads, (output / "_cbir_skipped.jsonl").read_text().splitlines()))
    assert reported == summary.skipped.to_pylist() == cbir.Index(index).skipped().to_pylist()


def test_one_memory_capped_worker_in_the_c_locale_builds_the_same_index(messy_collection, tmp_path):
    source, expected_index, _, expected = messy_collection
    index = tmp_path / "東京 #1"
    variables = {
        "PYTHONPATH": str(REPOSITORY_ROOT / "tests/faults"),
        "FAULT_LOG_DIRECTORY": str(tmp_path),
    }
    variables |= {"LC_ALL": "C", "CAP_WORKERS": str(2 * 10**9)}
    command = [
        sys.executable,
        "-m",
        "cbir",
        "index",
        source,
        index,
        "--workers",
        "1",
        "--format",
        "json",
    ]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, check=True)
    assert (tmp_path / "capped").exists()
    assert json.loads(result.stdout)["skipped"] == expected.skipped
    rows, expected_rows = (
        stored.read_vector_rows(each).select(["path", "vector", "cluster"])
        for each in (index, expected_index)
    )
    assert rows == expected_rows
    assert stored.read_manifest(index)["probes"] == stored.read_manifest(expected_index)["probes"]


@pytest.mark.parametrize("count", [2, 10])
def test_tiny_collections(tmp_path, count):
    files = write_photos(tmp_path / "photos", count)
    cbir.build(tmp_path / "photos", tmp_path / "index")
    hits = cbir.Index(tmp_path / "index").search(files[1])
    assert hits["path"][0].as_py() == "b/001.jpg"
    assert [distance > 0 for distance in hits["distance"].to_pylist()] == [False] + [True] * (
        count - 1
    )


def test_identical_images_tie_by_path_in_any_listing_order(tmp_path, monkeypatch):
    source, original = tmp_path / "photos", write_photo(tmp_path / "outside/original.jpg", 1)
    names = [f"{n % 7}/{n % 3}/{n}.jpg" for n in range(500)]
    for name in names:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(original, source / name)
    for link in ("0/link.jpg", "6/link.jpg"):
        (source / link).symlink_to(original)

    def list_partition(*arguments, list_partition=listing.list_partition, **options):
        return list_partition(*arguments, **options, max_file_count=40)

    monkeypatch.setattr("cbir.pipelines.listing.list_partition", list_partition)
    monkeypatch.setattr("cbir.pipelines.indexing.vector_files.MAX_FILE_ROW_COUNT", 90)
    summary = cbir.build(source, tmp_path / "index")
    assert (summary.images, summary.ignored) == (501, 1)
    assert len(stored.list_table_files(tmp_path / "index", "vectors")) == 6
    hits = cbir.Index(tmp_path / "index").search(original, 100)
    assert hits["path"].to_pylist() == sorted([*names, "0/link.jpg"])[:100]


def test_source_of_unreadable_files_creates_no_index(tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/empty.jpg").touch()
    with pytest.raises(CbirError, match=r"no images that can be read \(empty\.jpg: .*empty"):
        cbir.build(tmp_path / "photos", tmp_path / "index")
    assert not (tmp_path / "index").exists()


def test_path_lists_serve_as_source_and_as_queries(mutable_collection, tmp_path):
    source, external_path = mutable_collection[0], write_photo(tmp_path / "far/away.jpg", 99)
    lines = [
        "Path,Label",
        "a\\000.jpg,x",
        "./a/000.jpg,x",
        f"{source}/b/001.jpg,",
        f"{external_path},y",
        "gone.jpg,",
    ]
    (source / "list.csv").write_text("\n".join(lines))
    cbir.build(source / "list.csv", tmp_path / "listed")
    labels = stored.read_vector_rows(tmp_path / "listed").select(["path", "label"]).to_pydict()
    assert labels == {
        "path": [str(external_path), "a/000.jpg", "b/001.jpg"],
        "label": ["y", "x", "b"],
    }
    assert cbir.Index(tmp_path / "listed").skipped().to_pylist() == [
        {"path": "gone.jpg", "reason": "no such file"}
    ]

    pq.write_table(pa.table({"PATH": ["far/away.jpg"]}), tmp_path / "queries.parquet")
    cbir.batch(tmp_path / "listed", tmp_path / "queries.parquet", tmp_path / "out", k=1)
    (hit,) = pq.read_table(tmp_path / "out").to_pylist()
    assert (hit["query"], hit["path"]) == ("far/away.jpg", str(external_path))
