"""A cold search in a bucket returns the local hits, in few sequential round trips."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cbir
from cbir.errors import MissingIndexFileError
from tests.photos import write_photos

MAX_ROUND_TRIPS = 12
VECTORS = np.random.default_rng(0).random((6000, 16), np.float32)


def require_deltas(index):
    snapshot = cbir.Index(index).snapshot
    assert len(snapshot.vector_files) > len(snapshot.segments)
    assert any(file.deletion_vector for file in snapshot.vector_files)
    return index


@pytest.fixture(scope="module")
def vector_index(tmp_path_factory):
    """100 clusters, with deltas and deletion vectors."""
    root = tmp_path_factory.mktemp("vectors")
    for ids in (np.arange(5700), np.arange(300, 6000)):
        columns = {"id": ids, "vector": list(VECTORS[ids]), "label": ids % 3, "shop": ids % 50}
        pq.write_table(pa.table(columns), root / "vectors.parquet")
        cbir.build(root / "vectors.parquet", root / "index", vectors=True, clusters=100, workers=1)
    return require_deltas(root / "index")


@pytest.fixture(scope="module")
def image_index(tmp_path_factory):
    """15 clusters, with deltas and deletion vectors."""
    root = tmp_path_factory.mktemp("images")
    paths = write_photos(root / "photos", 150)
    cbir.build(root / "photos", root / "index", clusters=15, workers=1)
    for path in paths[::10]:
        path.unlink()
    write_photos(root / "photos", 12, first_seed=150)
    cbir.build(root / "photos", root / "index", workers=1)
    return require_deltas(root / "index")


@pytest.mark.parametrize("options", [{"probes": 100}, {"where": ["shop = 7", "label = 1"]}])
def test_vector_search_round_trips(vector_index, measure_requests, options):
    def search_index(location):
        return cbir.Index(location).search_vectors(VECTORS[0], **options)

    expected = search_index(vector_index)
    hits, counters = measure_requests(vector_index, search_index)
    assert hits == expected
    assert counters["rounds"] <= MAX_ROUND_TRIPS
    assert counters["requests"] >= 100


@pytest.mark.parametrize(
    "flags",
    [[], ["--where", "path ~ 1", "--rerank", "regions"], ["--metric", "jaccard"]],
    ids=["default", "where-regions", "jaccard"],
)
def test_image_search_round_trips(image_index, measure_requests, cli, flags):
    def run_search(location):
        query = image_index.parent / "photos/b/001.jpg"
        return cli("search", location, query, "--format", "json", *flags).rows

    expected = run_search(image_index)
    rows, counters = measure_requests(image_index, run_search)
    assert len(rows) == 20
    assert rows == expected
    assert counters["rounds"] <= MAX_ROUND_TRIPS


def test_warm_search_sends_no_request(vector_index, measure_requests):
    index, _ = measure_requests(vector_index, cbir.Index)
    cold_hits, cold = measure_requests(vector_index, lambda _: index.search_vectors(VECTORS[:3]))
    warm_hits, warm = measure_requests(vector_index, lambda _: index.search_vectors(VECTORS[:3]))
    assert warm_hits == cold_hits
    assert cold["requests"] > warm["requests"] == 0


def test_small_cache_limits_concurrent_reads(vector_index, measure_requests):
    def search_index(location):
        return cbir.Index(location, cache_bytes=2 << 20).search_vectors(VECTORS[0], probes=20)

    hits, counters = measure_requests(vector_index, search_index)
    assert hits == search_index(vector_index)
    assert 2 < counters["max_concurrency"] <= 32


def test_error_of_a_concurrent_read_names_its_file(vector_index, measure_requests):
    path = vector_index / cbir.Index(vector_index).snapshot.vector_files[-1].name
    moved_path = path.rename(path.with_suffix(".moved"))
    try:
        with pytest.raises(MissingIndexFileError, match=f"s3://.*/{path.name}"):
            measure_requests(
                vector_index, lambda url: cbir.Index(url).search_vectors(VECTORS[0], probes="all")
            )
    finally:
        moved_path.rename(path)
