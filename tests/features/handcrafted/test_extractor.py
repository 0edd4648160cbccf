import cv2
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from skimage import data
from threadpoolctl import threadpool_limits

from cbir.features import resolve_extractor
from cbir.features.handcrafted.extractor import DESCRIPTOR_SPECS

FULL_EXTRACTOR = resolve_extractor(",".join(DESCRIPTOR_SPECS))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 300), st.integers(1, 300), st.tuples(*[st.integers(0, 255)] * 2))
@example(1, 1, (0, 0))
@example(10000, 3, (0, 255))
@example(3, 10000, (255, 255))
def test_descriptors_are_finite_and_independent_of_batch(height, width, value_range):
    low, high = sorted(value_range)
    pixels = np.random.default_rng(0).integers(low, high + 1, (height, width, 3), np.uint8)
    descriptors = FULL_EXTRACTOR.describe_images([pixels])
    assert descriptors.shape == (1, FULL_EXTRACTOR.dimension_count)
    assert descriptors.dtype == np.float32
    assert np.isfinite(descriptors).all()
    assert (descriptors[0, FULL_EXTRACTOR.non_negative_mask] >= 0).all()
    assert np.array_equal(FULL_EXTRACTOR.describe_images([255 - pixels, pixels])[1:], descriptors)


def test_descriptor_is_independent_of_other_descriptors():
    image = data.chelsea()[::-1, ::2]
    expected = np.hstack(
        [resolve_extractor(name).describe_images([image]) for name in DESCRIPTOR_SPECS]
    )
    assert np.array_equal(FULL_EXTRACTOR.describe_images([image]), expected)


def test_empty_batch_gives_empty_matrix():
    assert FULL_EXTRACTOR.describe_images([]).shape == (0, FULL_EXTRACTOR.dimension_count)


@pytest.mark.parametrize("name", DESCRIPTOR_SPECS)
def test_resized_copy_is_nearer_than_unrelated_image(name):
    image = data.astronaut()
    resized_image = cv2.resize(image, (256, 256), interpolation=cv2.INTER_AREA)
    images = [image, resized_image, data.chelsea()]
    original, resized, unrelated = resolve_extractor(name).describe_images(images)
    assert np.linalg.norm(resized - original) < 0.3 * np.linalg.norm(unrelated - original)


def test_descriptors_are_independent_of_thread_count():
    images = [data.astronaut(), data.coffee(), data.chelsea()]
    with threadpool_limits(1):
        expected = FULL_EXTRACTOR.describe_images(images)
    with threadpool_limits(4):
        assert np.array_equal(FULL_EXTRACTOR.describe_images(images), expected)


def test_rows_keep_their_order_across_batches():
    images = [np.full((4, 4, 3), level, np.uint8) for level in range(FULL_EXTRACTOR.batch_size + 3)]
    means = resolve_extractor("moments").describe_images(images)[:, 0]
    assert (255 * means).round().tolist() == list(range(len(images)))
