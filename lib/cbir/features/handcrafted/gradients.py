"""Co-occurrence of gradient orientations, based on CoHOG (Watanabe et al., 2009)."""

from typing import cast

import cv2
import numpy as np

from cbir.arrays import Floats, Pixels
from cbir.features.handcrafted.histogram import compute_histogram
from cbir.features.handcrafted.preprocessing import IMAGE_SIDE, PreprocessedImage
from cbir.jit import compile_kernel


def compute_gradient_cooccurrence(
    image: PreprocessedImage, orientation_count: int, distance: int
) -> Floats:
    """Return orientation co-occurrence matrices at a vertical, then a horizontal `distance`.

    Flattened from (2, orientation_count, orientation_count). Each matrix sums to 1, or to 0 for a
    flat image. Straight edges fall on the diagonal, curves next to it, and clutter uniformly.
    Unlike in the paper, there are two offsets and no spatial blocks, orientations are unsigned, and
    a pair is weighted by the geometric mean of its gradient magnitudes.
    """
    dx, dy = np.empty((2, IMAGE_SIDE, IMAGE_SIDE), np.float32)
    _fill_differences(image.grey, dx, dy)
    magnitudes, angles = cast(tuple[Floats, Floats], cv2.cartToPolar(dx, dy))
    pair_bins = np.zeros((2, IMAGE_SIDE**2), np.uint8)
    pair_weights = np.zeros((2, IMAGE_SIDE**2), np.float32)
    orientations = np.empty(IMAGE_SIDE**2, np.uint8)
    _pair_gradients(
        magnitudes.ravel(),
        angles.ravel(),
        orientation_count,
        distance,
        orientations,
        pair_bins,
        pair_weights,
    )
    matrices = np.array(
        [compute_histogram(pair_bins[i], orientation_count**2, pair_weights[i]) for i in range(2)]
    )
    matrices /= np.maximum(matrices.sum(1, keepdims=True), 1)
    return matrices.astype(np.float32).ravel()


@compile_kernel(_nrt=False)
def _pair_gradients(
    magnitudes: Floats,
    angles: Floats,
    orientation_count: int,
    distance: int,
    orientations: Pixels,
    pair_bins: Pixels,
    pair_weights: Floats,
) -> None:
    """Fill the bin and the weight of each pixel's vertical and horizontal pair, if it has one.

    `magnitudes` is modified, and `orientations` is a scratch buffer.
    """
    bins_per_radian, count = np.float32(orientation_count / np.pi), np.uint8(orientation_count)
    for index in range(IMAGE_SIDE * IMAGE_SIDE):
        magnitudes[index] = np.sqrt(magnitudes[index])
        orientation = np.uint8(np.int32(angles[index] * bins_per_radian + np.float32(0.5)))
        for _ in range(2):  # an angle is at most 2π, and `%` is not vectorised
            orientation = np.uint8(orientation - count) if orientation >= count else orientation
        orientations[index] = orientation
    for axis in range(2):
        # An unsigned index needs no test for wraparound, so LLVM vectorises the loop.
        offset = np.uint64(distance if axis else distance * IMAGE_SIDE)
        for pixel in range(np.uint64(IMAGE_SIDE * IMAGE_SIDE) - offset):
            pair_bins[axis, pixel] = orientations[pixel] * count + orientations[pixel + offset]
            pair_weights[axis, pixel] = magnitudes[pixel] * magnitudes[pixel + offset]
    for y in range(IMAGE_SIDE):
        for x in range(IMAGE_SIDE - distance, IMAGE_SIDE):
            pair_weights[1, y * IMAGE_SIDE + x] = 0  # the pair wraps around the right border


@compile_kernel(_nrt=False)
def _fill_differences(grey: Pixels, dx: Floats, dy: Floats) -> None:
    """Fill `dx` and `dy` with central differences. At a border, reflection makes them 0."""
    last = IMAGE_SIDE - 1
    for y in range(IMAGE_SIDE):
        above, below = (y - 1, y + 1) if 0 < y < last else (y, y)
        for x in range(IMAGE_SIDE):
            dy[y, x] = np.float32(grey[below, x]) - np.float32(grey[above, x])
        for x in range(1, last):
            dx[y, x] = np.float32(grey[y, x + 1]) - np.float32(grey[y, x - 1])
        dx[y, 0] = dx[y, last] = 0
