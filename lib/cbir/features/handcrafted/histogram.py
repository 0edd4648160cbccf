"""Histograms of up to 256 bins, several times as fast as `np.bincount` and `cv2.calcHist`."""

import numpy as np

from cbir.arrays import Doubles, Floats, Pixels
from cbir.features.handcrafted.preprocessing import IMAGE_SIDE
from cbir.jit import compile_kernel

# Neighbouring pixels often share a bin. With a histogram per lane, their additions can overlap.
_LANE_COUNT = 4
_UNIT_WEIGHTS = np.ones(IMAGE_SIDE**2, np.float32)


def bin_colours(pixels: Pixels, bin_counts: tuple[int, int, int]) -> Pixels:
    """Return each pixel's flat index in a grid of `bin_counts` equal bins per channel."""
    bin_indices = np.empty(pixels.shape[:2], np.uint8)
    _fill_colour_bins(pixels.ravel(), *bin_counts, bin_indices.ravel())
    return bin_indices


@compile_kernel(_nrt=False)
def _fill_colour_bins(
    pixels: Pixels, first_count: int, second_count: int, third_count: int, bin_indices: Pixels
) -> None:
    for index in range(len(bin_indices)):
        # Numba widens to 64 bits. The masks let LLVM vectorise with 16.
        first = pixels[3 * index] * (first_count & 255) >> 8
        second = pixels[3 * index + 1] * (second_count & 255) >> 8
        third = pixels[3 * index + 2] * (third_count & 255) >> 8
        bin_indices[index] = (first * second_count + second) * third_count + third


def compute_histogram(
    bin_indices: Pixels, bin_count: int, weights: Floats = _UNIT_WEIGHTS
) -> Doubles:
    """Return the sum of `weights` in each bin. Both arrays are flat, with at most one per pixel."""
    histogram = np.empty(bin_count)
    _accumulate_weights(bin_indices, weights, np.zeros(256 * _LANE_COUNT), histogram)
    return histogram


@compile_kernel(_nrt=False)
def _accumulate_weights(
    bin_indices: Pixels, weights: Floats, lanes: Doubles, histogram: Doubles
) -> None:
    group_count = len(bin_indices) // _LANE_COUNT
    for group in range(group_count):
        for lane in range(_LANE_COUNT):
            index = _LANE_COUNT * group + lane
            lanes[_LANE_COUNT * bin_indices[index] + lane] += weights[index]
    for index in range(_LANE_COUNT * group_count, len(bin_indices)):
        lanes[_LANE_COUNT * bin_indices[index]] += weights[index]
    for bin_index in range(len(histogram)):
        total = 0.0
        for lane in range(_LANE_COUNT):
            total += lanes[_LANE_COUNT * bin_index + lane]
        histogram[bin_index] = total
