"""Select the clusters that each query probes (IVF's coarse quantiser).

A query probes every cluster whose centroid is within a *margin* of its *reference distance*, the
mean distance of its few nearest centroids. A query deep inside one cluster thus probes few others,
and one that is equally far from many clusters probes them all.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cbir.arrays import Doubles, Floats, Ints
from cbir.knn.metrics import create_metric
from cbir.knn.scan import ScanPartition, find_nearest_rows, find_rows_within

ROUTED_METRIC_NAMES = ("euclidean", "cosine", "inner_product")
TEXT_ROUTING_NAME = "text"
_MAX_SPREAD_SAMPLE_SIZE = 256  # centroids

# Rows that match a filter are unevenly distributed around the query, so a filtered search scans
# this multiple of the unfiltered row count.
FILTER_OVERSCAN_FACTOR = 2
# A query deep inside a cluster needs few probes only if the filter keeps that cluster's rows.
_MIN_FILTERED_PROBE_COUNT = 6

REFERENCE_COUNT = 4  # the nearest centroids whose mean distance is the reference distance
_MAX_RADIUS_MULTIPLE = 10


class Routes(NamedTuple):
    """(query index, cluster) pairs to scan, sorted by query index and then by centroid distance."""

    query_indices: Ints
    clusters: Ints


class ProbeRule(NamedTuple):
    """Probe the `count` nearest clusters, and all within the margin if there is one.

    The margin is `margin` plus `relative_margin` times the reference distance.
    """

    count: int  # type: ignore[assignment]
    margin: float | None = None
    relative_margin: float = 0.0
    reference_count: int = REFERENCE_COUNT


class Router:
    """Ranks non-empty clusters by the distance to their centroids in `metric_name`."""

    def __init__(
        self, centroids: Floats, cluster_sizes: Ints, metric_name: str = "euclidean"
    ) -> None:
        self.cluster_sizes = cluster_sizes
        self._metric_name = metric_name
        clusters = np.flatnonzero(cluster_sizes)
        self._centroids = ScanPartition(centroids[clusters], clusters, create_metric(metric_name))
        self._min_cluster_size = int(cluster_sizes[clusters].min(initial=np.iinfo(np.int64).max))
        self.nbytes = self._centroids.nbytes

    @cached_property
    def _max_distance(self) -> float:
        """The distance to the nearest centroid beyond which a query is out of scale."""
        rows, weights = self._centroids.rows, self.cluster_sizes[self._centroids.addresses]
        mean = np.average(rows, 0, weights).astype(np.float32)
        distances = self._centroids.metric.compute_distances(mean, rows)
        return _MAX_RADIUS_MULTIPLE * float(np.average(distances, weights=weights))

    def find_nearest_clusters(self, vectors: Floats, count: int) -> Ints:
        """Return up to `count` non-empty clusters per row of `vectors`, nearest first."""
        return find_nearest_rows(vectors, self._centroids, count)[0]

    def route_queries(
        self,
        vectors: Floats,
        rule: ProbeRule,
        min_row_count: int = 0,
        count_matching: Callable[[Ints], Ints] | None = None,
    ) -> Routes:
        """Probe the clusters of `rule`, and more until they have `min_row_count` rows.

        With a filter, `count_matching(clusters)` returns the number of matching rows per cluster.
        Only those count toward `min_row_count`, which is raised to `FILTER_OVERSCAN_FACTOR` times
        the rows that an unfiltered query would scan.
        """
        if count_matching and rule.margin is not None:
            rule = rule._replace(count=max(rule.count, _MIN_FILTERED_PROBE_COUNT))
        routes = self._apply_rule(vectors, rule)
        if not count_matching and self._min_cluster_size >= min_row_count:
            return routes
        required_counts = np.full(len(vectors), min_row_count)
        row_counts = self.cluster_sizes[routes.clusters]
        if count_matching:
            if min_row_count:
                unfiltered_counts = np.bincount(routes.query_indices, row_counts).astype(np.int64)
                required_counts = required_counts.clip(FILTER_OVERSCAN_FACTOR * unfiltered_counts)
            row_counts = count_matching(routes.clusters)
        needs_more = np.bincount(routes.query_indices, row_counts) < required_counts
        is_final = (row_counts > 0) & ~needs_more[routes.query_indices]
        parts = [Routes(routes.query_indices[is_final], routes.clusters[is_final])]
        pending_queries = np.flatnonzero(needs_more)
        cluster_count = 2 * int(np.bincount(routes.query_indices)[needs_more].min(initial=1 << 30))
        while len(pending_queries):
            clusters = self.find_nearest_clusters(vectors[pending_queries], cluster_count)
            row_counts = (count_matching or self.cluster_sizes.take)(clusters)
            cumulative_counts, required = row_counts.cumsum(1), required_counts[pending_queries]
            is_complete = cumulative_counts[:, -1] >= required
            is_complete |= cluster_count >= len(self._centroids)
            is_probed = (cumulative_counts - row_counts < required[:, None]) & (row_counts > 0)
            indices, ranks = np.nonzero(is_probed & is_complete[:, None])
            parts.append(Routes(pending_queries[indices], clusters[indices, ranks]))
            pending_queries, cluster_count = pending_queries[~is_complete], 2 * cluster_count
        routes = concatenate_routes(parts)
        order = np.argsort(routes.query_indices, kind="stable")
        return Routes(routes.query_indices[order], routes.clusters[order])

    def measure_margins(self, vectors: Floats) -> Doubles:
        """Return the smallest margin at which each of `vectors` probes each non-empty cluster."""
        vectors = self._prepare_queries(vectors)
        clusters, distances = find_nearest_rows(vectors, self._centroids, len(self._centroids))
        distances = self._to_linear(distances)
        sorted_margins = distances - distances[:, :REFERENCE_COUNT].mean(1, keepdims=True)
        sorted_margins[:, 0] = -np.inf
        sorted_margins[self._is_out_of_scale(vectors, distances[:, 0])] = -np.inf
        margins = np.full((len(vectors), len(self.cluster_sizes)), np.inf)
        np.put_along_axis(margins, clusters, sorted_margins, 1)
        return margins

    def _apply_rule(self, vectors: Floats, rule: ProbeRule) -> Routes:
        if rule.margin is None:
            clusters = self.find_nearest_clusters(vectors, rule.count)
            return Routes(np.arange(len(vectors)).repeat(clusters.shape[1]), clusters.ravel())
        vectors = self._prepare_queries(vectors)
        nearest_count = max(rule.count, rule.reference_count)
        distances = find_nearest_rows(vectors, self._centroids, nearest_count)[1]
        references = self._to_linear(distances[:, : rule.reference_count])
        radii = references.sum(1) * ((1 + rule.relative_margin) / references.shape[1]) + rule.margin
        radii = np.maximum(
            self._from_linear(radii), distances[:, min(rule.count, distances.shape[1]) - 1]
        )
        radii[self._is_out_of_scale(vectors, distances[:, 0])] = np.inf
        candidates = find_rows_within(vectors, self._centroids, radii)
        return Routes(candidates.query_indices, candidates.addresses)

    def _is_out_of_scale(self, vectors: Floats, nearest_distances: Doubles) -> NDArray[np.bool_]:
        """Return a mask of the `vectors` that are on another scale than the indexed ones.

        They are far nearer to the origin than to any centroid, or far outside all the centroids.
        They probe every cluster: their neighbours are the shortest or the longest rows, which
        centroids do not predict.
        """
        if self._metric_name != "euclidean":
            return np.zeros(len(vectors), bool)
        is_near_origin = 4 * _compute_squared_norms(vectors) < nearest_distances * nearest_distances
        return is_near_origin | (nearest_distances > self._max_distance)

    def _prepare_queries(self, vectors: Floats) -> Floats:
        """The order by inner product does not depend on the query's norm, so no margin may."""
        if self._metric_name != "inner_product":
            return vectors
        norms = np.sqrt(_compute_squared_norms(vectors))[:, None]
        return (vectors / np.where(norms, norms, 1)).astype(np.float32)

    def _to_linear(self, distances: Doubles) -> Doubles:
        """A cosine distance is half of a squared chord, and margins apply to the chord."""
        return np.sqrt(2 * distances) if self._metric_name == "cosine" else distances

    def _from_linear(self, distances: Doubles) -> Doubles:
        return distances.clip(0) ** 2 / 2 if self._metric_name == "cosine" else distances


