"""Compare an image's label with a weighted vote of its neighbours.

The weights are those of kernel ridge regression. Unlike weights by rank, they divide one vote among
neighbours that resemble each other, and discount a neighbour that lies behind a nearer one.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cbir.arrays import Doubles, Ints
from cbir.ranking.neighbourhoods import Neighbourhoods, average_rows

NO_LABEL = -1
RIDGE = 0.3  # added to the diagonal of the kernel matrix, whose other entries are in (0, 1]
# Missing support for the own label is stronger evidence than support for one other label.
RIVAL_WEIGHT = 0.5
# The support for a label that no other image has. A score is then high only if the vote is clear.
UNIQUE_LABEL_SUPPORT = 0.3


class LabelColumn(NamedTuple):
    codes: Ints  # equal for equal labels, and `NO_LABEL` for null
    class_sizes: Ints  # the number of images with that label, other than the one being scored


class LabelVerdicts(NamedTuple):
    scores: Doubles  # in [0, 1]; NaN if the image has no label, or no neighbour has one
    suggested_codes: Ints


def score_labels(
    neighbourhoods: Neighbourhoods, own: LabelColumn, neighbours: LabelColumn
) -> LabelVerdicts:
    """Vote on each label of `own`, with shape (n,). `neighbours` has the shape (n, k).

    A label's *support* is its share of the vote, over the largest share that a class of its size
    could have, so that a small class is not outvoted.
    """
    is_voter = neighbourhoods.is_valid & (neighbours.codes != NO_LABEL)
    weights = compute_vote_weights(neighbourhoods, is_voter)
    max_shares = -np.sort(-weights.clip(0)).cumsum(1)

    def compute_support(labels: LabelColumn) -> Doubles:
        is_vote = labels.codes[:, :, None] == neighbours.codes[:, None, :]
        sizes = labels.class_sizes.clip(1, weights.shape[1])
        limits = np.take_along_axis(max_shares, sizes - 1, 1)
        shares = np.einsum("ijk,ik->ij", is_vote, weights)
        return np.asarray(shares / np.where(limits > 0, limits, 1))

    has_label, has_voters = own.codes != NO_LABEL, is_voter.any(1)
    own_support = compute_support(LabelColumn(own.codes[:, None], own.class_sizes[:, None]))[:, 0]
    own_support[own.class_sizes == 0] = UNIQUE_LABEL_SUPPORT
    # A label that only one image has is no evidence against another, as when all labels differ.
    is_rival = is_voter & (neighbours.codes != own.codes[:, None])
    is_rival &= (neighbours.class_sizes > 1) | ~has_label[:, None]
    support = np.where(is_rival, compute_support(neighbours), -np.inf)
    rows, rivals = np.arange(len(support)), support.argmax(1)
    rival_support = support[rows, rivals]

    is_replaced = np.where(has_label, rival_support > own_support.clip(0), has_voters)
    # Weights can be negative, and so can support.
    margins = RIVAL_WEIGHT * rival_support.clip(0) - own_support
    scores = 0.5 + 0.5 * np.tanh(2 * margins)
    return LabelVerdicts(
        np.where(has_label & has_voters, scores, np.nan),
        np.where(is_replaced, neighbours.codes[rows, rivals], own.codes),
    )


def compute_vote_weights(neighbourhoods: Neighbourhoods, is_voter: NDArray[np.bool_]) -> Doubles:
    """Return a weight for each neighbour, which is 0 unless `is_voter`.

    The Gaussian kernel's squared bandwidth is the mean squared distance of an image's voters.
    """
    offsets = neighbourhoods.vectors - neighbourhoods.centres[:, None]
    squared_norms = np.einsum("ikd,ikd->ik", offsets, offsets)
    scales = np.nan_to_num(1 / average_rows(squared_norms, is_voter))
    exponents = offsets @ offsets.transpose(0, 2, 1)
    exponents *= 2
    exponents -= squared_norms[:, :, None] + squared_norms[:, None, :]
    exponents *= scales[:, None, None]
    kernel = np.exp(exponents.clip(max=0))  # rounding can make an exponent positive
    kernel *= is_voter[:, :, None] & is_voter[:, None, :]
    kernel += RIDGE * np.eye(kernel.shape[1])
    similarities = np.exp(-squared_norms * scales[:, None]) * is_voter
    return np.asarray(np.linalg.solve(kernel, similarities[:, :, None])[:, :, 0], np.float64)
