"""Codes, their search and their quantisation, against brute force."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbir.matching.keypoints import vocabulary
from cbir.matching.keypoints.codes import find_pairs
from cbir.matching.keypoints.description import multiply_matrices
from cbir.matching.keypoints.frames import pack_frames, unpack_frames

SEEDED = settings(max_examples=25, derandomize=True, deadline=None)


def generate_codes(rng, count, bit_share=0.5):
    return np.packbits(rng.random((count, 128)) < bit_share, axis=1).view("<u8")


def unpack_bits(codes):
    return np.unpackbits(codes.view(np.uint8), axis=1)


@SEEDED
@given(st.integers(0, 999), st.integers(0, 40), st.integers(1, 12))
def test_pairs_are_the_nearest_in_either_orientation(seed, max_distance, max_count):
    rng = np.random.default_rng(seed)
    queries, stored = generate_codes(rng, 5, 0.1), generate_codes(rng, 70, 0.1)
    stored[::3, 1] = ~stored[::3, 1]
    ranges = np.column_stack([rng.integers(0, 5, 8), np.sort(rng.integers(0, 71, (8, 2)))])
    mirror_mask = np.repeat([0, 1], 64).astype(np.uint8)
    expected = []
    for query_index, start, stop in ranges.tolist():
        flips = unpack_bits(stored)[start:stop] ^ unpack_bits(queries)[query_index]
        plain, mirrored = flips.sum(axis=1), (flips ^ mirror_mask).sum(axis=1)
        rows = sorted(
            zip(np.minimum(plain, mirrored), range(start, stop), mirrored < plain, strict=True)
        )
        nearest = [(query_index, i, d, m) for d, i, m in rows if d <= max_distance][:max_count]
        expected += sorted(nearest)
    pairs = find_pairs(queries, stored, ranges, max_distance, max_count)
    assert list(zip(*pairs, strict=True)) == expected


@SEEDED
@given(st.integers(0, 999), st.integers(1, 30), st.integers(1, 4))
def test_nearest_centroids_maximise_the_weighted_inner_product(seed, centroid_count, count):
    rng = np.random.default_rng(seed)
    codes, centroids = generate_codes(rng, 9), rng.normal(size=(centroid_count, 64))
    is_large = abs(centroids) > np.median(abs(centroids), axis=1, keepdims=True)
    products = (2.0 * unpack_bits(codes)[:, :64] - 1) @ (np.sign(centroids) * (1 + 2 * is_large)).T
    nearest = vocabulary.find_nearest_centroids(codes, vocabulary.pack_centroids(centroids), count)
    assert np.array_equal(nearest, np.argsort(-products, axis=1, kind="stable")[:, :count])


def test_training_separates_two_groups_of_codes():
    rng = np.random.default_rng(0)
    groups = np.arange(2 * vocabulary.POSTINGS_PER_WORD) % 2
    codes = generate_codes(rng, 2)[groups] ^ generate_codes(rng, len(groups), 0.1)
    words = vocabulary.find_nearest_centroids(codes, vocabulary.train_words(codes), 1)[:, 0]
    assert sorted([set(words[::2]), set(words[1::2])], key=min) == [{0}, {1}]


@pytest.mark.parametrize("inner_count", [1, 4, 7])
def test_matrix_product_equals_that_of_numpy(inner_count):
    rng = np.random.default_rng(0)
    left, right = rng.random((3, inner_count), "f4"), rng.random((inner_count, 21), "f4")
    assert np.allclose(multiply_matrices(left, right), left @ right, atol=1e-6)


def test_packed_frames_are_within_half_a_step():
    x, y, sigma, angles = (
        np.random.default_rng(0).uniform([0, 0, 2, 0], [1024, 1024, 140, 7], (200, 4)).T
    )
    points, axes = unpack_frames(pack_frames(x, y, sigma, angles))
    assert abs(points - (x + 1j * y)).max() < 0.71
    assert abs(axes / (sigma * np.exp(1j * angles)) - 1).max() < 0.08
