"""Resizing, colour conversions and pooling that several descriptors share."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

import cv2
import numpy as np

from cbir.arrays import Doubles, Floats, Pixels
from cbir.jit import compile_kernel

IMAGE_SIDE = 128


class PreprocessedImage:
    """An image resized to IMAGE_SIDE × IMAGE_SIDE, so descriptors do not depend on its size."""

    def __init__(self, pixels: Pixels) -> None:
        # INTER_AREA downsamples without aliasing, but upsampling with it creates block edges.
        height, width = (min(length, IMAGE_SIDE) for length in pixels.shape[:2])
        rgb = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
        if min(height, width) < IMAGE_SIDE:
            rgb = cv2.resize(rgb, (IMAGE_SIDE, IMAGE_SIDE), interpolation=cv2.INTER_CUBIC)
        self.rgb = cast(Pixels, rgb)
        self._cache: dict[Callable[[PreprocessedImage], Any], Any] = {}

    @cached_property
    def grey(self) -> Pixels:
        return cast(Pixels, cv2.cvtColor(self.rgb, cv2.COLOR_RGB2GRAY))

    @cached_property
    def intensity(self) -> Floats:
        """`grey`, scaled to [0, 1]."""
        return scale_to_unit(self.grey)

    @cached_property
    def hsv(self) -> Pixels:
        """Hue, saturation and value, each in [0, 255]."""
        return cast(Pixels, cv2.cvtColor(self.rgb, cv2.COLOR_RGB2HSV_FULL))

    @cached_property
    def half_size_planes(self) -> Pixels:
        """R, G and B planes at half size, the chroma resolution of most JPEGs: (3, 64, 64)."""
        side = IMAGE_SIDE // 2
        planes = np.empty((3, side, side), np.uint8)
        cv2.split(cv2.resize(self.rgb, (side, side), interpolation=cv2.INTER_AREA), list(planes))
        return planes

    def get_or_compute[Result](self, function: Callable[[PreprocessedImage], Result]) -> Result:
        """Return `function(self)`, cached for the other descriptors of this image."""
        if function not in self._cache:
            self._cache[function] = function(self)
        return cast(Result, self._cache[function])


def scale_to_unit(pixels: Pixels) -> Floats:
    """Return `pixels` / 255. With mixed types, NumPy would convert in small, slower buffers."""
    scaled = pixels.astype(np.float32)
    scaled /= 255
    return scaled


def average_blocks(planes: Floats, output_side: int) -> Floats:
    """Average-pool `planes` from shape (..., n, n) to (..., output_side, output_side)."""
    # Not a matrix product, because the rounding of BLAS depends on the thread count.
    means = np.empty((*planes.shape[:-2], output_side, output_side), np.float32)
    column_sums = np.empty(planes.shape[-1], np.float32)
    rows = planes.reshape(-1, len(column_sums))
    _fill_block_means(rows, column_sums, means.reshape(-1, output_side))
    return means


@compile_kernel(_nrt=False)
def _fill_block_means(rows: Floats, column_sums: Floats, means: Floats) -> None:
    """`column_sums` is a scratch buffer for one row of blocks."""
    block_side = len(column_sums) // means.shape[1]
    inverse_area = np.float32(1 / block_side**2)
    for block_row in range(len(means)):
        for x in range(len(column_sums)):
            column_sums[x] = 0
        for y in range(block_row * block_side, (block_row + 1) * block_side):
            for x in range(len(column_sums)):
                column_sums[x] += rows[np.uint64(y), x]
        for block_column in range(means.shape[1]):
            total = np.float32(0)
            for x in range(block_side):
                total += column_sums[np.uint64(block_column * block_side + x)]
            means[block_row, block_column] = total * inverse_area


def compute_row_moments(rows: Floats) -> Doubles:
    """Return the mean, the mean magnitude and the mean square of each row: (3, len(rows))."""
    moments = np.empty((3, len(rows)))
    _fill_row_moments(rows, moments)
    return moments


@compile_kernel(_nrt=False, fastmath=True)
def _fill_row_moments(rows: Floats, moments: Doubles) -> None:
    row_count, column_count = rows.shape
    for row in range(row_count):
        value_sum = magnitude_sum = square_sum = 0.0
        for column in range(column_count):
            value = np.float64(rows[row, column])
            value_sum += value
            magnitude_sum += abs(value)
            square_sum += value * value
        moments[0, row] = value_sum / column_count
        moments[1, row] = magnitude_sum / column_count
        moments[2, row] = square_sum / column_count


def compute_centre_weights(side: int) -> Doubles:
    """Return a (side, side) Gaussian window that sums to 1. Subjects are usually centred."""
    weights = np.exp(-(np.linspace(-1, 1, side) ** 2) / 0.8)
    weights /= weights.sum()
    return np.outer(weights, weights)
