"""Compiled kernels for the exact float64 distance between two rows."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cbir.arrays import Doubles
from cbir.jit import compile_kernel, compile_subroutine
from cbir.knn.kernels.vector_ir import FloatVector, create_row_reduction

Matrix = NDArray[Any]
"""Stored float32 vectors, or float64 vectors that a metric has transformed."""

MINKOWSKI, COSINE, INNER_PRODUCT, JACCARD = range(4)  # the distance families

_sum_squared_differences = create_row_reduction(lambda a, b: (a - b) * (a - b))
_sum_absolute_differences = create_row_reduction(lambda a, b: abs(a - b))
sum_products = create_row_reduction(FloatVector.__mul__)
_sum_maxima = create_row_reduction(FloatVector.select_maximum)
compute_max_difference = create_row_reduction(lambda a, b: abs(a - b), FloatVector.select_maximum)


# `_nrt=False` disables reference counting, which a kernel that allocates nothing does not need.
@compile_subroutine(_nrt=False, forceinline=True)
def compute_distance(
    family: int, p: float, a: Matrix, i: int, b: Matrix, j: int, max_distance: float
) -> float:
    """Return the distance from `a[i]` to `b[j]`. Above `max_distance`, it may return infinity."""
    if family == INNER_PRODUCT:
        return 0.0 - float(sum_products(a, i, b, j))
    if family == COSINE:
        return _compute_cosine_distance(a, i, b, j)
    if p == 2:
        return math.sqrt(_sum_squared_differences(a, i, b, j))
    if p == math.inf:
        return float(compute_max_difference(a, i, b, j))
    l1_distance: float = _sum_absolute_differences(a, i, b, j)
    if p == 1 or l1_distance == 0:
        if family == JACCARD and l1_distance > 0:
            return l1_distance / float(_sum_maxima(a, i, b, j))
        return l1_distance
    # Powers are slow, and Hölder's inequality gives a lower bound that prunes most rows.
    if l1_distance * min(a.shape[1] ** (1 / p - 1), 1.0) > max_distance * 1.000001:
        return math.inf
    max_difference, total = compute_max_difference(a, i, b, j), 0.0
    for column in range(a.shape[1]):
        # At most 1, so its power cannot overflow.
        ratio = abs(np.float64(a[i, column]) - b[j, column]) / max_difference
        total += ratio ** int(p) if p == int(p) else ratio**p
    return float(max_difference * total ** (1 / p))


@compile_subroutine(_nrt=False)
def _compute_cosine_distance(a: Matrix, i: int, b: Matrix, j: int) -> float:
    """A zero row is at distance 0 from another zero row, and at distance 1 from all others."""
    first_square, second_square = sum_products(a, i, a, i), sum_products(b, j, b, j)
    if first_square == 0 or second_square == 0:
        return 0.0 if first_square == second_square else 1.0
    cosine: float = sum_products(a, i, b, j) / math.sqrt(first_square * second_square)
    return min(max(1 - cosine, 0.0), 2.0)


@compile_subroutine(_nrt=False, forceinline=True)
def compute_euclidean_radius(
    family: int, p: float, dimension: int, max_distance: float, norm: float, query_scale: float
) -> float:
    """Return a Euclidean radius that contains every row within `max_distance` in the metric.

    For `COSINE` and `INNER_PRODUCT` it applies on the sphere of radius `norm` that `codes` maps
    the rows to, and to the query times `query_scale`.
    """
    if family == JACCARD or max_distance == math.inf:
        return math.inf
    if family != MINKOWSKI:
        half_square = max_distance if family == COSINE else norm * norm + query_scale * max_distance
        return math.sqrt(2 * half_square + (dimension + 16) * 1e-15 * norm * norm)
    return max_distance * math.pow(dimension, 0.5 - 1 / p) if p > 2 else max_distance


@compile_kernel(_nrt=False)
def fill_distances(family: int, p: float, query: Matrix, rows: Matrix, distances: Doubles) -> None:
    """Write the distance from `query[0]` to each of `rows` to `distances`."""
    for row in range(len(rows)):
        distances[row] = compute_distance(family, p, query, 0, rows, row, math.inf)
