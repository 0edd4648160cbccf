"""Measure the margins at which routing reaches each recall, and look them up for a search.

The margins are measured on several kinds of query, most of them unlike the indexed vectors, and
the largest is kept. That is what makes a recall hold for queries from another distribution.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from math import ceil, log1p, sqrt

import numpy as np

from cbir.arrays import Doubles, Floats, Ints
from cbir.knn.metrics import create_metric
from cbir.knn.routing import REFERENCE_COUNT, ProbeRule, Router, TextRouter
from cbir.knn.scan import ScanPartition, find_nearest_rows

DEFAULT_RECALL = 0.95
CALIBRATED_RECALLS = (0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999)
CALIBRATED_K_VALUES = (20, 100)
INDEXED_KIND_COUNT = 2

_QUERIES_PER_KIND = 100
_TEXT_RESIDUAL_WEIGHT = 0.2
# Real captions needed up to this multiple of the generated texts' margins, on unrelated photos.
_TEXT_MARGIN_FACTOR = 1.1
# Above the calibrated k, neighbours may lie in groups of rows that no margin was measured on.
_MIN_ROWS_PER_NEIGHBOUR = 30
_UNCALIBRATED_RELATIVE_MARGIN = 0.3

type MarginTable = dict[str, list[float]]  # k → the margin for each of `CALIBRATED_RECALLS`


@dataclass(frozen=True)
class Calibration:
    probe_counts: dict[str, int]  # k → the mean probe count of indexed vectors, by default
    margins: dict[str, MarginTable]  # by metric; empty if a release of format 1 built the model

    def get_probe_rule(self, metric_name: str, k: int, recall: float) -> ProbeRule | None:
        """Return a rule that finds `recall` of the `k` nearest, or None to scan every cluster."""
        max_k = CALIBRATED_K_VALUES[-1]
        key, excess = (
            str(min(each for each in CALIBRATED_K_VALUES if each >= min(k, max_k))),
            k / max_k,
        )
        probe_count = ceil(self.probe_counts[key] * sqrt(max(excess, 1)))
        # More neighbours lie farther away, as do the centroids that set the reference distance.
        reference_count = ceil(REFERENCE_COUNT * max(excess, 1))
        if not self.margins and metric_name == "euclidean" and recall <= DEFAULT_RECALL:
            return ProbeRule(probe_count, 0.0, _UNCALIBRATED_RELATIVE_MARGIN, reference_count)
        if metric_name not in self.margins or recall > CALIBRATED_RECALLS[-1]:
            return None
        margin = _interpolate_margin(self.margins[metric_name][key], recall)
        return ProbeRule(probe_count if excess > 1 else 1, margin, 0.0, reference_count)


def iterate_depths() -> Iterator[int]:
    """Yield each k that searches are routed for: 20, 100, 250, 500, 1000, 2500 and so on."""
    yield from CALIBRATED_K_VALUES
    yield from (factor * 10**exponent for exponent in count(1) for factor in (25, 50, 100))


def get_min_row_count(k: int) -> int:
    """Return the number of rows that a search for `k` neighbours scans at least."""
    return k if k <= CALIBRATED_K_VALUES[-1] else _MIN_ROWS_PER_NEIGHBOUR * k


def generate_queries(sample: Floats, centroids: Floats) -> Floats:
    """Return (kind, query, column) queries, given a shuffled `sample` of the indexed vectors.

    The first `INDEXED_KIND_COUNT` kinds are rows of `sample`: random ones, and those that
    `centroids` fit worst, such as a new subject that an update added.
    """
    rng, starts = np.random.default_rng(0), count(0, _QUERIES_PER_KIND)
    shape = _QUERIES_PER_KIND, sample.shape[1]
    mean, stds = sample.mean(0, np.float64), sample.std(0, np.float64)

    def draw_rows() -> Doubles:
        """Consecutive rows give similar queries, and so similar margins, after a small update."""
        return sample.take(next(starts) + np.arange(shape[0]), 0, mode="wrap").astype(np.float64)

    def draw_noise(squared_norm: float) -> Doubles:
        return rng.normal(scale=sqrt(squared_norm / shape[1]), size=shape)

    variance = float(np.square(stds).sum())
    kinds = [
        draw_rows(),
        sample.take(np.resize(_rank_outliers(sample, mean, centroids), shape[0]), 0),
        draw_rows() + draw_noise(variance),
        draw_rows() + draw_noise(9 * variance),
        draw_rows() + stds * rng.choice([-1, 1], (shape[0], 1)),
        (draw_rows() + draw_rows()) / 2,
        0.3 * draw_rows(),
        3 * draw_rows(),
        mean + stds * rng.normal(size=shape),
        draw_noise(variance + float(np.square(mean).sum())),
    ]
    limit = np.finfo(np.float32).max
    return np.asarray(np.clip(np.array(kinds), -limit, limit), np.float32)


def generate_text_queries(sample: Floats, centroids: Floats) -> Floats:
    """Return (kind, query, column) unit vectors that stand in for texts, with no text tower.

    The hardest text to route describes nothing in the index, and acts as a random direction. The
    second kind adds a row's offset from its centroid, about which the centroids say nothing.
    """
    rows = sample.take(np.arange(_QUERIES_PER_KIND), 0, mode="wrap")
    residuals = rows - centroids[_find_nearest_centroids(rows, centroids)[0]]
    noise = _normalize_rows(np.random.default_rng(0).normal(size=(2, *rows.shape)))
    noise[1] += _TEXT_RESIDUAL_WEIGHT * _normalize_rows(residuals)
    return _normalize_rows(noise).astype(np.float32)


def _find_nearest_centroids(rows: Floats, centroids: Floats) -> tuple[Ints, Doubles]:
    partition = ScanPartition(centroids, np.arange(len(centroids)), create_metric("euclidean"))
    clusters, distances = find_nearest_rows(rows, partition, 1)
    return clusters[:, 0], distances[:, 0]


def _normalize_rows(vectors: Floats | Doubles) -> Doubles:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-30))


def _rank_outliers(sample: Floats, mean: Doubles, centroids: Floats) -> Ints:
    """Return the rows of `sample` by descending distance to a centroid, relative to `mean`'s."""
    centroid_distances = _find_nearest_centroids(sample, centroids)[1]
    mean_distances = np.linalg.norm(sample - mean, axis=1)
    return np.argsort(-np.arctan2(centroid_distances, mean_distances), kind="stable")


