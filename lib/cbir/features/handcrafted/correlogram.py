"""The colour autocorrelogram (Huang et al., 1997)."""

from functools import cache
from typing import Any

import cv2
import numpy as np

from cbir.arrays import Floats, Ints, Pixels
from cbir.features.handcrafted.histogram import bin_colours, compute_histogram
from cbir.features.handcrafted.preprocessing import IMAGE_SIDE, PreprocessedImage
from cbir.jit import compile_kernel

COLOUR_COUNT = 64
# Exceeds an image's total of matches, so that one weighted histogram counts matches and pixels.
_PIXEL_WEIGHT = 1 << 22


def compute_correlogram(image: PreprocessedImage, distances: list[int]) -> Floats:
    """Return, per 4 × 4 × 4 RGB colour, the probability that a pixel's neighbour has that colour.

    Shape (64,), range [0, 1], and 0 for an absent colour. Unlike in the paper, the neighbours are
    only the four horizontal and vertical ones at each of `distances`, and all distances are
    averaged. The image is reflected at its borders.
    """
    padding = max(distances)
    colours = bin_colours(image.rgb, (4, 4, 4))
    padded_colours: Any = cv2.copyMakeBorder(
        colours, padding, padding, padding, padding, cv2.BORDER_REFLECT_101
    )
    padded_side = len(padded_colours)
    offsets = _list_offsets(padded_side, *distances)
    weights = np.empty(IMAGE_SIDE**2, np.float32)
    scratch = np.zeros(IMAGE_SIDE * padded_side, np.uint8)
    _count_matches(padded_colours.ravel(), padding, offsets, scratch, weights)
    histogram = compute_histogram(colours.ravel(), COLOUR_COUNT, weights)
    pixel_counts, match_counts = np.divmod(histogram, _PIXEL_WEIGHT)
    return np.asarray(match_counts / np.maximum(pixel_counts * len(offsets), 1), np.float32)


@cache
def _list_offsets(row_length: int, *distances: int) -> Ints:
    return np.outer(distances, [-1, 1, -row_length, row_length]).ravel()


@compile_kernel(_nrt=False)
def _count_matches(
    colours: Pixels, padding: int, offsets: Ints, match_counts: Pixels, weights: Floats
) -> None:
    """Fill `weights` with `_PIXEL_WEIGHT` plus each pixel's number of equal pixels at `offsets`.

    `colours` is flat and padded. `match_counts` is a zeroed scratch buffer with padded rows.
    """
    padded_side = IMAGE_SIDE + 2 * padding
    start = padding * (padded_side + 1)
    for offset in offsets:
        # An unsigned index needs no test for wraparound, so LLVM vectorises the loop.
        centre, neighbour = np.uint64(start), np.uint64(start + offset)
        for index in range(np.uint64(len(match_counts) - 2 * padding)):
            match_counts[index] += colours[centre + index] == colours[neighbour + index]
    for y in range(IMAGE_SIDE):
        for x in range(IMAGE_SIDE):
            match_count = np.float32(match_counts[np.uint64(y * padded_side) + np.uint64(x)])
            weights[y * IMAGE_SIDE + x] = match_count + np.float32(_PIXEL_WEIGHT)
