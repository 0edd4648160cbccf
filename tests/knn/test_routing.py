import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbir.knn.routing import ROUTED_METRIC_NAMES, ProbeRule, Router

CENTROIDS = np.arange(6, dtype=np.float32)[:, None]  # cluster i is at coordinate i


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.integers(0, 9), min_size=6, max_size=6).filter(any).map(np.array),
    st.integers(1, 6),
    st.integers(0, 40),
)
def test_route_adds_clusters_until_min_row_count(cluster_sizes, probe_count, min_row_count):
    queries = np.array([[-1], [2.2], [9]], np.float32)
    routes = Router(CENTROIDS, cluster_sizes).route_queries(
        queries, ProbeRule(probe_count), min_row_count
    )
    for query_index, (query,) in enumerate(queries):
        expected = []
        for cluster in sorted(np.flatnonzero(cluster_sizes), key=lambda index: abs(index - query)):
            if len(expected) < probe_count or cluster_sizes[expected].sum() < min_row_count:
                expected.append(cluster)
        assert routes.clusters[routes.query_indices == query_index].tolist() == expected


def test_filtered_route_counts_only_matching_rows():
    router, matching_counts = Router(CENTROIDS, np.full(6, 10)), np.array([0, 5, 0, 10, 10, 10])
    assert router.route_queries(
        CENTROIDS[:1], ProbeRule(1), 3, matching_counts.take
    ).clusters.tolist() == [
        1,
        3,
        4,
    ]
    assert router.route_queries(
        CENTROIDS[:1], ProbeRule(2), 0, matching_counts.take
    ).clusters.tolist() == [1]


@pytest.mark.parametrize(
    ("query", "rule", "expected"),
    [
        # The four nearest centroids are at 0, 1, 2 and 3, so the reference distance is 1.5.
        (0, ProbeRule(1, 0.0), [0, 1]),
        (0, ProbeRule(1, 1.6), [0, 1, 2, 3]),
        (0, ProbeRule(1, -9.0), [0]),
        (0, ProbeRule(3, -9.0), [0, 1, 2]),
        (0, ProbeRule(1, 0.0, 0.4), [0, 1, 2]),
        (0, ProbeRule(9, 0.0), [0, 1, 2, 3, 4, 5]),
        # Here they are at 0.4, 0.6, 1.4 and 1.6.
        (2.4, ProbeRule(1, 0.5), [2, 3, 1]),
    ],
)
def test_rule_probes_clusters_within_margin_of_reference_distance(query, rule, expected):
    router = Router(CENTROIDS, np.ones(6, np.int64))
    assert router.route_queries(np.float32([[query]]), rule).clusters.tolist() == expected


def test_query_on_another_scale_probes_every_cluster():
    router = Router(CENTROIDS + 9, np.ones(6, np.int64))  # from 9 to 14, a mean radius of 1.5
    routes = router.route_queries(np.float32([[2.9], [3.1], [28], [30]]), ProbeRule(1, -9.0))
    assert np.bincount(routes.query_indices).tolist() == [6, 1, 1, 6]


@pytest.mark.parametrize("metric_name", ROUTED_METRIC_NAMES)
@pytest.mark.parametrize("margin", [-5, 0.01, 0.3])
def test_measured_margins_agree_with_routes(metric_name, margin):
    rng = np.random.default_rng(0)
    centroids, queries = rng.normal(size=(2, 90, 5)).astype("f4")
    queries[:5] *= 0.01
    router = Router(centroids, rng.integers(0, 5, 90), metric_name)
    routes = router.route_queries(queries, ProbeRule(1, margin))
    probed = zip(routes.query_indices.tolist(), routes.clusters.tolist(), strict=True)
    assert (
        sorted(map(list, probed)) == np.argwhere(router.measure_margins(queries) <= margin).tolist()
    )
