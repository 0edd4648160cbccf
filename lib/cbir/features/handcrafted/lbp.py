"""Local binary patterns (Ojala et al., 1996)."""

import numpy as np

from cbir.arrays import Floats, Pixels
from cbir.features.handcrafted.histogram import compute_histogram
from cbir.features.handcrafted.preprocessing import (
    IMAGE_SIDE,
    PreprocessedImage,
    compute_centre_weights,
)
from cbir.jit import compile_kernel

# (y, x) in the 3 × 3 neighbourhood: clockwise from the top left, most significant bit first.
NEIGHBOURS = ((0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0))
NEIGHBOUR_OFFSETS = np.array([y * IMAGE_SIDE + x for y, x in NEIGHBOURS], np.uint16)
# In the flat image, the neighbourhoods that wrap around the right border have weight 0.
NEIGHBOURHOOD_COUNT = (IMAGE_SIDE - 2) * IMAGE_SIDE - 2
PIXEL_WEIGHTS = np.pad(compute_centre_weights(IMAGE_SIDE - 2), (0, 2)).astype(np.float32).ravel()


def compute_lbp_histogram(image: PreprocessedImage, margin: int) -> Floats:
    """Return the histogram of 8-neighbour local binary patterns.

    Shape (256,); sums to 1. Unlike in the paper, pixels are centre-weighted, and a bit is set only
    if the neighbour is brighter by more than `margin` grey levels, so that noise in a smooth region
    does not change its pattern.
    """
    patterns = np.empty(NEIGHBOURHOOD_COUNT, np.uint8)
    _fill_patterns(image.grey.ravel(), margin, patterns)
    return compute_histogram(patterns, 256, PIXEL_WEIGHTS).astype(np.float32)


@compile_kernel(_nrt=False)
def _fill_patterns(grey: Pixels, margin: int, patterns: Pixels) -> None:
    for index in range(NEIGHBOURHOOD_COUNT):
        # Numba widens to 64 bits. With byte operands, LLVM vectorises 32 pixels at a time.
        threshold = np.uint8(min(grey[index + IMAGE_SIDE + 1] + (margin & 255), 255))
        pattern = np.uint8(0)
        for bit in range(8):
            is_brighter = grey[index + NEIGHBOUR_OFFSETS[bit]] > threshold
            pattern = np.uint8(pattern | np.uint8(is_brighter) << (7 - bit))
        patterns[index] = pattern
