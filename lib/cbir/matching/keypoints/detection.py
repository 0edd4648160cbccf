"""Detect blobs as maxima of the determinant of the Hessian in a Gaussian scale space."""

from itertools import pairwise
from math import sqrt
from typing import NamedTuple

import cv2
import numpy as np

from cbir.arrays import Floats, Ints, Pixels
from cbir.jit import compile_kernel

BASE_SIGMA = 1.3  # the blur of each octave's first level, in its pixels
LEVELS_PER_OCTAVE = 2

_INPUT_SIGMA = 0.5
_MIN_OCTAVE_SIDE = 12
_MIN_RESPONSE = 0.3  # in squared grey levels; JPEG noise on a flat area stays below it
_GRID_CELL_COUNT = 80
_SIGMAS = BASE_SIGMA * 2 ** (np.arange(LEVELS_PER_OCTAVE + 2) / LEVELS_PER_OCTAVE)


class Blobs(NamedTuple):
    """`x`, `y` and `sigma` are in pixels of the image, whose first pixel is centred on (0, 0)."""

    x: Floats
    y: Floats
    sigma: Floats
    octave: Ints


def build_scale_space(grey: Pixels) -> list[Floats]:
    """Return the (level, y, x) array of each octave. Each has half the size of the one before."""
    octaves: list[Floats] = []
    image = grey.astype(np.float32)
    while min(image.shape) >= _MIN_OCTAVE_SIDE:
        levels = np.empty((len(_SIGMAS), *image.shape), np.float32)
        if octaves:
            levels[0] = image
        else:
            _blur_image(image, _INPUT_SIGMA, BASE_SIGMA, levels[0])
        for index, sigmas in enumerate(pairwise(_SIGMAS)):
            _blur_image(levels[index], *sigmas, levels[index + 1])
        octaves.append(levels)
        image = levels[LEVELS_PER_OCTAVE, ::2, ::2]
    return octaves


def detect_blobs(octaves: list[Floats], max_count: int, crowding: float = 0.5) -> Blobs:
    """Return up to `max_count` blobs of a non-empty scale space, the most repeatable first.

    A blob's contrast is divided by its rank in its cell of a grid, to the power `crowding`. Text
    has more contrast than a photo, and would otherwise take all the keypoints.
    """
    maxima = [_find_octave_maxima(levels) for levels in octaves]
    octave = np.repeat(np.arange(len(octaves)), list(map(len, maxima)))
    x, y, level, response = np.concatenate(maxima).T
    step = (1 << octave).astype(np.float32)
    x, y, sigma = x * step, y * step, BASE_SIGMA * np.exp2(level / LEVELS_PER_OCTAVE) * step
    score = np.sqrt(response)

    height, width = octaves[0].shape[1:]
    cell_side = sqrt(height * width / _GRID_CELL_COUNT)
    cells = (y / cell_side).astype(np.int64) * width + (x / cell_side).astype(np.int64)
    order = np.lexsort((-score, cells))
    ranks = np.arange(1, len(order) + 1) - np.searchsorted(cells[order], cells[order])
    order = order[np.argsort(-score[order] / ranks**crowding, kind="stable")[:max_count]]
    return Blobs(x[order], y[order], sigma[order], octave[order])


def _blur_image(image: Floats, sigma: float, output_sigma: float, output: Floats) -> None:
    extra_sigma = sqrt(output_sigma**2 - sigma**2)
    side = 2 * round(3 * extra_sigma) + 1
    cv2.GaussianBlur(image, (side, side), extra_sigma, output, borderType=cv2.BORDER_REPLICATE)


def _find_octave_maxima(levels: Floats) -> Floats:
    """Return a row of x, y, level and response for each maximum."""
    _, height, width = levels.shape
    responses = np.empty_like(levels)
    _fill_responses(levels, (_SIGMAS**4).astype(np.float32), responses)
    maxima = np.empty((LEVELS_PER_OCTAVE * height * width // 4, 4), np.float32)
    return maxima[: _fill_maxima(responses, np.empty(width, np.uint8), maxima)]


@compile_kernel(_nrt=False)
def _fill_responses(levels: Floats, normalisers: Floats, responses: Floats) -> None:
    """Leaves the outermost pixels of `responses` unset."""
    level_count, height, width = levels.shape
    for level in range(level_count):
        normaliser = normalisers[level]
        for y in range(height - 2):
            above, row, below = levels[level, y], levels[level, y + 1], levels[level, y + 2]
            output = responses[level, y + 1]
            for x in range(width - 2):
                twice_centre = row[x + 1] + row[x + 1]
                xx = row[x] + row[x + 2] - twice_centre
                yy = above[x + 1] + below[x + 1] - twice_centre
                xy = np.float32(0.25) * (above[x] - above[x + 2] - below[x] + below[x + 2])
                output[x + 1] = normaliser * (xx * yy - xy * xy)


@compile_kernel(_nrt=False)
def _fill_maxima(responses: Floats, is_peak: Pixels, maxima: Floats) -> int:
    """Write the interpolated maxima, and return their count. `is_peak` is a scratch row."""
    level_count, height, width = responses.shape
    count = 0
    for level in range(1, level_count - 1):
        for y in range(2, height - 2):
            above, below = responses[level, y - 1], responses[level, y + 1]
            row = responses[level, y]
            finer, coarser = responses[level - 1, y], responses[level + 1, y]
            for x in range(width - 4):  # has no branch, so that it is vectorised
                value = row[x + 2]
                is_peak[x] = (
                    (value > np.float32(_MIN_RESPONSE))
                    & (value > above[x + 1])
                    & (value > above[x + 2])
                    & (value > above[x + 3])
                    & (value > row[x + 1])
                    & (value >= row[x + 3])
                    & (value >= below[x + 1])
                    & (value >= below[x + 2])
                    & (value >= below[x + 3])
                    & (value > finer[x + 2])
                    & (value >= coarser[x + 2])
                )
            for index in range(width - 4):
                if is_peak[index]:
                    x = index + 2
                    value = row[x]
                    # The vertex of the parabola through three samples, along each axis.
                    left, right, top, bottom = row[x - 1], row[x + 1], above[x], below[x]
                    maxima[count, 0] = x + (left - right) / (2 * (left + right) - 4 * value)
                    maxima[count, 1] = y + (top - bottom) / (2 * (top + bottom) - 4 * value)
                    low, high = finer[x], coarser[x]
                    maxima[count, 2] = level + (low - high) / (2 * (low + high) - 4 * value)
                    maxima[count, 3] = value
                    count += 1
    return count
