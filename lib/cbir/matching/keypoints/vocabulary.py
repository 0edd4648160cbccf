"""Quantise codes in two levels: to a cluster, and to a visual word of that cluster.

Only a code's first word counts, so a keypoint and its mirror image are quantised alike. A centroid
is stored as a code too: the signs of its 64 coordinates, and a mask of the larger half, which weigh
three times as much. A distance is then two bit counts, and exact on any machine.
"""

from math import sqrt

import numpy as np

from cbir.arrays import Floats, Ints
from cbir.jit import compile_kernel
from cbir.matching.keypoints.codes import WORD_BIT_COUNT, Codes, count_bits, pack_bits

POSTINGS_PER_WORD = 400

_POINTS_PER_WORD = 64  # in training
_ITERATION_COUNT = 8


def choose_cluster_count(posting_count: int) -> int:
    """Return as many clusters as each has words, which minimises the centroids to compare."""
    return max(round(sqrt(posting_count / POSTINGS_PER_WORD)), 1)


def unpack_points(codes: Codes) -> Floats:
    """Return the bits that are quantised, as coordinates of -1 and 1."""
    bits = np.unpackbits(codes[:, :1].copy().view(np.uint8), axis=1)
    return bits.astype(np.float32) * 2 - 1


def pack_centroids(centroids: Floats) -> Codes:
    ranks = np.argsort(abs(centroids), axis=1, kind="stable").argsort(axis=1)
    return pack_bits(np.hstack([centroids > 0, ranks >= WORD_BIT_COUNT // 2]))


def find_nearest_centroids(codes: Codes, centroids: Codes, count: int) -> Ints:
    """Return up to `count` indices of `centroids` for each code, nearest first."""
    nearest = np.empty((len(codes), min(count, len(centroids))), np.int64)
    _fill_nearest(codes, centroids.T.copy(), np.empty(len(centroids), np.int32), nearest)
    return nearest


def train_words(codes: Codes) -> Codes:
    """Return the words of a cluster's `codes`, by Lloyd's algorithm under the stored distance."""
    word_count = max(len(codes) // POSTINGS_PER_WORD, 1)
    sample_size = min(len(codes), _POINTS_PER_WORD * word_count)
    sample = codes[np.random.default_rng(0).choice(len(codes), sample_size, replace=False)]
    points = unpack_points(sample)
    words = pack_centroids(points[:word_count])
    for _ in range(_ITERATION_COUNT):
        assignments = find_nearest_centroids(sample, words, 1)[:, 0]
        order = assignments.argsort(kind="stable")
        indices, starts = np.unique(assignments[order], return_index=True)
        words[indices] = pack_centroids(np.add.reduceat(points[order], starts))
    return words


@compile_kernel(_nrt=False)
def _fill_nearest(codes: Codes, planes: Codes, scores: np.ndarray, nearest: Ints) -> None:
    """`planes` has the centroids' signs and masks. A score is a distance, then an index."""
    signs, masks = planes[0], planes[1]
    for row in range(len(codes)):
        bits = codes[row, 0]
        for index in range(len(signs)):
            flips = bits ^ signs[index]
            scores[index] = (count_bits(flips) + 2 * count_bits(flips & masks[index])) << 23 | index
        for rank in range(nearest.shape[1]):
            best = np.int32(2**31 - 1)
            for index in range(len(scores)):
                best = min(best, scores[index])
            nearest[row, rank] = best & (1 << 23) - 1
            scores[nearest[row, rank]] = 2**31 - 1
