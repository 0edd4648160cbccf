import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist
from scipy.stats import spearmanr

import cbir
from cbir.errors import CbirError, DamagedIndexError, UsageError
from cbir.features import resolve_extractor
from tests import stored
from tests.data import require_dataset
from tests.photos import generate_photo


@pytest.fixture(scope="module")
def wang(wang_index):
    return cbir.Index(wang_index)


@pytest.fixture(scope="module")
def wang_vectors(wang_index):
    """The paths and the stored vectors, in path order."""
    return stored.read_vectors(wang_index)


def group_paths_by_query(hits, query_count):
    paths_by_query = [[] for _ in range(query_count)]
    for query_index, path in zip(hits["query"].to_pylist(), hits["path"].to_pylist(), strict=True):
        paths_by_query[query_index].append(path)
    return paths_by_query


def select_nearest_paths(distances, paths, k=20):
    """Return the `paths` of the `k` smallest values in each row of `distances`."""
    return np.array(paths)[np.argsort(distances, axis=1, kind="stable")[:, :k]].tolist()


def compute_mean_recall(actual_paths, expected_paths):
    pairs = zip(actual_paths, expected_paths, strict=True)
    return np.mean([len(set(actual) & set(expected)) / len(expected) for actual, expected in pairs])


@pytest.mark.parametrize(
    ("metric", "scipy_metric"),
    [
        *[(name, name) for name in ("euclidean", "chebyshev", "cosine", "correlation")],
        *[(name, name) for name in ("minkowski", "seuclidean", "mahalanobis")],
        ("manhattan", "cityblock"),
        ("Chessboard", "chebyshev"),
    ],
)
def test_exhaustive_search_matches_scipy(wang, wang_vectors, metric, scipy_metric):
    paths, vectors = wang_vectors
    doubles = vectors.astype(np.float64)
    scipy_options = {
        "minkowski": {"p": 4},
        "seuclidean": {"V": doubles.var(axis=0, ddof=1)},
        "mahalanobis": {"VI": np.linalg.inv(np.cov(doubles.T))},
    }
    expected = cdist(doubles[::100], doubles, scipy_metric, **scipy_options.get(scipy_metric, {}))
    hits = wang.search_vectors(vectors[::100], probes="all", rerank="none", metric=metric, p=4)
    assert group_paths_by_query(hits, 10) == select_nearest_paths(expected, paths)
    assert np.allclose(hits["distance"], np.sort(expected)[:, :20].ravel(), atol=1e-6)


def test_spearman_with_default_probes_matches_scipy(wang, wang_vectors):
    paths, vectors = wang_vectors
    expected = 1 - spearmanr(vectors, axis=1).statistic[::10]
    hits = wang.search_vectors(vectors[::10], rerank="none", metric="spearman")
    assert np.allclose(hits["distance"], np.sort(expected)[:, :20].ravel(), atol=1e-6)
    # Rank correlations tie, so check each hit's distance instead of the order of the paths.
    path_indices = np.searchsorted(paths, hits["path"].to_pylist())
    assert np.allclose(hits["distance"], expected[hits["query"], path_indices], atol=1e-6)


def test_jaccard_compares_the_non_negative_descriptors(wang, wang_index):
    descriptors, mask = (
        stored.read_descriptors(wang_index),
        resolve_extractor("rich").non_negative_mask,
    )
    query = descriptors["buses/300.jpg"][mask].astype(np.float64)
    expected = sorted(
        (1 - np.minimum(query, row[mask]).sum() / np.maximum(query, row[mask]).sum(), path)
        for path, row in descriptors.items()
    )[:20]
    hits = wang.search(require_dataset("wang") / "buses/300.jpg", metric="jaccard", rerank="none")
    assert hits["path"].to_pylist() == [path for _, path in expected]
    assert np.allclose(hits["distance"], [distance for distance, _ in expected])


@pytest.mark.parametrize(
    ("k", "metric"), [(20, "euclidean"), (100, "euclidean"), (300, "euclidean"), (20, "cosine")]
)
def test_default_probes_reach_recall_target_with_partial_scan(wang, wang_vectors, k, metric):
    paths, vectors = wang_vectors
    queries, options = vectors[::3], {"metric": metric, "rerank": "none"}
    actual = group_paths_by_query(wang.search_vectors(queries, k, **options), len(queries))
    expected = select_nearest_paths(cdist(queries, vectors, metric), paths, k)
    assert compute_mean_recall(actual, expected) >= 0.95
    # Above k = 100, a search scans at least 30 × k rows, which is more than these 1,000.
    assert (wang.evaluate(k, sample=20, **options).scanned < 1) == (k <= 100)


