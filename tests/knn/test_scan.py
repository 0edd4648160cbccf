import pickle
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from cbir.errors import UsageError
from cbir.knn.metrics import METRIC_NAMES, create_metric
from cbir.knn.scan import (
    ScanPartition,
    find_nearest_rows,
    find_rows_within,
    group_probes_by_cluster,
    scan_partitions,
)

EUCLIDEAN = create_metric("euclidean")

DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "many ties": lambda rng, shape: rng.integers(0, 3, shape),
    "constant": lambda rng, shape: np.ones(shape),
    "duplicates": lambda rng, shape: rng.normal(size=shape)[rng.integers(0, 5, shape[0])],
    "large offset": lambda rng, shape: 1e6 + rng.normal(size=shape),
    "near overflow": lambda rng, shape: rng.uniform(-3e38, 3e38, shape),
    "subnormal": lambda rng, shape: 1e-42 * rng.normal(size=shape),
    "mixed scales": lambda rng, shape: (
        rng.normal(size=shape) * 10 ** rng.uniform(-40, 35, (shape[0], 1))
    ),
    "heavy tails": lambda rng, shape: rng.standard_cauchy(shape),
    "tight clusters": lambda rng, shape: (
        rng.integers(0, 2, (shape[0], 1)) + 1e-5 * rng.normal(size=shape)
    ),
    "anisotropic": lambda rng, shape: rng.normal(size=shape) * np.r_[300, np.ones(shape[1] - 1)],
}


def assert_scan_matches_brute_force(queries, vectors, k, metric, rng, partition_count=3):
    """Scan random partitions, and compare bitwise with the distances to every probed row."""
    assignments = rng.integers(0, partition_count, len(vectors))
    is_probed = rng.random((len(queries), partition_count)) < 0.7
    partition_rows = [np.flatnonzero(assignments == index) for index in range(partition_count)]
    probes = [
        (ScanPartition(vectors[rows], rows, metric), np.flatnonzero(query_mask))
        for rows, query_mask in zip(partition_rows, is_probed.T, strict=True)
    ]
    candidates = scan_partitions(queries, k, metric, probes)
    for query_index, query in enumerate(queries):
        distances = metric.compute_distances(query, vectors)
        probed_rows = np.flatnonzero(is_probed[query_index, assignments])
        ranked_rows = probed_rows[distances[probed_rows].argsort(kind="stable")]
        candidate_mask = candidates.query_indices == query_index
        addresses = candidates.addresses[candidate_mask]
        assert addresses[:k].tolist() == ranked_rows[:k].tolist()
        assert candidates.distances[candidate_mask].tolist() == distances[addresses].tolist()
        if len(ranked_rows):
            kth_distance = distances[ranked_rows[:k][-1]]
            assert distances[addresses].max() == kth_distance
            required_tie_count = k - (distances[ranked_rows] < kth_distance).sum()
            tied_rows = ranked_rows[distances[ranked_rows] == kth_distance]
            for index in range(partition_count):
                partition_ties = tied_rows[assignments[tied_rows] == index]
                returned_ties = np.intersect1d(addresses, partition_ties)
                assert returned_ties.tolist() == partition_ties[: len(returned_ties)].tolist()
                assert min(len(partition_ties), required_tie_count) <= len(returned_ties) <= k


@settings(derandomize=True, deadline=None, max_examples=400)
@given(
    st.sampled_from(["euclidean", "cosine", "inner_product"] * 3 + list(METRIC_NAMES)),
    st.sampled_from([0.5, 1.5, 3]),
    st.sampled_from(list(DISTRIBUTIONS)),
    st.none() | st.sampled_from(list(DISTRIBUTIONS)),
    st.sampled_from([1, 2, 70, 600]),
    st.sampled_from([1, 2, 5, 16, 35]),
    st.sampled_from([1, 3, 20, 700]),
    st.integers(0, 1000),
)
def test_scan_matches_brute_force(
    metric_name, p, distribution, query_distribution, row_count, dimension, k, seed
):
    rng = np.random.default_rng(seed)
    vectors = DISTRIBUTIONS[distribution](rng, (row_count + 8, dimension)).astype("f4")
    if query_distribution:
        vectors[:7] = DISTRIBUTIONS[query_distribution](rng, (7, dimension))
    vectors = abs(vectors) if metric_name == "jaccard" else vectors
    covariance = np.atleast_2d(np.cov(vectors[8:], rowvar=False, ddof=0))
    metric = create_metric(metric_name, p=p, covariance=covariance)
    assert_scan_matches_brute_force(vectors[:9], vectors[8:], k, metric, rng)


@pytest.mark.parametrize(
    ("row_count", "dimension", "k", "partition_count"),
    [(200, 4096, 5, 2), (9000, 8, 300, 2), (3000, 4, 2, 60)],
)
def test_scan_matches_brute_force_on_large_inputs(row_count, dimension, k, partition_count):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(row_count + 7, dimension)).astype("f4")
    assert_scan_matches_brute_force(vectors[:7], vectors[7:], k, EUCLIDEAN, rng, partition_count)


@pytest.mark.parametrize("metric_name", ["euclidean", "cosine", "inner_product"])
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e4, 1), (0, 1e30), (0, 1e-30)])
def test_codes_prune_most_rows(metric_name, offset, scale):
    """A row that is replaced by the nearest after encoding is found only if its code passes."""
    rng, metric = np.random.default_rng(0), create_metric(metric_name)
    vectors = (offset + scale * rng.normal(size=(2001, 32))).astype("f4")
    partition = ScanPartition(vectors[1:], np.arange(2000), metric)
    distances = metric.compute_distances(vectors[0], vectors[1:])
    radius = np.sort(distances)[19:20]
    vectors[1:] = vectors[1 + distances.argmin()]
    assert 20 <= len(find_rows_within(vectors[:1], partition, radius).addresses) < 100


