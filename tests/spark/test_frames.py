import os
import shutil
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.linalg import Vectors

import cbir
import cbir.spark
from cbir import report
from cbir.errors import UsageError
from cbir.pipelines.batch import routed
from cbir.store.hashing import compute_ids, hash_vectors
from tests import stored
from tests.containers import create_photo_members
from tests.photos import write_photo
from tests.report.embedded import measure_thumbnail_errors
from tests.spark_sessions import open_classic_session
from tests.two_tower_models import save_two_tower_model


@pytest.fixture(scope="module")
def spark():
    with open_classic_session() as session:
        yield session


@pytest.fixture(scope="module")
def files(small_collection):
    return sorted(small_collection[0].rglob("*.jpg"))[::12]


@pytest.fixture(scope="module")
def frame(spark, files):
    rows = [(n, str(file), file.read_bytes()) for n, file in enumerate([*files, files[0]])]
    rows += [(6, "/no/such.jpg", b"junk"), (7, None, None)]
    return spark.createDataFrame(rows, "`my.n` int, path string, content binary")


def collect_sorted(frame):
    return sorted(
        (row.asDict() for row in frame.collect()),
        key=lambda row: (row["my.n"], row.get("hit_rank") or 0),
    )


@pytest.mark.parametrize("column", ["path", "content"])
def test_describe_gives_descriptors_or_a_reason(frame, files, column):
    rows = collect_sorted(cbir.spark.describe(frame, column, "classic"))
    expected = [cbir.describe(file, "classic").tolist() for file in [*files, files[0]]]
    assert [row["descriptors"] for row in rows] == [*expected, None, None]
    assert [bool(row["reason"]) for row in rows] == [False] * 6 + [True] * 2


def test_transformer_is_saved_and_loaded_in_a_pipeline(frame, files, tmp_path):
    describer = cbir.spark.Describer(inputCol="content", outputCol="x", features="moments")
    Pipeline(stages=[describer]).fit(frame).save(str(tmp_path / "model"))
    rows = collect_sorted(PipelineModel.load(str(tmp_path / "model")).transform(frame))
    assert np.array_equal(rows[1]["x"].toArray(), cbir.describe(files[1], "moments"))
    assert rows[6]["x"] is None


def test_mllib_vectors_are_indexed_and_joined(spark, tmp_path):
    timestamp = datetime(2024, 6, 30, 12, tzinfo=UTC)
    rows = [
        (1, Vectors.dense(3, 4), timestamp),
        (2, Vectors.sparse(2, {1: 4}), timestamp),
        (3, None, timestamp),
    ]
    vectors = spark.createDataFrame(rows, ["id", "vector", "seen"])
    cbir.spark.build(vectors.dropna(), tmp_path)
    hits = cbir.spark.nearest(vectors, "vector", tmp_path, k=2).where("hit_rank is distinct from 1")
    second_hits = {row.id: (row.hit_path, row.hit_distance) for row in hits.collect()}
    assert second_hits == {1: ("2", 3), 2: ("1", 3), 3: (None, None)}


def test_binary_file_frame_is_indexed(spark, files, tmp_path):
    photos, index = tmp_path / "my %20 photos", tmp_path / "index"
    photos.mkdir()
    for day, file in enumerate(files[:2], 1):
        noon = datetime(2024, 6, day, 12, tzinfo=UTC).timestamp()
        os.utime(shutil.copy(file, photos / f"{day}.jpg"), (noon, noon))
    frame = spark.read.format("binaryFile").load(str(photos)).drop("content")
    original_zone = spark.conf.get("spark.sql.session.timeZone")
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    try:
        assert cbir.spark.build(frame, index).images == 2
    finally:
        spark.conf.set("spark.sql.session.timeZone", original_zone)
    opened = cbir.Index(index)
    (hit,) = opened.search(files[0], where="modificationTime = 2024-06-02 12:00").to_pylist()
    assert hit["path"] == f"file:{photos}/2.jpg"
    assert opened.locate(hit["path"]) == str(photos / "2.jpg")
    rows = cbir.spark.nearest(frame, "path", index, k=1).collect()
    assert [row.hit_path == row.path for row in rows] == [True, True]


@pytest.mark.parametrize(("column", "is_shuffled"), [("path", False), ("content", True)])
def test_nearest_keeps_every_row_and_column(
    frame, files, small_collection, monkeypatch, column, is_shuffled
):
    if is_shuffled:
        monkeypatch.setattr(routed, "MAX_BROADCAST_BYTES", 0)
    joined = cbir.spark.nearest(frame, column, small_collection[1], k=3)
    assert joined.columns[:3] == frame.columns
    rows, expected = (
        collect_sorted(joined),
        cbir.Index(small_collection[1]).search([*files, files[0]], k=3),
    )
    for name in expected.column_names[1:]:
        assert [row[f"hit_{name}"] for row in rows] == [*expected[name].to_pylist(), None, None]
    assert all(row["hit_reason"] for row in rows[-2:])