@pytest.mark.parametrize(
    ("where", "predicate"),
    [
        (
            "label in africa, beach, buses, food, horses",
            lambda row: row["label"] in ("africa", "beach", "buses", "food", "horses"),
        ),
        ("path ~ 5.JPG", lambda row: row["path"].endswith("5.jpg")),
        ("label = dinosaurs", lambda row: row["label"] == "dinosaurs"),
        ("path = buses/317.jpg", lambda row: row["path"] == "buses/317.jpg"),
        (
            ["width < 300", "file_size>30kB"],
            lambda row: row["width"] < 300 and row["file_size"] > 30_000,
        ),
    ],
)
def test_filter_applies_before_top_k(wang, wang_index, wang_vectors, where, predicate):
    paths, vectors = wang_vectors
    is_match = np.array([predicate(row) for row in stored.read_vector_rows(wang_index).to_pylist()])
    queries = vectors[::10]
    expected = select_nearest_paths(cdist(queries, vectors[is_match]), np.array(paths)[is_match])

    def search_paths(**options):
        hits = wang.search_vectors(queries, where=where, **options)
        return group_paths_by_query(hits, len(queries))

    assert search_paths(probes="all", rerank="none") == expected
    assert compute_mean_recall(search_paths(rerank="none"), expected) >= 0.95
    assert {len(hit_paths) for hit_paths in search_paths()} == {min(20, is_match.sum())}


def test_one_probe_scans_only_nearest_cluster(wang, wang_index, wang_vectors):
    table = stored.read_vector_rows(wang_index)
    cluster_rows = table.filter(np.asarray(table["cluster"]) == table["cluster"][0].as_py())
    hits = wang.search_vectors(wang_vectors[1][0], k=1000, probes=1)
    assert sorted(hits["path"].to_pylist()) == cluster_rows["path"].to_pylist()


@pytest.mark.parametrize(("k", "expected_count"), [(1, 1), (400, 400), (1000, 1000), (10**6, 1000)])
def test_default_probes_return_k_hits(wang, wang_vectors, k, expected_count):
    hits = wang.search_vectors(wang_vectors[1][7], k=k)
    assert hits["rank"].to_pylist() == list(range(1, expected_count + 1))
    assert len(set(hits["path"].to_pylist())) == expected_count


def test_hits_are_independent_of_batching_threads_and_cache(wang_index, wang_vectors):
    queries = wang_vectors[1][:600]
    batch_hits = cbir.Index(wang_index, threads=2).search_vectors(queries).drop_columns("query")
    small_cache_index = cbir.Index(wang_index, cache_bytes=50_000, threads=1)
    with ThreadPoolExecutor(3) as pool:
        single_query_hits = list(pool.map(small_cache_index.search_vectors, queries[::100]))
    for query_index, hits in zip(range(0, 600, 100), single_query_hits, strict=True):
        assert hits.drop_columns("query").equals(batch_hits.slice(20 * query_index, 20))


def test_all_image_input_types_return_equal_hits(small_collection, tmp_path):
    index, pixels, file = cbir.Index(small_collection[1]), generate_photo(4), tmp_path / "query.png"
    Image.fromarray(pixels).save(file)
    expected = index.search(file, k=5)
    assert expected["query"].to_pylist() == [str(file)] * 5
    assert expected["path"][0].as_py() == "b/004.jpg"
    for image in (str(file), file.read_bytes(), Image.fromarray(pixels), pixels):
        assert index.search(image, k=5).drop_columns("query") == expected.drop_columns("query")
    descriptor_hits = index.search_vectors(cbir.describe(file), k=5)
    assert descriptor_hits.drop_columns("query") == expected.drop_columns("query")


def test_regions_ranks_all_rows_without_source_files(mutable_collection, monkeypatch):
    monkeypatch.setattr("cbir.ranking.rerankers._THUMBNAIL_BATCH_SIZE", 7)  # several per thread
    source, index = mutable_collection
    query = (source / "a/000.jpg").read_bytes()
    distance_by_path = {
        str(file.relative_to(source)): cbir.regions_distance(query, file, alpha=0.2, split="sum")
        for file in source.rglob("*.jpg")
    }
    shutil.rmtree(source)
    hits = cbir.Index(index, threads=2).search(
        query, 60, rerank="regions", probes="all", alpha=0.2, split="sum"
    )
    assert [distance_by_path[path] for path in hits["path"].to_pylist()] == sorted(
        distance_by_path.values()
    )


