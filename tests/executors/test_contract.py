"""What every executor must do, alone and under each pipeline. The local one is the reference."""

import os
import shutil
import signal
from collections import Counter
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import cbir
import cbir.spark
from cbir.arrays import matrix_to_lists
from cbir.config import LocalOptions, SparkOptions
from cbir.errors import UsageError
from cbir.executors.selection import ExecutorFactory
from cbir.executors.spark.session import open_session
from cbir.pipelines.batch import knn, routed
from tests import stored
from tests.containers import CONTAINER_NAMES, create_photo_members, write_container
from tests.photos import write_photo, write_photos
from tests.spark_sessions import open_classic_session, run_connect_server

NUMBER = pa.schema([("n", pa.int64())])


@pytest.fixture(scope="module", params=["local", "spark", "connect"])
def spark(request, tmp_path_factory):
    """The session of the executor under test, or None.

    Compiling a query takes longer than interpreting it on a few rows, so code generation is off and
    `map_items` filters a short range. test_frames.py and test_launching.py use the defaults.
    """
    if request.param == "local":
        yield None
        return
    with ExitStack() as stack:
        if request.param == "connect":
            url = stack.enter_context(run_connect_server(tmp_path_factory.mktemp("server")))
            session = stack.enter_context(open_session(SparkOptions(remote=url)))
        else:
            session = stack.enter_context(open_classic_session())
        session.conf.set("spark.sql.codegen.wholeStage", "false")
        session.conf.set("spark.sql.codegen.factoryMode", "NO_CODEGEN")
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr("cbir.executors.spark.executor._MIN_RANGE_LENGTH", 1 << 10)
        yield session


@pytest.fixture
def executor(spark):
    with ExecutorFactory(
        LocalOptions(None if spark else 2), session=spark
    ).open_executor() as opened:
        yield opened


def generate_numbers(stop):
    yield pa.table({"n": range(stop)})


def test_items_are_mapped_in_order(executor):
    numbers = executor.map_items([3, 0, 2, 1], generate_numbers, NUMBER, 3)
    empty = executor.map_items([], generate_numbers, NUMBER)
    rows = executor.materialize(
        executor.concatenate([numbers, empty, executor.from_table(pa.table({"n": [9]}))])
    )
    assert executor.collect(rows)["n"].to_pylist() == [0, 1, 2, 0, 1, 0, 9]
    assert pa.concat_tables(executor.iterate(rows)) == executor.collect(rows)
    assert executor.collect(executor.repartition(empty, "n", 2)) == NUMBER.empty_table()
    assert executor.parallelism == 2


def test_integer_key_selects_the_partition_and_rows_are_sorted(executor):
    def list_partition(tables):
        yield pa.table({"numbers": [[n for table in tables for n in table["n"].to_pylist()]]})

    numbers = executor.map_items([5, 4], generate_numbers, NUMBER)
    shuffled = executor.repartition(numbers, "n", 3, [("n", "descending")])
    lists = executor.map_partitions(
        shuffled, list_partition, pa.schema([("numbers", pa.list_(pa.int64()))])
    )
    assert executor.collect(lists)["numbers"].to_pylist() == [[3, 3, 0, 0], [4, 1, 1], [2, 2]]


def test_cogroup_equals_a_join(executor):
    def join_tables(left, right):
        yield left.join(right, "key", "other_key", "inner", right_suffix="_right")

    rng = np.random.default_rng(0)
    left = pa.table({"key": rng.choice(list("abcdé"), 30), "value": rng.integers(0, 9, 30)})
    right = pa.table({"other_key": rng.choice(list("cdéfg"), 20), "value": rng.random(20)})
    schema = left.schema.append(pa.field("value_right", pa.float64()))
    datasets = list(map(executor.from_table, (left, right)))
    joined = executor.collect(
        executor.cogroup(datasets, ["key", "other_key"], 3, join_tables, schema)
    )
    assert Counter(tuple(row.values()) for row in joined.to_pylist()) == Counter(
        (first["key"], first["value"], second["value"])
        for first in left.to_pylist()
        for second in right.to_pylist()
        if first["key"] == second["other_key"]
    )