def test_quantisation_error_does_not_prune_nearest_row():
    # The centre is 0 and the step is 1. Row 1 is at distance 0.85, but at 1.41 once quantised.
    rows = np.array([[127, 1, 0], [127, 0.6, 0.6]], "f4")
    partition = ScanPartition(np.vstack([rows, -rows]), np.arange(4), EUCLIDEAN)
    assert find_nearest_rows(np.array([[127, 0, 0]], "f4"), partition, 1)[0].tolist() == [[1]]


def test_duplicates_after_first_k_are_pruned():
    partition = ScanPartition(np.ones((50_000, 8), "f4"), np.arange(50_000), EUCLIDEAN)
    assert partition.codes.duplicate_counts.tolist() == [*range(50_000)]
    candidates = scan_partitions(np.zeros((2, 8), "f4"), 3, EUCLIDEAN, [(partition, np.arange(2))])
    assert candidates.addresses.tolist() == [0, 1, 2] * 2


def test_partition_is_released_after_its_scan():
    live_partitions = weakref.WeakSet()

    def generate_probes():
        for address in range(5):
            assert len(live_partitions) <= 1
            live_partitions.add(partition := ScanPartition([[address]], [address], EUCLIDEAN))
            yield partition, [0]

    assert scan_partitions([[3.2]], 2, EUCLIDEAN, generate_probes(), 1).addresses.tolist() == [3, 4]


def test_empty_inputs_give_empty_results():
    assert scan_partitions(np.ones((2, 3)), 4, EUCLIDEAN, []).offsets.tolist() == [0, 0, 0]
    partition = ScanPartition([[1]], [0], EUCLIDEAN)
    assert find_nearest_rows(np.ones((0, 1)), partition, 3)[0].shape == (0, 1)
    empty_partition = ScanPartition(np.ones((0, 1)), [], EUCLIDEAN)
    assert find_nearest_rows(np.ones((2, 1)), empty_partition, 3)[0].shape == (2, 0)


def test_invalid_k_or_dimension_is_rejected():
    with pytest.raises(UsageError, match="`k` is 0, expected at least 1"):
        scan_partitions([[1]], 0, EUCLIDEAN, [])
    with pytest.raises(UsageError, match="dimension 200,000, expected at most 100,000"):
        ScanPartition(np.ones((1, 200_000)), [0], EUCLIDEAN)
    with pytest.raises(UsageError, match="has dimension 3, expected 2"):
        find_nearest_rows(np.ones((1, 3)), ScanPartition([[1, 2]], [0], EUCLIDEAN), 1)


@pytest.mark.parametrize("k", [1, 16, 1000])
def test_find_nearest_rows_breaks_ties_by_row_index(k):
    rng = np.random.default_rng(k)
    centroids, queries = (rng.integers(0, 4, (count, 6)).astype("f4") for count in (300, 4000))
    partition = ScanPartition(centroids, 5 + 2 * np.arange(300), EUCLIDEAN)
    expected = cdist(queries, centroids).argsort(kind="stable")[:, :k]
    assert np.array_equal(find_nearest_rows(queries, partition, k)[0], 5 + 2 * expected)


@pytest.mark.parametrize("radius", [-1, 0, 2, 100])
def test_range_search_matches_brute_force(radius):
    rng = np.random.default_rng(0)
    rows, queries = (rng.integers(0, 4, (count, 6)).astype("f4") for count in (300, 50))
    radii = radius * rng.choice([1.0, 1.5], len(queries))
    actual = find_rows_within(queries, ScanPartition(rows, np.arange(300), EUCLIDEAN), radii)
    distances = cdist(queries, rows)
    query_indices, addresses = np.nonzero(distances <= radii[:, None])
    order = np.lexsort((distances[query_indices, addresses], query_indices))
    assert actual.query_indices.tolist() == query_indices.tolist()
    assert actual.addresses.tolist() == addresses[order].tolist()


def test_ties_in_many_partitions_grow_the_result_log():
    probes = [
        (ScanPartition([[1]] * 3, 3 * n + np.arange(3), EUCLIDEAN), [0, 1]) for n in range(200)
    ]
    candidates = scan_partitions([[0], [5]], 3, EUCLIDEAN, probes)
    assert candidates.addresses.tolist() == [*range(600)] * 2


def test_partition_cannot_be_pickled():
    with pytest.raises(TypeError, match="memory addresses"):
        pickle.dumps(ScanPartition([[1]], [0], EUCLIDEAN))


@pytest.mark.parametrize(
    ("nearest_first", "expected"),
    [
        (False, [(3, [0, 1]), (7, [0, 1, 2])]),
        (True, [(3, [1]), (7, [0, 2]), (3, [0]), (7, [1])]),
    ],
)
def test_probes_are_grouped_by_cluster(nearest_first, expected):
    query_indices, clusters = np.array([0, 0, 1, 1, 2]), np.array([7, 3, 3, 7, 7])
    groups = group_probes_by_cluster(query_indices, clusters, nearest_first=nearest_first)
    assert [(cluster, indices.tolist()) for cluster, indices in groups] == expected
