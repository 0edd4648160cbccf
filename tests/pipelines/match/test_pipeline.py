import json
import shutil
from unittest import mock

import pyarrow.parquet as pq
import pytest
from PIL import Image

import cbir
from cbir.errors import CbirError, UsageError
from cbir.pipelines.match import blocks, shuffle
from cbir.store import keypoint_reader, posting_files
from tests import edits, stored
from tests.edits import generate_textured_photo, save_image


@pytest.fixture(scope="module")
def query_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("queries")
    for seed, add_overlay in zip((0, 1, 2, 3, 500, 501), 2 * edits.OVERLAYS, strict=False):
        save_image(add_overlay(generate_textured_photo(seed)), directory / f"{seed}.jpg")
    save_image(Image.new("RGB", (90, 60), "teal"), directory / "teal.jpg")
    (directory / "corrupt.jpg").write_text("text")
    return directory


@pytest.mark.parametrize("options", [{}, {"k": 1, "where": "label != a"}])
def test_rows_are_those_of_match(
    keypoint_collection, query_directory, options, tmp_path, monkeypatch, inline_tasks
):
    monkeypatch.setattr(blocks, "QUERIES_PER_BLOCK", 2)
    monkeypatch.setattr(shuffle, "QUERIES_PER_GROUP", 3)
    monkeypatch.setattr(shuffle, "MAX_SHARD_BYTES", 10_000)
    monkeypatch.setattr(keypoint_reader, "MAX_WHOLE_CLUSTER_BYTES", 0)
    with mock.patch.object(posting_files, "read_cluster", wraps=posting_files.read_cluster) as read:
        summary = cbir.batch(
            keypoint_collection[1], query_directory, tmp_path / "out", match=True, **options
        )
    assert read.call_count == len(stored.list_table_files(keypoint_collection[1], "keypoints"))
    monkeypatch.chdir(query_directory)
    names = sorted(path.name for path in query_directory.iterdir() if path.stem != "corrupt")
    expected = cbir.Index(keypoint_collection[1]).match(names, **options)
    rows = pq.read_table(tmp_path / "out").sort_by([("query", "ascending"), ("rank", "ascending")])
    assert rows.to_pylist() == expected.to_pylist()
    assert (summary.queries, summary.hits) == (7, 4 if options else 6)
    assert json.loads((tmp_path / "out/_cbir_skipped.jsonl").read_text())["path"] == "corrupt.jpg"


def test_index_in_a_bucket_gives_the_same_rows(keypoint_collection, query_directory, s3):
    cbir.build(keypoint_collection[0], f"{s3}/index", keypoints=True, workers=2)
    query = query_directory / "0.jpg"
    assert cbir.Index(f"{s3}/index").match(query) == cbir.Index(keypoint_collection[1]).match(query)


def test_settings_of_search_are_refused(keypoint_collection, query_directory, cli, tmp_path):
    arguments = keypoint_collection[1], query_directory, tmp_path / "out"
    for flags in (["--vectors"], ["--metric", "cosine"]):
        result = cli("batch", *arguments, "--match", *flags)
        assert (result.exit_code, f"{flags[0]} does not apply to --match" in result.stderr) == (
            2,
            True,
        )
    with pytest.raises(UsageError, match="probes does not apply"):
        cbir.batch(*arguments, match=True, probes=2)


def test_queries_that_are_all_unreadable_fail(keypoint_collection, query_directory, tmp_path):
    (tmp_path / "queries").mkdir()
    shutil.copy(query_directory / "corrupt.jpg", tmp_path / "queries")
    with pytest.raises(CbirError, match=r"no query that can be read \(corrupt\.jpg"):
        cbir.batch(
            keypoint_collection[1], tmp_path / "queries", tmp_path / "out", match=True, workers=2
        )