def test_snapshot_is_read_and_not_planned_as_a_broadcast(spark, small_collection, capsys):
    images = cbir.spark.read(spark, small_collection[1])
    columns = ["path", "vector", "width", "cluster"]
    assert (
        images.select(columns).toArrow().sort_by("path").to_pydict()
        == stored.read_vector_rows(small_collection[1]).select(columns).to_pydict()
    )
    images.join(cbir.spark.read(spark, small_collection[1]), "path").explain()
    assert "SortMergeJoin" in capsys.readouterr().out  # a broadcast would pass through the driver


def test_index_is_built_from_bytes_with_no_files(spark, files, tmp_path):
    rows = [(f"db/{n}", file.read_bytes(), n) for n, file in enumerate(files)] + [
        ("db/bad", None, 9)
    ]
    summary = cbir.spark.build(
        spark.createDataFrame(rows, "path string, content binary, stars int"), tmp_path
    )
    assert (summary.images, summary.skipped) == (5, 1)
    hits = cbir.Index(tmp_path).search(files[3], where="stars >= 3")
    assert hits["path"].to_pylist() == ["db/3", "db/4"]
    assert {row.metadata.stars for row in cbir.spark.read(spark, tmp_path).collect()} == set(
        range(5)
    )


def test_pages_of_an_index_of_bytes_show_its_thumbnails(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photo(tmp_path / "000.jpg", 50)  # an unrelated file with the path of a row
    frame = spark.createDataFrame(
        list(create_photo_members(range(3)).items()), "path string, content binary"
    )
    cbir.spark.build(frame, "index", features="moments", clusters=1)
    page = report.render_info_page(cbir.Index("index"))
    *errors, unrelated_error = measure_thumbnail_errors(page, [0, 1, 2, 50])
    assert max(errors) < 20 < unrelated_error


def test_invalid_column_is_named_in_the_error(frame, small_collection):
    with pytest.raises(UsageError, match="no column is called 'url'"):
        cbir.spark.describe(frame, "url")
    with pytest.raises(UsageError, match="holds int"):
        cbir.spark.describe(frame, "my.n")
    with pytest.raises(UsageError, match="'path' already"):
        cbir.spark.nearest(frame, "path", small_collection[1], prefix="")


def test_active_session_is_used_unless_workers_is_given(spark, mutable_collection, tmp_path):
    source, index = mutable_collection
    assert cbir.batch(index, source / "a", tmp_path / "hits").executor == "spark"
    assert cbir.batch(index, source / "a", tmp_path / "hits", workers=1).executor == "local"


def test_hashes_equal_those_of_spark_sql(spark):
    rng = np.random.default_rng(0)
    table = pa.table(
        {
            "path": [f"é/{'x' * n}" for n in range(600)],
            "vector": [rng.bytes(4 * (1 + n % 40)) for n in range(600)],
        }
    )
    expressions = "shiftrightunsigned(xxhash64(path), 1)", "unhex(hex(xxhash64(vector)))"
    ids, hashes = (
        spark.createDataFrame(table).selectExpr(*expressions).toArrow().to_pydict().values()
    )
    assert compute_ids(table["path"]).tolist() == ids
    assert hash_vectors(table["vector"]).to_pylist() == hashes
    assert min(map(len, hashes)) < 8


def test_nearest_by_text_gives_the_rows_of_search(spark, small_collection, tmp_path, inline_tasks):
    features = save_two_tower_model(tmp_path / "model")
    cbir.build(small_collection[0], tmp_path / "index", features=features, workers=1)
    texts = spark.createDataFrame(
        enumerate(["red bus", None, "red bus"]), "`my.n` int, words string"
    )
    rows = collect_sorted(cbir.spark.nearest(texts, "words", tmp_path / "index", 2, text=True))
    expected = cbir.Index(tmp_path / "index").search_text("red bus", 2).to_pylist()
    hits = [(row["path"], row["distance"], None) for row in expected]
    assert [(row["hit_path"], row["hit_distance"], row["hit_reason"]) for row in rows] == [
        *hits,
        (None, None, "it is empty; give some words"),
        *hits,
    ]
    with pytest.raises(UsageError, match="`text` needs strings"):
        cbir.spark.nearest(texts, "my.n", tmp_path / "index", text=True)