def test_feedback_accepts_files_or_indexed_paths_and_reports_original_distances(wang):
    source_directory = require_dataset("wang")
    query, positive_paths = (
        source_directory / "beach/100.jpg",
        [f"mountains/{number}.jpg" for number in (800, 801, 802)],
    )
    baseline_hits = wang.search(query, 1000).to_pydict()
    hits = wang.search(query, like=positive_paths, unlike="monuments/200.jpg")
    baseline_count = baseline_hits["label"][:20].count("mountains")
    assert hits["label"].to_pylist().count("mountains") > baseline_count + 5
    hits_from_files = wang.search(
        query,
        like=[source_directory / path for path in positive_paths],
        unlike=source_directory / "monuments/200.jpg",
    )
    assert hits_from_files == hits
    distance_by_path = dict(zip(baseline_hits["path"], baseline_hits["distance"], strict=True))
    assert hits["distance"].to_pylist() == [
        distance_by_path[path] for path in hits["path"].to_pylist()
    ]


def test_classify_returns_most_frequent_hit_label(wang):
    query = require_dataset("wang") / "beach/100.jpg"
    labels = wang.search(query, 50)["label"].to_pylist()
    (row,) = wang.classify(query, 50).to_pylist()
    assert row["share"] == max(map(labels.count, labels)) / 50 == labels.count(row["label"]) / 50


def test_search_reads_only_the_probed_partitions(mutable_collection):
    source, index = mutable_collection
    cluster = stored.read_vector_rows(index)["cluster"][0].as_py()
    for table_name in ("vectors", "images"):
        for file in stored.list_table_files(index, table_name):
            if file.parent.name != f"cluster={cluster}":
                file.unlink()
    hits = cbir.Index(index).search(source / "a/000.jpg", probes=1)
    assert hits["path"][0].as_py() == "a/000.jpg"


def test_search_imports_neither_spark_nor_sklearn(small_collection):
    code = "import sys, cbir; print(len(cbir.Index(sys.argv[1]).search(sys.argv[2])), *sys.modules)"
    command = [sys.executable, "-c", code, small_collection[1], small_collection[0] / "a/000.jpg"]
    hit_count, *modules = subprocess.check_output(command, text=True).split()
    assert hit_count == "20"
    assert not {"pyspark", "py4j", "sklearn"} & set(modules)


def overwrite_bytes(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 4 : len(data) // 4 + 4] = b"XXXX"
    file.write_bytes(data)


@pytest.mark.parametrize("table_name", ["vectors", "images", "models"])
@pytest.mark.parametrize(
    "damage_file",
    [
        lambda file: file.unlink(),
        lambda file: file.write_bytes(file.read_bytes()[:-9]),
        overwrite_bytes,
    ],
    ids=["missing", "truncated", "altered"],
)
def test_damaged_file_raises_with_file_name(mutable_collection, table_name, damage_file):
    source, index = mutable_collection
    file = max(stored.list_table_files(index, table_name), key=lambda file: file.stat().st_size)
    damage_file(file)
    metric = "jaccard" if table_name == "images" else "euclidean"
    with pytest.raises(DamagedIndexError, match=file.name):
        cbir.Index(index).search(source / "a/000.jpg", probes="all", metric=metric)
    with pytest.raises(DamagedIndexError, match=file.name):
        cbir.Index(index).snapshot.verify_files()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 2', '"format": 3', "newer format.*upgrade"),
        ('"version": 1', '"version": 0', "--rebuild"),
        ('"decoder": 2', '"decoder": 0', "decoder version 0.*--rebuild"),
        ('"model"', '"modle"', "1.json cannot be read"),
    ],
)
def test_incompatible_manifest_raises(mutable_collection, old, new, message):
    source, index = mutable_collection
    file = index / "snapshots/1.json"
    file.write_text(stored.format_manifest(json.loads(file.read_text().replace(old, new))))
    with pytest.raises(CbirError, match=message):
        cbir.Index(index).search(source / "a/000.jpg")


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (np.zeros((2, 5)), "`matrix` has dimension 5, expected 96"),
        ([[0.0] * 96, [np.nan] * 96], "query 1 contains NaN"),
        ([[1e300] * 96], "query 0 contains NaN or infinity"),
        ([[1.0], [1.0, 2.0]], "differ in length"),
        (np.zeros((2, 2, 96)), "shape"),
    ],
)
def test_invalid_query_matrix_raises(small_collection, matrix, message):
    with pytest.raises(UsageError, match=message):
        cbir.Index(small_collection[1]).search_vectors(matrix)


def test_empty_query_list_returns_empty_table(small_collection):
    index = cbir.Index(small_collection[1])
    assert index.search([]).shape == index.search_vectors(np.zeros((0, 96))).shape == (0, 5)
