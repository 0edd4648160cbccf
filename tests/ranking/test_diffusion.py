import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbir.ranking.diffusion import MAX_RERANKED_COUNT, rerank_candidates


def normalize_vectors(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def generate_classes(class_count, class_size, noise_scale):
    """Return noisy unit vectors around `class_count` centres, and each vector's class."""
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(class_count), class_size)
    centres = rng.normal(size=(class_count, 32))
    noise = noise_scale * rng.normal(size=(len(labels), 32))
    return normalize_vectors(centres[labels] + noise), labels


def rank_vectors(query, vectors, candidate_count=None):
    """Return the indices of the nearest `vectors`, by distance and after re-ranking."""
    distances = np.linalg.norm(vectors.astype(float) - query, axis=1)
    nearest = np.argsort(distances, kind="stable")[:candidate_count]
    return nearest, nearest[rerank_candidates(query, vectors[nearest], distances[nearest])]


def test_ranking_for_small_k_is_prefix_of_ranking_for_large_k():
    vectors, _ = generate_classes(10, 500, 1.5)
    nearest, reranked = rank_vectors(vectors[0], vectors)
    _, prefix = rank_vectors(vectors[0], vectors, MAX_RERANKED_COUNT)
    assert np.array_equal(reranked[:250], prefix)
    assert np.array_equal(reranked[250:], nearest[250:])


def test_ranking_matches_dense_matrix_reference():
    vectors, _ = generate_classes(5, 50, 1.5)
    query = normalize_vectors(vectors[0] + vectors[1] + vectors[60])
    nearest, reranked = rank_vectors(query, vectors)
    quantized = np.rint(np.vstack([query, vectors[nearest]]).astype(float) * 2048) / 2048
    similarities = quantized @ quantized.T
    thresholds, maxima = np.sort(similarities)[:, [-21]], np.sort(similarities)[:, [-2]]
    weights = np.clip((similarities - thresholds) / (maxima - thresholds), 0, 1)
    smoothed = quantized
    for _ in range(6):
        smoothed = normalize_vectors(np.minimum(weights, weights.T) @ smoothed)
    scores = np.empty(250)
    scores[nearest] = smoothed[1:] @ smoothed[0] + 0.2 * quantized[1:] @ (
        quantized[0] + smoothed[0]
    )
    assert reranked[0] == nearest[0]
    assert np.diff(scores[reranked[1:]]).max() < 1e-4


@pytest.mark.parametrize(("class_count", "class_size"), [(60, 8), (10, 100), (4, 600)])
def test_reranking_increases_precision_for_small_and_large_classes(class_count, class_size):
    vectors, labels = generate_classes(class_count, class_size, 1.2 if class_size < 20 else 1.8)
    k = min(class_size, 20)
    relevance = [
        [labels[order[:k]] == labels[i] for order in rank_vectors(vectors[i], vectors, 250)]
        for i in range(0, len(vectors), len(vectors) // 60)
    ]
    baseline_precision, reranked_precision = np.mean(relevance, axis=(0, 2))
    assert reranked_precision > baseline_precision + 0.02


def test_near_duplicates_of_query_keep_their_ranks():
    vectors, _ = generate_classes(3, 100, 1)
    noise = np.linspace(0, 0.05, 30)[:, None] * np.random.default_rng(1).normal(size=(30, 32))
    duplicates = normalize_vectors(vectors[0] + noise)
    nearest, reranked = rank_vectors(vectors[0], np.vstack([vectors, duplicates]))
    assert np.array_equal(reranked[:31], nearest[:31])
    assert not np.array_equal(reranked, nearest)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 600), st.integers(1, 100), st.integers(1, 100), st.integers(0, 99))
def test_ranking_is_permutation_and_stable_for_equal_vectors(
    candidate_count, distinct_count, dimension_count, seed
):
    rng = np.random.default_rng(seed)
    distinct_vectors = rng.normal(size=(distinct_count, dimension_count)).astype(np.float32)
    distinct_vectors[0] *= seed % 2
    vector_ids = rng.integers(distinct_count, size=candidate_count)
    query = rng.normal(size=dimension_count).astype(np.float32)
    nearest, reranked = rank_vectors(query, distinct_vectors[vector_ids])
    assert sorted(reranked) == list(range(candidate_count))
    assert np.array_equal(reranked[:1], nearest[:1])
    for vector_id in set(vector_ids):
        assert (np.diff(reranked[vector_ids[reranked] == vector_id]) > 0).all()
