from math import sqrt

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import gmean

from cbir.errors import UsageError
from cbir.ranking.regions import compute_distances
from tests.messy import generate_scene


def compute_reference_distance(query, target, alpha, threshold, split):
    colours = np.concatenate([query, target]).reshape(-1, 3).astype(float)
    image_indices, *axes = np.indices((2, *query.shape[:2])).reshape(3, -1)
    coordinates = np.transpose(axes) + 1

    def compute_spread(pixel_indices):
        points = coordinates[pixel_indices]
        return sqrt(((points - gmean(points)) ** 2).sum()) if len(points) else 0

    def compute_distance(pixel_indices):
        cluster = colours[pixel_indices]
        if cluster.var(axis=0).sum() > threshold:
            centred = len(cluster) * cluster - cluster.sum(axis=0)
            axis = np.ones(3) if split == "sum" else np.linalg.eigh(centred.T @ centred)[1][:, -1]
            is_below = centred @ (axis * np.sign(axis[np.abs(axis).argmax()])) < 0
            if is_below.any():
                return sum(compute_distance(pixel_indices[mask]) for mask in (is_below, ~is_below))
        is_query = image_indices[pixel_indices] == 0
        query_pixels, target_pixels = pixel_indices[is_query], pixel_indices[~is_query]
        count_difference = abs(len(query_pixels) - len(target_pixels))
        spread_difference = abs(compute_spread(query_pixels) - compute_spread(target_pixels))
        overlap_fraction = 1 - count_difference / len(pixel_indices)
        return count_difference + alpha * overlap_fraction * spread_difference

    return compute_distance(np.arange(len(colours)))


def test_distance_matches_closed_form_for_two_colours():
    red, blue = [200, 0, 0], [0, 0, 200]
    query, target = np.uint8([[red, blue, blue, red]]), np.uint8([[[red, blue, blue, blue]]])
    # Red: columns 1 and 4 (geometric mean 2) against column 1. Blue: 2 and 3 against 2, 3 and 4.
    red_term = 1 + 0.5 * (1 - 1 / 3) * sqrt(1**2 + 2**2)
    query_spread = sqrt(sum((x - 6 ** (1 / 2)) ** 2 for x in (2, 3)))
    target_spread = sqrt(sum((x - 24 ** (1 / 3)) ** 2 for x in (2, 3, 4)))
    blue_term = 1 + 0.5 * (1 - 1 / 5) * (target_spread - query_spread)
    assert compute_distances(query, target) == pytest.approx([red_term + blue_term])
    assert compute_distances(query, target, alpha=0) == [2]
    # Both colours have the same channel sum, and their variance is is_below 20,000: neither splits.
    assert compute_distances(query, target, split="sum") == [0]
    assert compute_distances(query, target, threshold=20_000) == [0]


@pytest.mark.parametrize("split", ["principal", "sum"])
@pytest.mark.parametrize(("alpha", "threshold"), [(0.5, 300), (1, 2000)])
def test_distances_match_reference_implementation(alpha, threshold, split):
    query, *targets = (np.asarray(generate_scene(seed).resize((32, 24))) for seed in range(5))
    actual = compute_distances(
        query, np.stack(targets), alpha=alpha, threshold=threshold, split=split
    )
    expected = [
        compute_reference_distance(query, target, alpha, threshold, split) for target in targets
    ]
    assert actual == pytest.approx(expected, rel=1e-6)


@settings(derandomize=True, deadline=None)
@given(arrays(np.uint8, (2, 4, 5, 3)), st.sampled_from([0, 300]))
def test_distance_is_symmetric_and_zero_for_equal_images(images, threshold):
    forward, backward = (compute_distances(image, images, threshold=threshold) for image in images)
    assert forward[0] == backward[1] == 0
    assert forward[1] == backward[0] >= 0


def test_empty_targets_return_no_distances_and_size_mismatch_raises():
    query = np.zeros((4, 4, 3), np.uint8)
    assert compute_distances(query, query[None][:0]).shape == (0,)
    with pytest.raises(UsageError, match="equal size"):
        compute_distances(query, np.zeros((1, 4, 5, 3), np.uint8))
