"""`indexed` queries and `columns`, in Python, the command and `batch`."""

import shutil
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cbir
from cbir.errors import CbirError, NotIndexedError, UsageError
from cbir.store import path_index
from tests.photos import write_photo, write_photos

METADATA = """path,Rating,shot on,"note, long",score
a/000.jpg,5,2024-06-30,=1+1,inf
b/001.jpg,,,,0.5
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("indexed")
    write_photos(root / "photos", 30)
    write_photo(root / "photos/c/cafe\u0301.jpg", 100)
    (root / "metadata.csv").write_text(METADATA)
    cbir.build(root / "photos", root / "index", metadata=root / "metadata.csv", workers=2)
    return root


@pytest.fixture(scope="module")
def index(root):
    return cbir.Index(root / "index")


def drop_query(hits):
    return hits.drop_columns("query").to_pylist()


@pytest.mark.parametrize(
    "options", [{}, {"metric": "jaccard"}, {"rerank": "regions"}, {"crop": "5,5,70,60"}]
)
def test_indexed_query_equals_its_file(root, index, options):
    file = root / "photos/b/004.jpg"
    expected = drop_query(index.search([root / "photos/a/003.jpg", file], **options))
    hits = index.search(root / "photos/a/003.jpg", indexed="b/004.jpg", **options)
    assert drop_query(hits) == expected
    assert hits["query"][-1].as_py() == "b/004.jpg"


def test_indexed_query_needs_no_source(mutable_collection, cli, tmp_path):
    source, index_directory = mutable_collection
    cbir.build(source, index_directory)
    expected = cbir.Index(index_directory).search(source / "a/000.jpg")["path"].to_pylist()
    shutil.rmtree(source)
    result = cli(
        "search",
        index_directory,
        "--indexed",
        "a/000.jpg",
        "b/001.jpg",
        "--format",
        "json",
        "--html",
        tmp_path / "a.html",
    )
    assert [row["path"] for row in result.rows[:20]] == expected
    assert result.rows[20]["query"] == "b/001.jpg"
    assert "Wrote an HTML page" in result.stderr
    with pytest.raises(CbirError, match="missing or has changed"):
        cbir.Index(index_directory).search(indexed="a/000.jpg", crop="0,0,50,50")


def test_indexed_path_is_never_opened_as_a_file(root, index):
    with pytest.raises(NotIndexedError, match="relative to the source"):
        index.search(indexed=str(root / "photos/a/000.jpg"))


@pytest.mark.parametrize("path", ["c/caf\u00e9.jpg", "./c/cafe\u0301.jpg"])
def test_indexed_path_may_be_spelled_differently(index, path):
    assert index.search(indexed=path, k=1)["path"].to_pylist() == ["c/cafe\u0301.jpg"]


def test_paths_of_hits_are_accepted_as_they_are(root, index):
    paths = index.search(indexed="a/000.jpg", k=3)["path"]
    texts = paths.to_pylist()
    expected = index.search(indexed=texts[1], like=texts)
    assert index.search(indexed=paths[1], like=paths) == expected
    assert index.search(indexed=Path(texts[1]), like=list(paths)) == expected
    assert index.locate(paths[0]) == str(root / "photos/a/000.jpg")
    with pytest.raises(UsageError, match="nothing to search for"):
        index.search()


def test_format_is_a_column_and_a_filter(index):
    for name, expected in (("JPEG", ["JPEG"]), ("PNG", [])):
        hits = index.search(indexed="a/000.jpg", k=1, columns="format", where=f"format = {name}")
        assert hits["format"].to_pylist() == expected


def test_command_suggests_indexed_flag(root, cli):
    assert "--indexed a/000.jpg" in cli("search", root / "index", "a/000.jpg").stderr
    assert "with commas" in cli("search", root / "index", "--columns", "width", "height").stderr


def test_indexed_query_of_a_vector_index(tmp_path):
    vectors = [[0.0, 0], [3, 4], [6, 8.5]]
    pq.write_table(pa.table({"id": ["a", "b", "c"], "vector": vectors}), tmp_path / "v.parquet")
    cbir.build(tmp_path / "v.parquet", tmp_path / "index", vectors=True, workers=1)
    hits = cbir.Index(tmp_path / "index").search(indexed="b", k=2)
    assert (hits["path"].to_pylist(), hits["distance"].to_pylist()) == (["b", "a"], [0, 5])


def test_indexed_match_uses_stored_keypoints(keypoint_collection, cli):
    arguments = "--indexed", "crops/000.jpg", "--columns", "width", "--format", "json"
    rows = cli("match", keypoint_collection[1], *arguments).rows
    assert [(row["path"], row["width"]) for row in rows] == [
        ("crops/000.jpg", 220),
        ("a/000.jpg", 320),
    ]
    assert rows[1]["match_box"] == pytest.approx([0, 0, 220, 160], abs=3)


def test_query_with_no_match_has_null_columns(keypoint_collection, tmp_path):
    source, index_directory = keypoint_collection
    write_photo(tmp_path / "queries/1.jpg", 1)
    shutil.copy(source / "b/001.jpg", tmp_path / "queries/2.jpg")
    cbir.batch(
        index_directory, tmp_path / "queries", tmp_path / "out", match=True, columns="height"
    )
    rows = pq.read_table(tmp_path / "out").sort_by("query")
    assert rows.select(["path", "height"]).to_pydict() == {
        "path": [None, "b/001.jpg"],
        "height": [None, 240],
    }


@pytest.mark.parametrize("has_collisions", [False, True])
def test_find_addresses_before_and_after_the_hash_index(root, monkeypatch, has_collisions):
    if has_collisions:
        monkeypatch.setattr(path_index, "_hash_paths", lambda paths: np.zeros(len(paths), np.int64))
    index = cbir.Index(root / "index")
    paths = index.paths()
    for address in np.random.default_rng(0).permutation(len(paths)).tolist():
        queries = [paths[address], "absent", "\udce9"][: 1 + address % 3]
        assert (
            index.row_reader.find_addresses(queries).tolist() == [address, -1, -1][: len(queries)]
        )
    assert "path index" in index.row_reader.cache


def test_columns_have_the_stored_values(root, index):
    columns = ["RATING, shot on,file_size,label", "note, long"]
    hits = index.search(indexed=["a/000.jpg", "b/001.jpg"], k=1, columns=columns)
    sizes = [(root / "photos" / path).stat().st_size for path in ("a/000.jpg", "b/001.jpg")]
    assert hits.drop_columns(["query", "rank", "path", "label", "distance"]).to_pydict() == {
        "rating": [5, None],
        "shot on": [date(2024, 6, 30), None],
        "file_size": sizes,
        "note, long": ["=1+1", None],
    }
    assert (
        index.search(indexed="a/000.jpg", columns=columns, where="width < 0").schema == hits.schema
    )


def test_command_prints_columns_as_valid_json_and_inert_csv(root, cli):
    arguments = (
        "search",
        root / "index",
        "--indexed",
        "a/000.jpg",
        "-k",
        1,
        "--columns",
        "shot on,score",
    )
    (row,) = cli(*arguments, "--format", "json").rows
    assert (row["shot on"], row["score"]) == ("2024-06-30", None)
    assert (
        cli(*arguments, "--columns", "note, long", "--format", "csv")
        .stdout.strip()
        .endswith(",2024-06-30,inf,'=1+1")
    )


@pytest.mark.parametrize("where", [(), "width < 0"])
def test_batch_columns_equal_those_of_search(root, index, cli, tmp_path, where):
    flags = ["--columns", "rating,cluster", "-k", 5, *(["--where", where] if where else [])]
    assert cli("batch", root / "index", root / "photos/a", tmp_path / "out", *flags).exit_code == 0
    actual = pq.read_table(tmp_path / "out").sort_by(
        [("query", "ascending"), ("rank", "ascending")]
    )
    expected = index.search(
        sorted((root / "photos/a").iterdir()), 5, columns="rating,cluster", where=where
    )
    assert (actual.schema, drop_query(actual)) == (expected.schema, drop_query(expected))


def test_unknown_column_lists_the_known_ones(index):
    with pytest.raises(UsageError, match=r"unknown column 'ratng'; expected one of .* rating"):
        index.search(indexed="a/000.jpg", columns="ratng")
