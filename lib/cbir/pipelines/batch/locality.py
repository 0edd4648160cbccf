"""Order clusters so that those that one query probes tend to be adjacent."""

import numpy as np

from cbir.arrays import Doubles, Floats, Ints

_MAX_DEPTH = 8
_MIN_SPLIT_COUNT = 8
_POWER_ITERATIONS = 8


def order_clusters(centroids: Floats, weights: Doubles, depth: int = 0) -> Ints:
    """Return the indices of `centroids` in the leaf order of a principal-axis tree.

    Each node is split at the median of `weights`, which are positive.
    """
    if len(centroids) < _MIN_SPLIT_COUNT or depth == _MAX_DEPTH:
        return np.arange(len(centroids))
    order = np.argsort(_project_on_principal_axis(centroids), kind="stable")
    midpoints = weights[order].cumsum() - weights[order] / 2
    halves = np.split(order, [np.searchsorted(midpoints, weights.sum() / 2)])
    return np.concatenate(
        [half[order_clusters(centroids[half], weights[half], depth + 1)] for half in halves]
    )


def _project_on_principal_axis(points: Floats) -> Doubles:
    """Approximate the axis by power iteration, which costs far less than a decomposition."""
    centred = points - points.mean(axis=0, dtype=np.float64)
    projections: Doubles = centred @ centred[0]
    for _ in range(_POWER_ITERATIONS):
        projections = centred @ (projections / (np.abs(projections).max() or 1) @ centred)
    return projections
