"""Retrieval metrics. `relevance[q, r]` is true if query q's hit at rank r + 1 has its label."""

import numpy as np
from numpy.typing import NDArray

from cbir.arrays import Doubles, Ints

RelevanceMatrix = NDArray[np.bool_]


def compute_precision(relevance: RelevanceMatrix, k: int) -> Doubles:
    """Return each query's precision at `k`. A rank with no hit counts as irrelevant."""
    return np.asarray(relevance[:, :k].sum(axis=1) / k)


def compute_recall(relevance: RelevanceMatrix, k: int, relevant_counts: Ints) -> Doubles:
    """Return each query's recall at `k`, out of the `relevant_counts` images with its label."""
    return np.asarray(relevance[:, :k].sum(axis=1) / np.maximum(relevant_counts, 1))


def compute_average_precision(relevance: RelevanceMatrix, k: int, relevant_counts: Ints) -> Doubles:
    """Return each query's average precision at `k`, normalized by min(`k`, `relevant_counts`)."""
    relevance = relevance[:, :k]
    precisions = relevance.cumsum(axis=1) / np.arange(1, relevance.shape[1] + 1)
    return np.asarray((precisions * relevance).sum(axis=1) / np.clip(relevant_counts, 1, k))
