"""Link the images that may be copies, with a number of thumbnail checks linear in their count."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cbir.arrays import Floats, Ints, Pixels
from cbir.knn.metrics import create_metric
from cbir.knn.scan import ScanPartition, find_nearest_rows
from cbir.matching.nomination import may_be_copies

_NEIGHBOUR_COUNT = 5  # checked per image in its own cluster
_PROBE_NEIGHBOUR_COUNT = 2  # checked per image in each other cluster that it probes
_PAIR_BATCH_SIZE = 4096


@dataclass(frozen=True)
class ImageSignatures:
    """One row per image: a vector for the neighbour search, and a thumbnail for nomination."""

    vectors: Floats
    thumbnails: Pixels

    @classmethod
    def from_thumbnails(cls, thumbnails: Pixels) -> ImageSignatures:
        """Use the mean colours of a 4 × 4 grid over each of `thumbnails` as its vector."""
        image_count, side = thumbnails.shape[:2]
        blocks = thumbnails.reshape(image_count, 4, side // 4, 4, side // 4, 3)
        return cls(blocks.mean((2, 4), np.float32).reshape(image_count, -1), thumbnails)

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, indices: Ints) -> ImageSignatures:
        return ImageSignatures(self.vectors[indices], self.thumbnails[indices])


def nominate_pairs(
    first: ImageSignatures, first_indices: Ints, second: ImageSignatures, second_indices: Ints
) -> NDArray[np.bool_]:
    """Return a mask of the pairs of `first_indices` and `second_indices` that may be copies."""
    is_nominated = np.zeros(len(first_indices), bool)
    for start in range(0, len(first_indices), _PAIR_BATCH_SIZE):
        batch = slice(start, start + _PAIR_BATCH_SIZE)
        i, j = first_indices[batch], second_indices[batch]
        is_nominated[batch] = may_be_copies(first.thumbnails[i], second.thumbnails[j])
    return is_nominated


def find_connected_components(node_count: int, sources: Ints, targets: Ints) -> Ints:
    """Return the lowest node of each node's component. Edges join `sources` and `targets`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    weights = np.ones(len(sources), bool)
    graph = coo_array((weights, (sources, targets)), shape=(node_count, node_count))
    labels = connected_components(graph, directed=False)[1]
    return np.asarray(np.unique(labels, return_index=True)[1][labels], np.int64)


def link_copies(signatures: ImageSignatures) -> Ints:
    """Return the root of each of `signatures`: the lowest index in its component of copies.

    Each round searches the roots only, so a large component cannot fill the neighbour lists and
    hide another copy.
    """
    image_count = len(signatures)
    roots = indices = np.arange(image_count)
    checked_pairs = np.empty(0, np.int64)

    def merge_copies(first: Ints, second: Ints) -> None:
        nonlocal roots, checked_pairs
        pairs = np.minimum(first, second) * image_count + np.maximum(first, second)
        pairs = np.setdiff1d(pairs[roots[first] != roots[second]], checked_pairs)
        checked_pairs = np.concatenate([checked_pairs, pairs])
        first, second = np.divmod(pairs, image_count)
        if (is_nominated := nominate_pairs(signatures, first, signatures, second)).any():
            edges = np.append(indices, first[is_nominated]), np.append(roots, second[is_nominated])
            roots = find_connected_components(image_count, *edges)

    # Copies are adjacent along any axis. Merge them first, or the scan would be quadratic.
    order = np.argsort(signatures.vectors[:, 0], kind="stable")
    merge_copies(order[:-1], order[1:])
    searched_count = 0
    while len(unique_roots := np.unique(roots)) != searched_count:
        searched_count, vectors = len(unique_roots), signatures.vectors[unique_roots]
        for neighbours in _find_neighbours(vectors, vectors, _NEIGHBOUR_COUNT + 1).T:
            merge_copies(unique_roots, unique_roots[neighbours])
    return roots


def match_signatures(queries: ImageSignatures, candidates: ImageSignatures) -> tuple[Ints, Ints]:
    """Return the index pairs of `queries` and their nearest `candidates` that may be copies."""
    neighbours = _find_neighbours(queries.vectors, candidates.vectors, _PROBE_NEIGHBOUR_COUNT)
    query_indices = np.arange(len(queries)).repeat(neighbours.shape[1])
    candidate_indices = neighbours.ravel()
    is_nominated = nominate_pairs(queries, query_indices, candidates, candidate_indices)
    return query_indices[is_nominated], candidate_indices[is_nominated]


def _find_neighbours(queries: Floats, vectors: Floats, neighbour_count: int) -> Ints:
    partition = ScanPartition(vectors, np.arange(len(vectors)), create_metric("euclidean"))
    return find_nearest_rows(queries, partition, neighbour_count)[0]
