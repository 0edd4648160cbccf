"""Relevance feedback, by the Rocchio algorithm."""

import numpy as np

from cbir.arrays import Floats

# The limit of the negative examples' weight. The query and the positive examples have weight 1.
NEGATIVE_WEIGHT = 0.7
TEXT_EXAMPLE_WEIGHT = 1 / 3


def adapt_to_text(examples: Floats, mean: Floats) -> Floats:
    """Return image `examples` as terms for a text query, given the `mean` of the indexed vectors.

    An image scores other images over a far wider range than a text does, and would override it.
    """
    return (examples - mean) * np.float32(TEXT_EXAMPLE_WEIGHT)


def refine_query(query: Floats, positives: Floats, negatives: Floats) -> Floats:
    """Return `query` moved toward the rows of `positives` and away from those of `negatives`.

    Either may have no rows. The result has the norm of `query`.
    """
    positive_term = (query + positives.sum(0)) / (len(positives) + 1)
    # One negative example is weaker evidence than many, so the + 1 halves its weight.
    negative_term = negatives.sum(0) / (len(negatives) + 1)
    refined = positive_term - NEGATIVE_WEIGHT * negative_term
    norm = np.linalg.norm(refined)
    return np.asarray(refined * (np.linalg.norm(query) / norm), np.float32) if norm else query
