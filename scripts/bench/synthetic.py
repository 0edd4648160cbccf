"""Seeded vectors in overlapping clusters of uneven size, for which one probe has low recall."""

from collections.abc import Iterator

import numpy as np

from cbir.arrays import Floats

CHUNK_SIZE = 50_000
CLUSTER_COUNT = 300
LATENT_DIMENSION_COUNT = 24
CLUSTER_STD = 0.75
NOISE_STD = 0.1


def generate_chunks(count: int, dimension_count: int = 128, seed: int = 0) -> Iterator[Floats]:
    """Yield `count` vectors, `CHUNK_SIZE` at a time. Every `seed` samples the same distribution.

    As in real embeddings, most of the variance is in a few directions, with noise in all.
    """
    mixture_rng = np.random.default_rng(dimension_count)
    weights = mixture_rng.lognormal(0, 0.8, CLUSTER_COUNT)
    means = mixture_rng.standard_normal((CLUSTER_COUNT, LATENT_DIMENSION_COUNT), np.float32)
    stds = (CLUSTER_STD * mixture_rng.uniform(0.75, 1.25, (CLUSTER_COUNT, 1))).astype(np.float32)
    projection = mixture_rng.standard_normal((LATENT_DIMENSION_COUNT, dimension_count), np.float32)
    projection /= np.float32(LATENT_DIMENSION_COUNT**0.5)
    for start in range(0, count, CHUNK_SIZE):
        rng = np.random.default_rng([seed, start])
        row_count = min(CHUNK_SIZE, count - start)
        clusters = rng.choice(CLUSTER_COUNT, row_count, p=weights / weights.sum())
        offsets = stds[clusters] * rng.standard_normal((row_count, LATENT_DIMENSION_COUNT), "f4")
        noise = NOISE_STD * rng.standard_normal((row_count, dimension_count), "f4")
        yield (means[clusters] + offsets) @ projection + noise


def generate_vectors(count: int, dimension_count: int = 128, seed: int = 0) -> Floats:
    """Return the output of `generate_chunks` as one matrix. Use another `seed` for queries."""
    return np.concatenate(list(generate_chunks(count, dimension_count, seed)))