class TextRouter(Router):
    """Routes texts by inner product, which for a centroid is the mean score of its cluster.

    A text is nearly equidistant from all images, and its scores vary over a range of its own. A
    margin is therefore in standard deviations of the query's scores for the centroids.
    """

    def __init__(self, centroids: Floats, cluster_sizes: Ints) -> None:
        super().__init__(centroids, cluster_sizes, "inner_product")
        sample = centroids[:: -(-len(centroids) // _MAX_SPREAD_SAMPLE_SIZE)].astype(np.float64)
        self._deviations = (sample - sample.mean(0)) / np.sqrt(len(sample))
        self.nbytes += self._deviations.nbytes

    def _prepare_queries(self, vectors: Floats) -> Floats:
        stds = np.linalg.norm(vectors @ self._deviations.T, axis=1, keepdims=True)
        return np.asarray(vectors / np.where(stds, stds, 1), np.float32)


def create_router(centroids: Floats, cluster_sizes: Ints, routing_name: str) -> Router:
    """`routing_name` is `TEXT_ROUTING_NAME` or one of `ROUTED_METRIC_NAMES`."""
    if routing_name == TEXT_ROUTING_NAME:
        return TextRouter(centroids, cluster_sizes)
    return Router(centroids, cluster_sizes, routing_name)


def _compute_squared_norms(vectors: Floats) -> Doubles:
    return np.asarray(np.add.reduce(np.square(vectors, dtype=np.float64), axis=1))


def concatenate_routes(parts: list[Routes]) -> Routes:
    return Routes(*map(np.concatenate, zip(*parts, strict=True)))
