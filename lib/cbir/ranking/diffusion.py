"""Re-ranking by diffusion over the mutual k-nearest-neighbour graph.

The nodes are the query and its candidates. Two nodes have an edge if each is among the other's
nearest neighbours. Each iteration replaces every vector by the weighted mean of its neighbours.
Vectors of one class converge, and a false positive moves away from the query to its own class.
"""

import numpy as np

from cbir.arrays import Doubles, Floats, Ints
from cbir.jit import compile_kernel

MAX_RERANKED_COUNT = 250
MAX_NEIGHBOUR_COUNT = 20
ITERATION_COUNT = 6
# The weight of a candidate's original vector in its score. Its smoothed vector has weight 1.
ORIGINAL_VECTOR_WEIGHT = 0.2
# A candidate within this fraction of the median distance is a near-duplicate, and keeps its rank.
DUPLICATE_DISTANCE_RATIO = 0.5
# Dot products of unit vectors rounded to multiples of 1 / QUANTIZATION_SCALE are exact in float32.
# So they do not depend on the summation order of BLAS, and equal vectors tie exactly.
QUANTIZATION_SCALE = 2048


def rerank_candidates(query: Floats, candidates: Floats, distances: Doubles) -> Ints:
    """Return the indices of `candidates` in rank order. `distances` to `query` must ascend.

    The nearest stays first. Ties, and candidates beyond `MAX_RERANKED_COUNT`, keep their order.
    """
    order = np.arange(len(candidates))
    count = min(len(candidates), MAX_RERANKED_COUNT)
    if count < 4:
        return order
    vectors = _quantize_vectors(np.vstack([query, candidates[:count]], dtype=np.float32))
    similarities = vectors @ vectors.T
    # With few candidates, MAX_NEIGHBOUR_COUNT neighbours would include many of other classes.
    neighbour_count = min(max(count // 10, 3), MAX_NEIGHBOUR_COUNT)
    pivot = count - neighbour_count
    top_similarities = np.sort(np.partition(similarities, pivot)[:, pivot:])
    smoothed = _smooth_vectors(vectors, similarities, top_similarities)

    scores = np.einsum("ij,j->i", smoothed[1:], smoothed[0])
    scores += ORIGINAL_VECTOR_WEIGHT * np.einsum("ij,j->i", vectors[1:], vectors[0] + smoothed[0])
    max_duplicate_distance = DUPLICATE_DISTANCE_RATIO * distances[count // 2]
    duplicate_count = np.count_nonzero(distances[:count] <= max_duplicate_distance)
    scores[: max(duplicate_count, 1)] = np.inf
    order[:count] = np.argsort(-scores, kind="stable")
    return order


def _quantize_vectors(vectors: Floats) -> Floats:
    """Normalize `vectors`, and round them to multiples of 1 / `QUANTIZATION_SCALE`."""
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
    scales = QUANTIZATION_SCALE / np.maximum(norms, 1e-30)
    quantized: Floats = np.rint(vectors * scales) / QUANTIZATION_SCALE
    return quantized


@compile_kernel(fastmath=True)
def _smooth_vectors(vectors: Floats, similarities: Floats, top_similarities: Floats) -> Floats:
    """Average each vector with its mutual neighbours and normalize it, `ITERATION_COUNT` times.

    A row of `top_similarities` has a vector's highest similarities, ascending: the first is the
    exclusive threshold of its neighbourhood, and the last is to itself. Each endpoint weights an
    edge from 0 at that threshold to 1 at its nearest other vector, and the lower weight applies.
    """
    node_count, dimension_count = vectors.shape
    degrees = np.zeros(node_count, np.int64)
    neighbours = np.empty(top_similarities.shape, np.int64)
    weights = np.empty_like(top_similarities)
    for i in range(node_count):
        for j in range(node_count):
            similarity = similarities[i, j]
            if similarity > top_similarities[i, 0] and similarity > top_similarities[j, 0]:
                weight = 1.0
                for endpoint in (i, j):
                    maximum = top_similarities[endpoint, -2]
                    if similarity < maximum:
                        threshold = top_similarities[endpoint, 0]
                        weight = min(weight, (similarity - threshold) / (maximum - threshold))
                neighbours[i, degrees[i]], weights[i, degrees[i]] = j, weight
                degrees[i] += 1

    weighted_sum = np.empty(dimension_count, np.float32)
    for _ in range(ITERATION_COUNT):
        smoothed = vectors.copy()
        for i in range(node_count):
            weighted_sum[:] = 0
            for edge in range(degrees[i]):
                edge_weight, neighbour = weights[i, edge], vectors[neighbours[i, edge]]
                for d in range(dimension_count):
                    weighted_sum[d] += edge_weight * neighbour[d]
            squared_norm = np.float32(0)
            for d in range(dimension_count):
                squared_norm += weighted_sum[d] * weighted_sum[d]
            # A vector with more duplicates than the neighbour count has no edges.
            if squared_norm > 0:
                for d in range(dimension_count):
                    smoothed[i, d] = weighted_sum[d] / np.sqrt(squared_norm)
        vectors = smoothed
    return vectors
