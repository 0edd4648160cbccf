"""The HSV colour histogram."""

from math import prod

import numpy as np

from cbir.arrays import Floats
from cbir.features.handcrafted.histogram import bin_colours, compute_histogram
from cbir.features.handcrafted.preprocessing import IMAGE_SIDE, PreprocessedImage


def compute_hsv_histogram(image: PreprocessedImage, bin_counts: tuple[int, int, int]) -> Floats:
    """Return the fraction of pixels in each bin of hue × saturation × value.

    Flattened from shape `bin_counts`; sums to 1. The bins of each channel have equal widths, and
    there are at most 256 in all.
    """
    bin_indices = bin_colours(image.hsv, bin_counts).ravel()
    return (compute_histogram(bin_indices, prod(bin_counts)) / IMAGE_SIDE**2).astype(np.float32)
