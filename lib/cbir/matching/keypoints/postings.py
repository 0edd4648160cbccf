"""The inverted file: for each visual word, the codes and frames of the images that have it."""

from collections.abc import Sequence
from hashlib import shake_128
from math import log10
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cbir.arrays import Ints
from cbir.matching.keypoints.codes import Codes, find_pairs, pack_bits
from cbir.matching.keypoints.features import COLOUR_GRID_SIDE, ImageKeypoints
from cbir.matching.keypoints.frames import PackedFrames
from cbir.matching.keypoints.vocabulary import find_nearest_centroids

POSTINGS_PER_IMAGE = 124  # at most; the other keypoints serve only in verification
SIGNATURE_FRAME = 0

# The words that a keypoint probes in its nearest cluster, in the second nearest, and so on.
_PROBE_COUNTS = np.array([3, 2, 1])
_SIGNATURE_COUNT = 4
_SIGNATURE_STEP = 112  # a difference of 16 levels in every colour flips a bit about every time

# A keypoint of a query, and a cluster to search for it.
PROBE = np.dtype(
    [("code", "<u8", 2), ("keypoint", "<i4"), ("cluster", "<i4"), ("word_count", "u1")]
)
# A keypoint of a query, and a posting whose code is near it.
VOTE = np.dtype(
    [("key", "<i8"), ("keypoint", "<i4"), ("frame", "<u4"), ("distance", "u1"), ("mirrored", "u1")]
)

# From a hash, because NumPy does not promise the same random numbers in every release.
_SIGNATURE_BYTES = np.frombuffer(
    shake_128(b"signature").digest(128 * _SIGNATURE_COUNT * (3 * COLOUR_GRID_SIDE**2 + 1)), np.uint8
).reshape(128 * _SIGNATURE_COUNT, -1)
_SIGNATURE_WEIGHTS = (_SIGNATURE_BYTES[:, 1:] & 1).astype(np.int32) * 2 - 1


class Postings(NamedTuple):
    """The postings of one cluster. Those of word `w` are `offsets[w]:offsets[w + 1]`."""

    offsets: Ints
    codes: Codes
    frames: PackedFrames
    keys: Ints  # identifies the image

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)

    @classmethod
    def group_by_word(cls, word_count: int, word_indices: Ints, *columns: NDArray[Any]) -> Postings:
        """`columns` are the codes, frames and keys. Each word's postings keep their order."""
        order = word_indices.argsort(kind="stable")
        offsets = np.searchsorted(word_indices[order], np.arange(word_count + 1))
        return cls(offsets, *(column.take(order, axis=0) for column in columns))

    @classmethod
    def merge_parts(cls, parts: Sequence[Postings]) -> Postings:
        if len(parts) == 1:
            return parts[0]
        word_count = len(parts[0].offsets) - 1
        word_indices = [np.repeat(np.arange(word_count), np.diff(part.offsets)) for part in parts]
        columns = map(np.concatenate, list(zip(*parts, strict=True))[1:])
        return cls.group_by_word(word_count, np.concatenate(word_indices), *columns)


def list_terms(image: ImageKeypoints, max_count: int | None = None) -> tuple[Codes, PackedFrames]:
    """Return the codes and frames that `image` is posted under, or searches for.

    The first are signatures: hashes of its colour grid that change little if the colours do. They
    nominate the plain copies of an image that has too few keypoints.
    """
    projections = _SIGNATURE_WEIGHTS @ image.colours + _SIGNATURE_BYTES[:, 0]
    signatures = pack_bits((projections // _SIGNATURE_STEP % 2 == 1).reshape(-1, 128))
    signature_frames = np.full(_SIGNATURE_COUNT, SIGNATURE_FRAME, np.uint32)
    codes = np.concatenate([signatures, image.codes])
    return codes[:max_count], np.concatenate([signature_frames, image.frames])[:max_count]


def route_codes(codes: Codes, centroids: Codes) -> NDArray[Any]:
    """Return the `PROBE` records of `codes`, sorted by cluster and then by keypoint."""
    clusters = find_nearest_centroids(codes, centroids, len(_PROBE_COUNTS))
    order = clusters.ravel().astype(np.int32).argsort(kind="stable")
    keypoints, ranks = np.divmod(order, max(clusters.shape[1], 1))
    probes = np.empty(len(order), PROBE)
    probes["code"], probes["keypoint"] = codes.take(keypoints, axis=0), keypoints
    probes["cluster"], probes["word_count"] = clusters.ravel()[order], _PROBE_COUNTS[ranks]
    return probes


def choose_max_distance(image_count: int) -> int:
    """Return the Hamming distance of a vote. In a larger index, more codes are near by chance."""
    return min(max(round(47.2 - 4.65 * log10(image_count + 1)), 20), 36)


def select_words(probes: NDArray[Any], words: Codes) -> tuple[Ints, Ints]:
    """Return pairs of an index of `probes`, which are of one cluster, and a word to scan for it."""
    nearest = find_nearest_centroids(probes["code"].copy(), words, int(_PROBE_COUNTS[0]))
    is_probed = np.arange(nearest.shape[1]) < probes["word_count"][:, None]
    word_indices = nearest[is_probed]
    order = word_indices.astype(np.uint16).argsort(kind="stable")  # a word then stays in the cache
    return is_probed.nonzero()[0][order], word_indices[order]


def scan_words(
    probes: NDArray[Any],
    selection: tuple[Ints, Ints],
    postings: Postings,
    max_distance: int,
    max_count: int,
) -> NDArray[Any]:
    """Return up to `max_count` `VOTE` records for each pair of `selection`."""
    probe_indices, word_indices = selection
    ranges = np.empty((len(word_indices), 3), np.int64)
    ranges[:, 0], ranges[:, 1] = probe_indices, postings.offsets[word_indices]
    ranges[:, 2] = postings.offsets[word_indices + 1]
    pairs = find_pairs(probes["code"].copy(), postings.codes, ranges, max_distance, max_count)
    votes = np.empty(len(pairs.distances), VOTE)
    votes["key"] = postings.keys[pairs.stored_indices]
    votes["frame"] = postings.frames[pairs.stored_indices]
    votes["keypoint"] = probes["keypoint"][pairs.query_indices]
    votes["distance"], votes["mirrored"] = pairs.distances, pairs.is_mirrored
    return votes
