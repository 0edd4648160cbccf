"""Sharpness falls with blur of any kind, and not with contrast or size."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbir.images.sharpness import measure_sharpness
from tests.photos import generate_photo


def convert_to_rgb(grey):
    return np.ascontiguousarray(np.dstack([grey] * 3), np.uint8)


def test_hand_worked_edges():
    step, ramp = np.zeros((2, 40, 40))
    step[:, 20:] = 200  # first differences 200, 200; second differences 200, -200
    ramp[:, 20], ramp[:, 21:] = 100, 200  # 100, 200, 100; and 100, 0, -100
    assert measure_sharpness(convert_to_rgb(step)) == pytest.approx(1)
    assert measure_sharpness(convert_to_rgb(ramp)) == pytest.approx((2 / 18) ** 0.25)
    assert measure_sharpness(convert_to_rgb(np.full((40, 40), 77))) == 0


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 1000))
def test_agrees_with_numpy_at_any_small_size(height, width, seed):
    grey = np.random.default_rng(seed).integers(0, 256, (height, width)).astype(float)
    y, x = np.mgrid[2 : max(height - 2, 2) : 2, 2 : max(width - 2, 2)]
    ratios = []
    for y_step, x_step in ((0, 1), (1, 0), (1, 1), (1, -1)):
        before, after = grey[y - y_step, x - x_step], grey[y + y_step, x + x_step]
        if first_sum := ((after - before) ** 4).sum():
            ratios.append((((after + before - 2 * grey[y, x]) ** 4).sum() / first_sum) ** 0.25)
    expected = min(ratios, default=0)
    assert measure_sharpness(convert_to_rgb(grey)) == pytest.approx(expected, rel=1e-4)


def test_blur_lowers_sharpness_and_contrast_does_not():
    photo = generate_photo(0, (192, 128))
    blurred = [measure_sharpness(cv2.GaussianBlur(photo, (0, 0), sigma)) for sigma in (1, 2, 3)]
    sharpness = measure_sharpness(photo)
    assert sharpness > 1.5 * blurred[0] > 1.5 * blurred[1] > 1.5 * blurred[2]
    assert measure_sharpness(photo // 8) == pytest.approx(sharpness, rel=0.05)
    for kernel in (np.ones((1, 7)), np.ones((7, 1)), np.eye(7), np.eye(7)[::-1]):
        assert measure_sharpness(cv2.filter2D(photo, -1, kernel / 7)) < 0.6 * sharpness


def test_blurred_photo_has_one_sharpness_at_every_size():
    photo = cv2.GaussianBlur(generate_photo(1, (900, 600)), (0, 0), 8)
    sizes = [(192, 128), (288, 192), (384, 256), (600, 400), (900, 600)]
    values = [measure_sharpness(cv2.resize(photo, s, interpolation=cv2.INTER_AREA)) for s in sizes]
    assert max(values) < 1.15 * min(values)
