"""The distance metrics of a search.

A metric is an optional row transform followed by a distance family from `kernels.distances`. Each
row is transformed independently, so a distance does not depend on the other rows of a batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cbir.arrays import Doubles, Floats, Ints
from cbir.errors import UsageError
from cbir.jit import compile_kernel
from cbir.knn.kernels.distances import (
    COSINE,
    INNER_PRODUCT,
    JACCARD,
    MINKOWSKI,
    Matrix,
    fill_distances,
)

MIN_MINKOWSKI_P = 0.1  # far below this, the distance overflows
_MIN_RELATIVE_VARIANCE = 1e-12  # relative to the largest; float32 rounding contributes about 1e-14

type RowTransform = Callable[[Doubles, Metric], Doubles]


@dataclass(frozen=True, eq=False)
class Metric:
    name: str
    family: int  # MINKOWSKI, COSINE, INNER_PRODUCT or JACCARD
    p: float
    transform: RowTransform | None
    covariance: Doubles | None

    def compute_distances(self, query: Floats, vectors: Floats) -> Doubles:
        """Return the distance from the vector `query` to each row of `vectors`."""
        query_row, rows = self.prepare_rows(np.reshape(query, (1, -1))), self.prepare_rows(vectors)
        check_dimensions(query_row, rows)
        distances = np.empty(len(rows))
        fill_distances(self.family, self.p, query_row, rows, distances)
        return distances

    def prepare_rows(self, vectors: Floats) -> Matrix:
        """Return `vectors` as kernel input: transformed, C-contiguous and read-only."""
        rows: Matrix = np.ascontiguousarray(vectors, np.float32)
        if self.transform:
            rows = self.transform(rows.astype(np.float64), self)
        return to_read_only(rows)

    @cached_property
    def inverse_stds(self) -> Doubles:
        """The reciprocal of each column's standard deviation, or 0 for a constant column."""
        if self.covariance is None:
            raise UsageError(f"metric {self.name!r} requires the index's `covariance`")
        variances = np.diag(self.covariance)
        return 1 / np.sqrt(np.where(variances > 0, variances, np.inf))

    @cached_property
    def whitening_matrix(self) -> Doubles:
        """The matrix that decorrelates standardised rows and maps zero-variance directions to 0."""
        correlations = np.outer(self.inverse_stds, self.inverse_stds) * np.asarray(self.covariance)
        variances, eigenvectors = np.linalg.eigh(correlations)
        has_variance = variances > _MIN_RELATIVE_VARIANCE * variances.max()
        stds = np.sqrt(np.where(has_variance, variances, np.inf))
        return np.ascontiguousarray(eigenvectors / stds)


def create_metric(name: str, *, p: float = 3.0, covariance: Doubles | None = None) -> Metric:
    """Create the metric `name`. minkowski uses `p`; seuclidean and mahalanobis use `covariance`."""
    key = name.lower()
    if key not in _METRIC_DEFINITIONS:
        raise UsageError(f"unknown metric {name!r}: expected one of {', '.join(METRIC_NAMES)}")
    transform, family, fixed_p = _METRIC_DEFINITIONS[key]
    if fixed_p is None and not p >= MIN_MINKOWSKI_P:
        raise UsageError(f"metric 'minkowski' requires a p of at least {MIN_MINKOWSKI_P}, got {p}")
    canonical_name = "chebyshev" if key == "chessboard" else key
    return Metric(canonical_name, family, float(fixed_p or p), transform, covariance)


def check_dimensions(queries: Matrix, rows: Matrix) -> None:
    """Raise `UsageError` if the dimensions differ, because the kernels have no bounds checks."""
    if queries.shape[1] != rows.shape[1]:
        raise UsageError(f"`queries` has dimension {queries.shape[1]}, expected {rows.shape[1]}")


def to_read_only(array: Matrix) -> Matrix:
    """Return a read-only view, like Arrow's, so that Numba compiles one signature per kernel."""
    view = array.view()
    view.setflags(write=False)
    return view


def _centre_rows(rows: Doubles, metric: Metric) -> Doubles:
    return rows - rows.mean(1, keepdims=True)


def _centre_ranks(rows: Doubles, metric: Metric) -> Doubles:
    ranks = np.empty_like(rows)
    _fill_ranks(rows, rows.argsort(1), ranks)
    return _centre_rows(ranks, metric)


def _standardise_rows(rows: Doubles, metric: Metric) -> Doubles:
    return rows * metric.inverse_stds


def _whiten_rows(rows: Doubles, metric: Metric) -> Doubles:
    whitened_rows = np.zeros_like(rows)
    _multiply_matrices(_standardise_rows(rows, metric), metric.whitening_matrix, whitened_rows)
    return whitened_rows


@compile_kernel()
def _fill_ranks(rows: Doubles, order: Ints, ranks: Doubles) -> None:
    """Rank the values of each row, given its argsort `order`. Ties get their mean rank."""
    dimension = rows.shape[1]
    for row in range(len(rows)):
        start = 0
        for stop in range(1, dimension + 1):
            if stop == dimension or rows[row, order[row, stop]] != rows[row, order[row, start]]:
                for index in range(start, stop):
                    ranks[row, order[row, index]] = (start + stop) / 2
                start = stop


@compile_kernel()
def _multiply_matrices(left: Doubles, right: Doubles, product: Doubles) -> None:
    """Add `left @ right` to `product`. The rounding of BLAS would depend on the batch size."""
    for row in range(len(left)):
        for inner in range(len(right)):
            value = left[row, inner]
            for column in range(right.shape[1]):
                product[row, column] += value * right[inner, column]


# name: (transform, family, p), where a p of None is the argument of `create_metric`
_METRIC_DEFINITIONS: dict[str, tuple[RowTransform | None, int, float | None]] = {
    "euclidean": (None, MINKOWSKI, 2),
    "manhattan": (None, MINKOWSKI, 1),
    "chebyshev": (None, MINKOWSKI, math.inf),
    "chessboard": (None, MINKOWSKI, math.inf),
    "minkowski": (None, MINKOWSKI, None),
    "cosine": (None, COSINE, 2),
    "inner_product": (None, INNER_PRODUCT, 2),
    "correlation": (_centre_rows, COSINE, 2),
    "spearman": (_centre_ranks, COSINE, 2),
    "seuclidean": (_standardise_rows, MINKOWSKI, 2),
    "mahalanobis": (_whiten_rows, MINKOWSKI, 2),
    "jaccard": (None, JACCARD, 1),
}
METRIC_NAMES = tuple(_METRIC_DEFINITIONS)
COVARIANCE_METRIC_NAMES = ("seuclidean", "mahalanobis")
