"""A measure of how sharp an image's strongest edges are, whatever its contrast and its size."""

from typing import cast

import cv2
import numpy as np

from cbir.arrays import Pixels
from cbir.jit import compile_kernel

# The short side at which sharpness is measured. The default features decode at least this size.
SHARPNESS_SIDE = 128

_MAX_RESIZE_SCALE = 0.85  # a smaller reduction blurs edges as much as it narrows them
_MARGIN = 2  # in pixels; a reduced JPEG's last row and column are partly padding


def measure_sharpness(pixels: Pixels) -> float:
    """Return the sharpness of the RGB `pixels`: 0 if flat, and 1 for edges that are perfect steps.

    In each of four directions, it is the ratio of the 4-norms of the second and the first
    differences, which is inversely proportional to the width of the edges. The 4-norm lets a sharp
    subject outweigh a soft background. The minimum over the directions detects motion blur.
    """
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    # INTER_AREA is fast only for a factor of 2, and INTER_LINEAR barely aliases below that.
    while min(grey.shape) >= 2 * SHARPNESS_SIDE:
        grey = cv2.resize(grey, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    if (scale := SHARPNESS_SIDE / min(grey.shape)) < _MAX_RESIZE_SCALE:
        grey = cv2.resize(grey, None, fx=scale, fy=scale, interpolation=cv2.INTER_LINEAR)
    return float(_compute_min_ratio(cast(Pixels, grey)))


@compile_kernel(_nrt=False, fastmath=True)
def _compute_min_ratio(grey: Pixels) -> float:
    """Skip a direction with no gradient, as along stripes. Sample every other row."""
    height, width = grey.shape
    min_ratio = np.float64(-1)
    for y_step, x_step in ((0, 1), (1, 0), (1, 1), (1, -1)):
        first_sum = second_sum = np.float64(0)
        for y in range(_MARGIN, height - _MARGIN, 2):
            row_first_sum = row_second_sum = np.float32(0)
            for x in range(_MARGIN, width - _MARGIN):
                before = np.float32(grey[np.uint64(y - y_step), np.uint64(x - x_step)])
                centre = np.float32(grey[np.uint64(y), np.uint64(x)])
                after = np.float32(grey[np.uint64(y + y_step), np.uint64(x + x_step)])
                first, second = after - before, after + before - centre - centre
                row_first_sum += (first * first) * (first * first)
                row_second_sum += (second * second) * (second * second)
            first_sum += row_first_sum
            second_sum += row_second_sum
        if first_sum > 0 and (min_ratio < 0 or second_sum < min_ratio * first_sum):
            min_ratio = second_sum / first_sum
    return float(np.sqrt(np.sqrt(max(min_ratio, 0.0))))
