"""The candidate rows of a batch of queries, and top-k selection among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbir.arrays import Doubles, Ints
from cbir.knn.kernels.selection import select_nearest


@dataclass(frozen=True, eq=False)
class Candidates:
    """CSR layout: `offsets[i]:offsets[i + 1]` are the candidates of query `i`, nearest first."""

    offsets: Ints
    addresses: Ints
    distances: Doubles

    @property
    def query_indices(self) -> Ints:
        """The query index of each candidate."""
        return np.arange(len(self.offsets) - 1).repeat(self._counts)

    def take_top_k(self, k: int, read_paths: Callable[[Ints], pa.Array]) -> Candidates:
        """Return at most `k` candidates per query, breaking ties in distance by path."""

        distances = self.distances
        equals_previous = np.zeros(len(distances) + 1, bool)
        np.equal(distances[1:], distances[:-1], out=equals_previous[1:-1])
        equals_previous[self.offsets] = False
        if not np.count_nonzero(equals_previous):
            return self.take_first(k)
        tied_indices = np.flatnonzero(equals_previous[:-1] | equals_previous[1:])
        addresses = self.addresses.copy()
        unique_addresses, inverse = np.unique(addresses[tied_indices], return_inverse=True)
        path_ranks = pc.rank(read_paths(unique_addresses)).to_numpy()[inverse]
        order = np.lexsort((path_ranks, (~equals_previous[tied_indices]).cumsum()))
        addresses[tied_indices] = addresses[tied_indices[order]]
        return Candidates(self.offsets, addresses, distances).take_first(k)

    def take_first(self, k: int) -> Candidates:
        """Return at most `k` candidates per query, in their current order."""
        offsets = np.zeros(len(self.offsets), np.int64)
        counts = np.minimum(self._counts, k)
        np.add.accumulate(counts, out=offsets[1:])
        if offsets[-1] == len(self.addresses):
            return self
        indices = np.arange(offsets[-1]) + (self.offsets - offsets)[:-1].repeat(counts)
        return Candidates(offsets, self.addresses[indices], self.distances[indices])

    @property
    def _counts(self) -> Ints:
        return self.offsets[1:] - self.offsets[:-1]


def select_top_candidates(
    query_indices: Ints, addresses: Ints, distances: Doubles, query_count: int, k: int
) -> Candidates:
    """Select the `k` nearest rows per query and all ties of the k-th. Sort ties by address."""
    return Candidates(*select_nearest(query_indices, addresses, distances, query_count, k))


def merge_candidates(parts: Sequence[Candidates], k: int) -> Candidates:
    """Select the top `k` of `parts`, which have the same queries and no row in common."""
    columns = ((part.query_indices, part.addresses, part.distances) for part in parts)
    query_indices, addresses, distances = map(np.concatenate, zip(*columns, strict=True))
    return select_top_candidates(query_indices, addresses, distances, len(parts[0].offsets) - 1, k)
