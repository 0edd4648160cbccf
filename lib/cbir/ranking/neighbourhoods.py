"""The nearest neighbours of a batch of images, as padded arrays that have no exact copies."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cbir.arrays import Doubles, Floats, Ints

NEIGHBOUR_COUNT = 64


@dataclass(frozen=True, eq=False)
class Neighbourhoods:
    """Row `i` has the neighbours of image `i`, nearest first, and then padding."""

    centres: Doubles  # (n, dimension): the images' own vectors
    vectors: Doubles  # (n, k, dimension)
    distances: Doubles  # (n, k)
    hit_indices: Ints  # (n, k): the index of each neighbour among the hits
    is_valid: NDArray[np.bool_]  # (n, k): false for padding

    @classmethod
    def from_hits(
        cls, centres: Floats, query_indices: Ints, vectors: Floats, distances: Doubles
    ) -> Neighbourhoods:
        """Group hits, which are sorted by `query_indices` into `centres`, and then by distance.

        A hit is dropped if its vector equals its query's, or that of the previous hit.
        """
        is_dropped = (vectors == centres[query_indices]).all(1)
        is_dropped[1:] |= (vectors[1:] == vectors[:-1]).all(1) & (np.diff(query_indices) == 0)
        retained = np.flatnonzero(~is_dropped)
        rows = query_indices[retained]
        ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
        is_near = ranks < NEIGHBOUR_COUNT
        hit_indices = np.full((len(centres), NEIGHBOUR_COUNT), -1)
        hit_indices[rows[is_near], ranks[is_near]] = retained[is_near]
        return cls(
            centres.astype(np.float64),
            vectors[hit_indices].astype(np.float64),
            distances[hit_indices],
            hit_indices,
            hit_indices >= 0,
        )


def average_rows(values: Doubles, mask: NDArray[np.bool_]) -> Doubles:
    """Return the mean of each row of `values` where `mask` is true, or NaN if it never is."""
    with np.errstate(invalid="ignore"):
        return np.asarray(values.sum(1, where=mask) / mask.sum(1))