def test_large_broadcast_reaches_tasks(executor):
    handle = executor.broadcast(np.arange(1_000_000))
    sums = executor.map_items(
        [1, 2], lambda step: [pa.table({"n": [handle.value[::step].sum()]})], NUMBER
    )
    assert executor.collect(sums)["n"].to_pylist() == [499_999_500_000, 249_999_500_000]
    handle.destroy()


def test_task_of_a_dead_worker_is_retried_and_materialized_once(executor, tmp_path):
    def die_once(number):
        with open(tmp_path / "attempts", "ab") as file:
            file.write(b".")
        if (tmp_path / "attempts").stat().st_size == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return generate_numbers(number)

    rows = executor.materialize(executor.map_items([2], die_once, NUMBER))
    assert [len(executor.collect(rows)) for _ in range(2)] == [2, 2]
    assert (tmp_path / "attempts").read_bytes() == b".."


def test_task_error_keeps_its_type_and_message(executor):
    def raise_error(name):
        raise UsageError(f"bad {name}; try again")

    with pytest.raises(UsageError) as raised:
        executor.collect(executor.map_items(['"é]\n'], raise_error, NUMBER))
    assert str(raised.value) == 'bad "é]\n; try again'


def test_kmeans_finds_the_means_of_two_blobs(executor):
    blobs = np.random.default_rng(0).normal([[[0, 0]], [[50, 9]]], 1, (2, 40, 2)).astype(np.float32)
    points = executor.from_table(pa.table({"vector": matrix_to_lists(blobs.reshape(-1, 2))}))
    centroids = executor.fit_kmeans(executor.materialize(points), 2)
    assert np.allclose(sorted(centroids.tolist()), blobs.mean(axis=1), atol=1e-4)


def write_collection(directory):
    """Write photos with two groups of copies and an unreadable file."""
    files = write_photos(directory, 24)
    shutil.copy(files[0], directory / "same.jpg")
    with Image.open(files[1]) as image:
        image.save(directory / "lossy.jpg", quality=60)
    (directory / "corrupt.jpg").write_bytes(b"text")
    return files


def assert_same_rows(index, expected_index, queries):
    columns = ["id", "path", "hash", "label", "digest", "stamp", "width", "metadata"]
    rows, expected_rows = (
        stored.read_vector_rows(each).select(columns) for each in (index, expected_index)
    )
    assert rows == expected_rows
    descriptors = stored.read_descriptors(index)
    for path, expected in stored.read_descriptors(expected_index).items():
        assert np.array_equal(descriptors[path], expected)
    opened, expected = cbir.Index(index), cbir.Index(expected_index)
    assert opened.skipped() == expected.skipped()
    assert opened.search(queries, probes="all") == expected.search(queries, probes="all")


def read_sorted(directory, *keys):
    return pq.read_table(directory).sort_by([(key, "ascending") for key in keys])


def test_pipelines_agree_with_one_local_worker(spark, tmp_path, monkeypatch):
    source, index, reference = (tmp_path / name for name in ("photos", "index", "reference"))
    files = write_collection(source)
    (metadata := tmp_path / "stars.csv").write_text("path,stars,day\na/000.jpg,5,2024-06-30\n")
    options = {"features": "classic", "metadata": metadata}
    summary = cbir.build(source, index, spark=spark, **options)
    assert summary == cbir.build(source, reference, workers=1, **options)
    assert (summary.executor, summary.images) == ("spark" if spark else "local", 26)
    assert summary.seconds == pytest.approx(sum(summary.stage_seconds.values()), abs=0.05)
    assert_same_rows(index, reference, files[:3])

    # Each index is updated by the executor that did not build it.
    write_photo(source / "new.jpg", 99)
    files[5].rename(source / "moved.jpg")
    summary = cbir.build(source, reference, spark=spark)
    assert summary == cbir.build(source, index, workers=1)
    assert (summary.action, summary.added, summary.removed) == ("update", 2, 1)
    assert_same_rows(index, reference, files[:3])

    monkeypatch.setattr(
        knn, "MAX_DIRECT_READ_BYTES", 0
    )  # so that tasks prefetch rows for each other
    output, expected = tmp_path / "hits", tmp_path / "expected hits"
    with monkeypatch.context() as patch:
        patch.setattr(routed, "MAX_BROADCAST_BYTES", 0)
        summary = cbir.batch(index, source, output, probes="all", spark=spark)
    assert summary == cbir.batch(reference, source, expected, probes="all", workers=1)
    assert read_sorted(output, "query", "rank") == read_sorted(expected, "query", "rank")

    output, expected = tmp_path / "groups", tmp_path / "expected groups"
    summary = cbir.duplicates(index, output, spark=spark)
    assert summary == cbir.duplicates(reference, expected, workers=1)
    assert (summary.groups, pq.read_table(output)) == (2, pq.read_table(expected))

    output, expected = tmp_path / "audit", tmp_path / "expected audit"
    assert cbir.audit(index, output, spark=spark) == cbir.audit(index, expected, workers=1)
    expected_rows = read_sorted(expected, "path").to_pylist()
    assert read_sorted(output, "path").to_pylist() == list(map(pytest.approx, expected_rows))