def calibrate_routing(
    centroids: Floats, cluster_sizes: Ints, queries: Floats, neighbour_clusters: Mapping[str, Ints]
) -> Calibration:
    """Return the calibration for `queries` from `generate_queries`.

    `neighbour_clusters[metric][kind, query]` has the cluster of each true neighbour, nearest first.
    """
    routers = {name: Router(centroids, cluster_sizes, name) for name in neighbour_clusters}
    margins = {
        name: _calibrate_margins(routers[name], queries, clusters)
        for name, clusters in neighbour_clusters.items()
    }
    probe_counts = {}
    for k, by_recall in margins["euclidean"].items():
        rule = ProbeRule(1, _interpolate_margin(by_recall, DEFAULT_RECALL))
        routes = routers["euclidean"].route_queries(queries[0], rule)
        probe_counts[k] = ceil(len(routes.clusters) / len(queries[0]))
    return Calibration(probe_counts, margins)


def calibrate_text_routing(
    centroids: Floats, cluster_sizes: Ints, queries: Floats, neighbour_clusters: Ints
) -> MarginTable:
    """As `calibrate_routing`, for `queries` from `generate_text_queries`."""
    table = _calibrate_margins(TextRouter(centroids, cluster_sizes), queries, neighbour_clusters)
    return {k: [max(m, _TEXT_MARGIN_FACTOR * m) for m in margins] for k, margins in table.items()}


def _calibrate_margins(router: Router, queries: Floats, neighbour_clusters: Ints) -> MarginTable:
    """Return the margins at which every kind of `queries` reaches each recall."""
    required_margins = [
        np.take_along_axis(router.measure_margins(kind), clusters, 1)
        for kind, clusters in zip(queries, neighbour_clusters, strict=True)
    ]
    table = {}
    for k in CALIBRATED_K_VALUES:
        margins = np.max([_find_margins(kind[:, :k]) for kind in required_margins], axis=0)
        # -∞ means that the nearest cluster is enough. A margin of 0 probes little else.
        table[str(k)] = np.maximum.accumulate(np.nan_to_num(margins, neginf=0)).tolist()
    return table


def _find_margins(required_margins: Doubles) -> Doubles:
    """Return the margins for `CALIBRATED_RECALLS`, given that of each (query, neighbour).

    The mean recall must exceed its target by two standard errors, so that other queries reach it.
    """
    query_count, k = required_margins.shape
    if not k:
        return np.full(len(CALIBRATED_RECALLS), -np.inf)
    # As the margin passes the j-th lowest value of a query, its hit count goes from j - 1 to j.
    sorted_margins = np.sort(required_margins, axis=1).ravel()
    order = sorted_margins.argsort(kind="stable")
    means = np.arange(1, order.size + 1) / order.size
    mean_squares = (2 * (order % k) + 1).cumsum() / (query_count * k * k)
    lower_bounds = means - 2 * np.sqrt((mean_squares - means**2).clip(0) / query_count)
    indices = [np.argmax(lower_bounds > recall + 1e-9) for recall in CALIBRATED_RECALLS]
    return sorted_margins[order[indices]]


def _interpolate_margin(margins: list[float], recall: float) -> float:
    """Margins are close to linear in the logarithm of the miss rate."""
    positions = [-log1p(-each) for each in CALIBRATED_RECALLS]
    return float(np.interp(-log1p(-recall), positions, margins))
