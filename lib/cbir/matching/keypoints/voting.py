"""Rank the images that a query's votes nominate, by the votes that agree on one transform."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cbir.arrays import Ints
from cbir.matching.keypoints.consensus import Correspondences, find_consensus
from cbir.matching.keypoints.frames import PackedFrames
from cbir.matching.keypoints.postings import SIGNATURE_FRAME

_MIN_VOTE_COUNT = 3
_MIN_SUPPORT = 10.0


def rank_candidates(query_frames: PackedFrames, votes: NDArray[Any], max_distance: int) -> Ints:
    """Return the keys that are worth verifying, best first. `votes` are `VOTE` records."""
    keypoints, keys = votes["keypoint"], votes["key"]
    # A keypoint that is near many postings, as on text or a watermark, says little about each.
    weights = (max_distance + 3.0 - votes["distance"]) / np.sqrt(np.bincount(keypoints))[keypoints]
    # One signature is as unlikely a coincidence as several keypoints.
    counts = np.where(votes["frame"] == SIGNATURE_FRAME, _MIN_VOTE_COUNT, 1)

    distinct_keys, groups = np.unique(keys, return_inverse=True)
    is_plausible = np.bincount(groups, counts) >= _MIN_VOTE_COUNT
    indices = np.flatnonzero(is_plausible[groups])
    indices = indices[np.lexsort((-weights[indices], groups[indices]))]
    groups, weights = groups[indices], weights[indices].astype(np.float32)
    pairs = Correspondences.from_frames(
        query_frames[keypoints[indices]],
        votes["frame"][indices],
        votes["mirrored"][indices].astype(np.int64),
        weights,
    )
    offsets = np.append(np.flatnonzero(np.diff(groups, prepend=-1)), len(groups))
    is_consistent = find_consensus(pairs, offsets)

    support = np.bincount(groups, weights * is_consistent)
    is_candidate = np.bincount(groups, counts[indices] * is_consistent) >= _MIN_VOTE_COUNT
    candidates = np.flatnonzero(is_candidate & (support >= _MIN_SUPPORT))
    return np.asarray(distinct_keys[candidates[np.argsort(-support[candidates], kind="stable")]])
