"""The recall of routed searches of the user's own vectors, against brute force."""

import shutil
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.spatial.distance import cdist

import cbir
from cbir.config import SearchOptions
from cbir.errors import CbirError, UsageError
from cbir.search.searcher import Queries, Searcher

ROW_COUNT, QUERY_COUNT, DIMENSION = 20_000, 200, 24


def generate_vectors(count, seed):
    """Overlapping clusters in ten latent dimensions, away from the origin, with uneven norms."""
    mixture_rng, rng = np.random.default_rng(0), np.random.default_rng(seed)
    means, projection = mixture_rng.normal(size=(40, 10)), mixture_rng.normal(size=(10, DIMENSION))
    latent = rng.choice(means, count) + 0.5 * rng.normal(size=(count, 10))
    vectors = 1 + latent @ projection + 0.1 * rng.normal(size=(count, DIMENSION))
    return (vectors * rng.lognormal(0, 0.15, (count, 1))).astype("f4")


VECTORS, SIMILAR_QUERIES = generate_vectors(ROW_COUNT, 1), generate_vectors(QUERY_COUNT, 2)
QUERIES = {
    "similar": SIMILAR_QUERIES,
    "shifted": SIMILAR_QUERIES + np.random.default_rng(3).normal(0, 6, DIMENSION),
    "unrelated": np.random.default_rng(4).uniform(-5, 5, (QUERY_COUNT, DIMENSION)),
    "tiny": 1e-3 * SIMILAR_QUERIES,
    "huge": 100 * SIMILAR_QUERIES,
}


def build_index(root, vectors, **columns):
    table = pa.table({"id": np.arange(len(vectors)), "vector": list(vectors), **columns})
    pq.write_table(table, root / "vectors.parquet")
    cbir.build(root / "vectors.parquet", root / "index", vectors=True, workers=1)
    return cbir.Index(root / "index")


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    root = tmp_path_factory.mktemp("recall")
    return build_index(root, VECTORS)


def measure_recall(index, queries, k=20, metric="euclidean", vectors=VECTORS, **options):
    distances = (
        -queries @ vectors.T if metric == "inner_product" else cdist(queries, vectors, metric)
    )
    expected = distances.argpartition(k)[:, :k]
    hits = index.search_vectors(queries, k, metric=metric, **options)
    actual = hits["path"].cast("int64").to_numpy().reshape(-1, k)
    return np.mean([np.isin(*pair).mean() for pair in zip(expected, actual, strict=True)])


def measure_scanned_fraction(index, queries, **options):
    routes = Searcher(index.row_reader, SearchOptions(**options)).route(
        Queries(np.float32(queries))
    )
    return index.snapshot.cluster_sizes[routes.clusters].sum() / len(queries) / ROW_COUNT


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
@pytest.mark.parametrize("kind", QUERIES)
def test_default_recall_holds_for_any_query(index, metric, kind):
    assert measure_recall(index, QUERIES[kind], metric=metric) >= 0.95
    if kind not in ("tiny", "huge"):
        fraction = measure_scanned_fraction(index, QUERIES[kind], metric=metric)
        assert fraction < (0.2 if kind == "similar" else 0.7)


@pytest.mark.parametrize("k", [1, 100, 300, 1000])
def test_default_recall_holds_for_any_k(index, k):
    assert min(measure_recall(index, queries, k) for queries in QUERIES.values()) >= 0.95


def test_default_recall_holds_for_a_new_subject_that_an_update_adds(tmp_path):
    rng = np.random.default_rng(0)
    old_rows, new_rows = (
        rng.choice(2 * rng.normal(size=(subject_count, 64)), count) + rng.normal(size=(count, 64))
        for subject_count, count in ((60, 6000), (3, 400))
    )
    build_index(tmp_path, old_rows)
    vectors, queries = np.vstack([old_rows, new_rows[:200]]), new_rows[200:]
    index = build_index(tmp_path, vectors)
    assert index.snapshot.manifest.action == "update"
    for metric in "euclidean", "cosine", "inner_product":
        assert measure_recall(index, queries, metric=metric, vectors=vectors) >= 0.95


def test_default_recall_holds_if_a_filter_excludes_the_subject_of_the_query(tmp_path):
    rng = np.random.default_rng(0)
    subjects = rng.integers(60, size=10_200)
    rows = 2 * rng.normal(size=(60, 32))[subjects] + rng.normal(size=(len(subjects), 32))
    queries, vectors, labels = rows[:200], rows[200:], subjects[200:] % 4
    index = build_index(tmp_path, vectors, label=labels)
    vectors[labels != 1] = 1e9  # so that brute force ignores them
    assert measure_recall(index, queries, vectors=vectors, where="label = 1") >= 0.95


def test_higher_recall_scans_more_and_finds_more(index):
    recalls, queries = [0.5, 0.9, 0.99, 1], QUERIES["shifted"]
    fractions = [measure_scanned_fraction(index, queries, recall=recall) for recall in recalls]
    assert fractions == sorted(set(fractions))
    assert all(measure_recall(index, queries, recall=recall) >= recall for recall in recalls)


def test_recall_is_validated():
    with pytest.raises(UsageError, match=r"recall is 95; give a number from 0\.5 to 1"):
        SearchOptions(recall=95)
    with pytest.raises(UsageError, match="recall is 'all'; give a number"):
        SearchOptions(recall="all")
    with pytest.raises(UsageError, match="`probes` and `recall` are both set"):
        SearchOptions(recall=0.9, probes=3)


def test_arrow_column_and_absent_filter_are_accepted(index):
    column = pa.chunked_array([pa.array(list(SIMILAR_QUERIES))])
    assert index.search_vectors(column, where=None) == index.search_vectors(SIMILAR_QUERIES)
    for options in {"where": 5}, {"metric": None}:
        with pytest.raises(UsageError, match=f"^{min(options)} is "):
            index.search_vectors(column, **options)


def test_scan_buffers_count_against_cache_bytes(index):
    queries, cache_bytes = generate_vectors(20_000, 5), 32 << 20
    expected = index.search_vectors(queries, 50)
    small_index = cbir.Index(index.snapshot.directory.location, cache_bytes=cache_bytes, threads=1)
    tracemalloc.start()
    hits = small_index.search_vectors(queries, 50)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert hits == expected
    assert peak_bytes < cache_bytes + 2 * hits.nbytes  # all at once, the buffers take 160 MB


def test_covariance_is_read_only_for_the_metrics_that_use_it(index, tmp_path):
    copy = shutil.copytree(index.snapshot.directory.location, tmp_path / "index")
    (copy / index.snapshot.manifest.covariance_file_name).unlink()
    assert len(cbir.Index(copy).search_vectors(VECTORS[0], metric="cosine")) == 20
    with pytest.raises(CbirError, match="is missing"):
        cbir.Index(copy).search_vectors(VECTORS[0], metric="mahalanobis")
