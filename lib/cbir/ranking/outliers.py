"""Score how far an image is from the rest of its collection."""

import numpy as np

from cbir.arrays import Doubles
from cbir.features.embedding import restore_projections
from cbir.ranking.neighbourhoods import Neighbourhoods, average_rows

NEAR_COUNT = 10
# For a typical photo, the farther half of the neighbours is about this many times as distant as
# the nearest ones, so that the two terms of the score are on one scale.
NEAR_WEIGHT = 1.15
RESIDUAL_WEIGHT = 1.4


def score_outliers(neighbourhoods: Neighbourhoods, *, is_embedded: bool) -> Doubles:
    """Return a distance for each image, or NaN if it has no neighbour.

    It is the greater of the mean distances to the nearest neighbours, which finds an isolated
    image, and to the farther half, which finds a small group of outliers that resemble each other.

    If the vectors are from an `Embedding`, they have unit length, which hides how extreme an image
    is. Each distance is then the geometric mean of those before and after the normalisation.
    """
    distances, is_valid = neighbourhoods.distances, neighbourhoods.is_valid
    if is_embedded:
        offsets = restore_projections(neighbourhoods.vectors)
        offsets -= restore_projections(neighbourhoods.centres)[:, None]
        distances = np.sqrt(distances * np.sqrt(np.einsum("ikd,ikd->ik", offsets, offsets)))
    ranks = np.arange(distances.shape[1])
    is_far = ranks >= is_valid.sum(1, keepdims=True) // 2
    near_distances = average_rows(distances, is_valid & (ranks < NEAR_COUNT))
    return np.maximum(NEAR_WEIGHT * near_distances, average_rows(distances, is_valid & is_far))


def add_residuals(scores: Doubles, residuals: Doubles) -> Doubles:
    """Extend the `scores` of `score_outliers` by each image's distance from the embedding's span.

    An image unlike any that the embedding was fitted to lies mostly outside that span. Its vector
    is then near the mean, and has near neighbours.
    """
    return np.hypot(scores, RESIDUAL_WEIGHT * residuals)