def test_against_and_vectors_agree_with_one_local_worker(spark, small_collection, tmp_path):
    source, index = small_collection
    (tmp_path / "other").mkdir()
    shutil.copy(source / "a/000.jpg", tmp_path / "other")
    summary = cbir.duplicates(index, tmp_path / "groups", against=tmp_path / "other", spark=spark)
    assert summary.preview["path"].to_pylist() == ["a/000.jpg", "000.jpg"]

    vectors = tmp_path / "vectors.parquet"
    pq.write_table(pa.table({"id": range(50), "vector": list(np.eye(50) * range(50))}), vectors)
    cbir.build(vectors, tmp_path / "index", vectors=True, workers=1)
    assert cbir.build(vectors, tmp_path / "index", spark=spark).unchanged == 50
    cbir.batch(tmp_path / "index", vectors, tmp_path / "hits", vectors=True, k=1, spark=spark)
    hits = pq.read_table(tmp_path / "hits")
    assert (len(hits), hits["query"]) == (50, hits["path"])


def test_matches_agree_with_one_local_process(spark, keypoint_collection, tmp_path, monkeypatch):
    source, index = keypoint_collection[0], tmp_path / "index"
    cbir.build(source, index, keypoints=True, features="moments", spark=spark)
    cbir.batch(index, source / "a", tmp_path / "matches", match=True, spark=spark)
    monkeypatch.chdir(source / "a")
    expected = cbir.Index(index).match(sorted(os.listdir()))
    assert read_sorted(tmp_path / "matches", "query", "rank").to_pylist() == expected.to_pylist()
    assert expected["path"][:3].to_pylist() == ["a/000.jpg", "crops/000.jpg", "a/002.jpg"]


def test_containers_agree_with_one_local_worker(spark, tmp_path):
    source, index, reference = tmp_path / "source", tmp_path / "index", tmp_path / "reference"
    for offset, name in enumerate(CONTAINER_NAMES):
        members = create_photo_members(range(5 * offset, 5 * offset + 6))
        sidecars = {"000.cls": b"cat", "001.json": b'{"n": 1}', "006.json": b'{"n": 0.5}'}
        write_container(source / name, members if name == "a.parquet" else members | sidecars)
    (source / "truncated.zip").write_bytes(b"PK")
    options = {"features": "moments", "containers": True}
    assert cbir.build(source, index, spark=spark, **options) == cbir.build(
        source, reference, workers=1, **options
    )
    assert_same_rows(index, reference, [source / "a.zip/010.jpg"])

    other = shutil.copytree(source, tmp_path / "other")
    summary = cbir.duplicates(
        index, tmp_path / "groups", against=other, containers=True, spark=spark
    )
    assert (summary.copies, summary.skipped["path"].to_pylist()) == (24, ["truncated.zip"])


def test_dataframe_functions_run_on_the_session(spark, small_collection):
    if not spark:
        pytest.skip("a DataFrame needs a session")

    files = sorted(small_collection[0].rglob("*.jpg"))[:2]
    frame = spark.createDataFrame([(str(file),) for file in files], "path string")
    described = cbir.spark.describe(frame, "path", "moments").collect()
    assert [row.descriptors for row in described] == [
        cbir.describe(f, "moments").tolist() for f in files
    ]
    rows = cbir.spark.nearest(
        cbir.spark.read(spark, small_collection[1]), "vector", small_collection[1], k=1
    ).collect()
    assert [row.hit_path == row.path for row in rows] == [True] * 60
