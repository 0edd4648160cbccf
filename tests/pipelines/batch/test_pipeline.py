import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cbir
from cbir.errors import CbirError
from cbir.executors import local
from cbir.pipelines.batch import blocks, knn, merging, routed, scanning, scheduling
from cbir.pipelines.indexing import vector_files
from cbir.search import searcher
from cbir.store.snapshot import Snapshot
from tests import stored
from tests.data import require_dataset

ROW_COUNT, CLUSTER_COUNT = 3000, 16


@pytest.fixture(params=["broadcast", "shuffle"])
def delivery(request, monkeypatch):
    if request.param == "shuffle":
        monkeypatch.setattr(routed, "MAX_BROADCAST_BYTES", 0)
    return request.param


@pytest.fixture
def task_counts(monkeypatch):
    """Run tasks in this process, where patches apply. Lists the task count of each step."""
    counts = []

    def run_tasks(tasks, _):
        counts.append(len(tasks))
        return [task() for task in tasks]

    monkeypatch.setattr(local, "run_tasks", run_tasks)
    return counts


@pytest.fixture
def small_limits(task_counts, monkeypatch):
    """Split even a small job into many blocks, batches, shards and groups."""
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 10_000)
    monkeypatch.setattr(scanning, "QUERY_BUFFER_BYTES", 10_000)
    monkeypatch.setattr(scanning, "MAX_BATCH_PROBES", 1000)
    monkeypatch.setattr(searcher.Searcher, "query_batch_size", 50)
    monkeypatch.setattr(scheduling, "SHARD_BYTES", 100_000)
    monkeypatch.setattr(knn, "CANDIDATES_PER_GROUP", 1000)
    monkeypatch.setattr(merging, "MAX_BUFFERED_CANDIDATES", 300)


@pytest.fixture(scope="module")
def vector_index(tmp_path_factory):
    """An index and its vectors, whose small integers give many equal distances."""
    root = tmp_path_factory.mktemp("vectors")
    vectors = np.random.default_rng(0).integers(0, 6, (ROW_COUNT, 5)).astype(np.float32)
    write_vectors(root / "source.parquet", vectors, parity=np.arange(ROW_COUNT) % 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vector_files, "MAX_FILE_ROW_COUNT", 100)  # two or more segments a cluster
        cbir.build(root / "source.parquet", root / "index", vectors=True, clusters=CLUSTER_COUNT)
    return root / "index", vectors


