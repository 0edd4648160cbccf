"""A joint histogram of opponent-colour differences between adjacent pixels."""

import numpy as np

from cbir.arrays import Floats, Pixels
from cbir.features.handcrafted.histogram import compute_histogram
from cbir.features.handcrafted.preprocessing import IMAGE_SIDE, PreprocessedImage
from cbir.jit import compile_kernel

# Inclusive upper bin edges for a difference in R + G + B, in R − G and in R + G − 2B. The bins are
# narrowest near zero, because most differences are small.
BRIGHTNESS_EDGES = (9, 34, 99)
RED_GREEN_EDGES = (-7, -2, 1, 6)
YELLOW_BLUE_EDGES = (-15, -4, 3, 14)
BIN_COUNT = 4 * 5 * 5
SIDE = IMAGE_SIDE // 2


def compute_edge_histogram(image: PreprocessedImage) -> Floats:
    """Return the histogram of vertical and horizontal pixel differences, at half size.

    Shape (100,), for brightness × red–green × yellow–blue; sums to 1. Each difference is the
    brighter pixel minus the darker one. A shadow edge changes only the brightness, whereas an
    object boundary usually changes all three channels.
    """
    planes = image.half_size_planes.ravel()
    vertical, horizontal = np.empty((2, SIDE, SIDE), np.uint8)
    _bin_differences(planes, SIDE, vertical.ravel())
    _bin_differences(planes, 1, horizontal.ravel())
    bin_indices = np.concatenate([vertical[:-1], horizontal[:, :-1]], axis=None)
    return (compute_histogram(bin_indices, BIN_COUNT) / len(bin_indices)).astype(np.float32)


@compile_kernel(_nrt=False)
def _bin_differences(planes: Pixels, offset: int, bin_indices: Pixels) -> None:
    """Bin the difference from each pixel of the flat `planes` to the one `offset` after it."""
    area, shifted = SIDE * SIDE, planes[offset:]
    for index in range(area - offset):
        red = np.int16(shifted[index]) - np.int16(planes[index])
        green = np.int16(shifted[index + area]) - np.int16(planes[index + area])
        blue = np.int16(shifted[index + 2 * area]) - np.int16(planes[index + 2 * area])
        sign = -1 if np.int16(red + green + blue) < 0 else 1
        brightness = np.int16(sign * (red + green + blue))
        red_green = np.int16(sign * (red - green))
        yellow_blue = np.int16(sign * (red + green - 2 * blue))
        bin_index = np.int64(0)
        for edge_index in range(3):
            bin_index += 25 * (brightness > BRIGHTNESS_EDGES[edge_index])
        for edge_index in range(4):
            bin_index += 5 * (red_green > RED_GREEN_EDGES[edge_index])
            bin_index += yellow_blue > YELLOW_BLUE_EDGES[edge_index]
        bin_indices[index] = bin_index
