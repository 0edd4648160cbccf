import numpy as np
import pytest
from sklearn.cluster import KMeans

from cbir.knn.calibration import (
    CALIBRATED_RECALLS,
    Calibration,
    calibrate_routing,
    calibrate_text_routing,
    generate_text_queries,
)
from cbir.knn.routing import ProbeRule, TextRouter

CENTROIDS = np.arange(8, dtype=np.float32)[:, None]  # for a query at 0, cluster i needs i - 1.5
MARGINS = {"20": [1, 2, 3, 4, 5, 6, 7, 8], "100": [3, 4, 5, 6, 7, 8, 9, 10]}
CALIBRATION = Calibration({"20": 3, "100": 7}, {"euclidean": MARGINS})


def calibrate_at_origin(*kinds):
    """Return the margin by recall for k = 20, given each kind's (query, neighbour) clusters."""
    clusters = np.array(kinds)
    queries = np.zeros((*clusters.shape[:2], 1), np.float32)
    calibration = calibrate_routing(CENTROIDS, np.ones(8, int), queries, {"euclidean": clusters})
    return dict(zip(CALIBRATED_RECALLS, calibration.margins["euclidean"]["20"], strict=True))


def test_margin_is_the_smallest_that_exceeds_the_recall():
    margins = calibrate_at_origin([[2] * 15 + [3, 3, 4, 4, 7]] * 9)
    assert [margins[recall] for recall in (0.5, 0.8, 0.9, 0.98)] == [0.5, 1.5, 2.5, 5.5]


def test_recall_must_exceed_its_target_by_two_standard_errors():
    # Cluster 2 alone gives a mean recall of 0.96, with a standard error of 0.04.
    margins = calibrate_at_origin([[2]] * 24 + [[5]])
    assert (margins[0.8], margins[0.9]) == (0.5, 3.5)


def test_hardest_kind_of_query_sets_the_margin():
    assert calibrate_at_origin([[2]] * 5, [[6]] * 5, [[0]] * 5)[0.95] == 4.5


@pytest.mark.parametrize(
    ("k", "recall", "expected"),
    [
        (1, 0.95, (1, 4, 0, 4)),
        (21, 0.95, (1, 6, 0, 4)),
        (20, 1 - 0.02**0.5, (1, 2.5, 0, 4)),  # the geometric mean of the miss rates 0.2 and 0.1
        (2500, 0.95, (35, 6, 0, 100)),
    ],
)
def test_rule_is_interpolated_in_recall_and_extrapolated_in_k(k, recall, expected):
    assert CALIBRATION.get_probe_rule("euclidean", k, recall) == pytest.approx(expected)


def test_every_cluster_is_scanned_where_nothing_was_measured():
    format_1 = Calibration({"20": 3, "100": 7}, {})
    assert format_1.get_probe_rule("euclidean", 20, 0.95) == ProbeRule(3, 0, 0.3)
    assert format_1.get_probe_rule("euclidean", 20, 0.99) is None
    assert format_1.get_probe_rule("cosine", 20, 0.95) is None
    assert CALIBRATION.get_probe_rule("manhattan", 20, 0.95) is None
    assert CALIBRATION.get_probe_rule("euclidean", 20, 1) is None


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("relevance", [0, 0.3, 1])
def test_text_margin_holds_across_a_modality_gap(seed, relevance):
    rng, dimension_count = np.random.default_rng(seed), 48
    image_offset, text_offset = 2 * np.sqrt(dimension_count) * np.eye(2, dimension_count)
    contents = rng.normal(size=(30, dimension_count)).repeat(100, 0)
    contents = rng.permutation(contents + 0.6 * rng.normal(size=contents.shape))
    vectors = (contents + image_offset).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    texts = relevance * contents[:200] + rng.normal(size=(200, dimension_count)) + text_offset
    model = KMeans(55, n_init=1, random_state=seed).fit(vectors)
    centroids, cluster_sizes = model.cluster_centers_, np.bincount(model.labels_)

    def find_neighbour_clusters(queries):
        return model.labels_[np.argsort(-queries @ vectors.T)[..., :100]]

    queries = generate_text_queries(vectors, centroids)
    table = calibrate_text_routing(
        centroids, cluster_sizes, queries, find_neighbour_clusters(queries)
    )
    rule = Calibration({"20": 1}, {"text": table}).get_probe_rule("text", 20, 0.95)
    routes = TextRouter(centroids, cluster_sizes).route_queries(texts.astype(np.float32), rule)
    is_probed = np.zeros((len(texts), len(centroids)), bool)
    is_probed[routes] = True
    assert np.take_along_axis(is_probed, find_neighbour_clusters(texts)[:, :20], 1).mean() >= 0.95
    assert is_probed.mean() < 0.5