def write_vectors(path, vectors, ids=None, **columns):
    ids = ids or [f"{index:05}" for index in range(len(vectors))]
    table = pa.table({"id": ids, "vector": list(vectors), **columns})
    pq.write_table(table, path, row_group_size=len(table) // 3)
    return path


def read_hits(output):
    return pq.read_table(output).sort_by([("query", "ascending"), ("rank", "ascending")])


def search_directory(index, directory, **options):
    names = sorted(str(file.relative_to(directory)) for file in directory.rglob("*.jpg"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        return cbir.Index(index).search(names, **options)


def test_batch_and_search_give_the_same_rows(wang_index, cli, tmp_path):
    queries = require_dataset("scenes")
    (summary,) = cli("batch", wang_index, queries, tmp_path, "--format", "json").rows
    assert (summary["queries"], summary["hits"]) == (640, 640 * 20)
    assert read_hits(tmp_path) == search_directory(wang_index, queries)


@pytest.mark.parametrize(
    "options",
    [
        {"k": 70, "probes": 1, "rerank": "none"},
        {"metric": "jaccard", "rerank": "regions", "where": "label != a"},
        {"metric": "mahalanobis", "k": 3},
        {"where": "label = none"},
    ],
    ids=str,
)
@pytest.mark.usefixtures("delivery", "small_limits")
def test_batch_and_search_agree_for_any_options_and_task_size(
    small_collection, tmp_path, monkeypatch, options
):
    source, index = small_collection
    monkeypatch.setattr(scheduling, "SHARD_BYTES", 20_000)
    monkeypatch.setattr(knn, "MAX_DIRECT_READ_BYTES", 0)
    cbir.batch(index, source, tmp_path, **options)
    assert read_hits(tmp_path) == search_directory(index, source, **options)


def test_failed_run_leaves_earlier_results(mutable_collection, tmp_path):
    source, index, output = *mutable_collection, tmp_path / "out"
    cbir.batch(index, source / "a", output, k=1)
    before, deleted_file = stored.read_tree(output), stored.list_table_files(index, "vectors")[0]
    deleted_file.unlink()
    with pytest.raises(CbirError, match=f"^index file {deleted_file} is missing"):
        cbir.batch(index, source, output)
    assert stored.read_tree(output) == before


@pytest.mark.usefixtures("delivery", "small_limits")
@pytest.mark.parametrize("where", [(), "parity = 1"])
def test_exhaustive_batch_equals_brute_force(vector_index, tmp_path, where):
    index, vectors = vector_index
    queries = write_vectors(tmp_path / "queries.parquet", vectors[:300] + 1)
    cbir.batch(index, queries, tmp_path / "hits", vectors=True, k=7, probes="all", where=where)
    distances = np.linalg.norm((vectors[:300, None] + 1 - vectors).astype(np.float64), axis=2)
    if where:
        distances[:, ::2] = np.inf
    expected = np.argsort(distances, kind="stable")[:, :7]
    hits = read_hits(tmp_path / "hits")
    assert hits["path"].cast(pa.int64()).to_pylist() == expected.ravel().tolist()
    assert np.allclose(hits["distance"], np.take_along_axis(distances, expected, 1).ravel())


@pytest.mark.usefixtures("delivery", "task_counts")
@pytest.mark.parametrize(
    "options", [{"where": "parity = 0"}, {"probes": 1, "metric": "inner_product"}], ids=str
)
def test_skewed_queries_give_the_rows_of_search_vectors(vector_index, tmp_path, options):
    index, vectors = vector_index
    matrix = np.concatenate([vectors[:40], np.random.default_rng(1).normal(0, 0.1, (20_000, 5))])
    queries = write_vectors(tmp_path / "queries.parquet", matrix)
    cbir.batch(index, queries, tmp_path / "hits", vectors=True, k=2, workers=8, **options)
    expected = cbir.Index(index).search_vectors(matrix, k=2, **options)
    assert read_hits(tmp_path / "hits").drop_columns("query") == expected.drop_columns("query")


@pytest.mark.usefixtures("delivery", "small_limits")
def test_steps_and_segment_reads_do_not_grow_with_the_queries(
    vector_index, tmp_path, task_counts, monkeypatch
):
    def read_segment(snapshot, segment_index, columns):
        read_counts[segment_index, "vector" in columns] += 1
        return original(snapshot, segment_index, columns)

    (index, vectors), original, step_counts = vector_index, Snapshot.read_segment, []
    segment_count = len(cbir.Index(index).snapshot.segments)
    assert segment_count > CLUSTER_COUNT
    monkeypatch.setattr(Snapshot, "read_segment", read_segment)
    for query_count in (200, 1000):
        queries = write_vectors(tmp_path / "queries.parquet", vectors[:query_count])
        read_counts = Counter()
        task_counts.clear()
        cbir.batch(index, queries, tmp_path / "hits", vectors=True, k=3, where="parity = 1")
        step_counts.append(len(task_counts))
        # One read evaluates the filter for routing, and one serves the scan and the hits.
        assert read_counts == {(i, flag): 1 for i in range(segment_count) for flag in (False, True)}
    assert step_counts[0] == step_counts[1]


@pytest.mark.usefixtures("delivery")
def test_repeated_query_id_is_rejected(vector_index, tmp_path):
    index, vectors = vector_index
    queries = write_vectors(tmp_path / "queries.parquet", vectors[:300], [*range(299), 5])
    with pytest.raises(CbirError, match="has the id '5' 2 times"):
        cbir.batch(index, queries, tmp_path / "hits", vectors=True)


@pytest.mark.usefixtures("delivery", "small_limits")
def test_duplicates_against_finds_the_copies_in_every_group(small_collection, tmp_path):
    source, index = small_collection
    other = shutil.copytree(source / "a", tmp_path / "other")
    (other / "corrupt.jpg").write_bytes(b"text")
    summary = cbir.duplicates(index, tmp_path / "groups", against=other)
    assert (summary.copies, len(summary.skipped)) == (len(list((source / "a").iterdir())), 1)
