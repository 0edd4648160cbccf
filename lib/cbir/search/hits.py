"""The ranked rows that a search returns."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cbir.arrays import Doubles, Ints


class Hits(NamedTuple):
    """One row per hit, sorted by query and then by rank."""

    query_indices: Ints
    ranks: Ints
    addresses: Ints
    distances: Doubles

    def take_rows(self, selection: Ints | NDArray[np.bool_]) -> Hits:
        return Hits(*(column[selection] for column in self))  # type: ignore[arg-type]

    def renumber_ranks(self, first_rank: int = 1) -> Hits:
        starts = self.query_indices.searchsorted(self.query_indices)
        return self._replace(ranks=np.arange(len(starts)) - starts + first_rank)


def concatenate_hits(parts: list[Hits]) -> Hits:
    return Hits(*map(np.concatenate, zip(*parts, strict=True)))


def append_new_hits(earlier: Hits, later: Hits, k: int) -> Hits:
    """Extend each query's `earlier` hits to at most `k`, by its `later` hits that they lack."""
    hits = concatenate_hits([earlier, later])
    keys = hits.query_indices.astype(np.int64) * (hits.addresses.max(initial=0) + 1)
    rows = np.sort(np.unique(keys + hits.addresses, return_index=True)[1])
    hits = hits.take_rows(rows[hits.query_indices[rows].argsort(kind="stable")]).renumber_ranks()
    return hits.take_rows(hits.ranks <= k)
