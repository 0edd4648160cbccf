"""Region covariance (Tuzel et al., 2006) of position, colour and texture."""

from typing import Any

import cv2
import numpy as np

from cbir.arrays import Doubles, Floats, Ints
from cbir.features.handcrafted.preprocessing import (
    PreprocessedImage,
    compute_centre_weights,
    scale_to_unit,
)
from cbir.jit import compile_kernel

GRID_SIDE = 32
CELL_COUNT = GRID_SIDE**2
CHANNEL_COUNT = 21
# Added to each eigenvalue. It keeps the logarithm finite and suppresses noise in a flat channel.
MIN_VARIANCE = 3e-4

CELL_WEIGHTS = compute_centre_weights(GRID_SIDE).astype(np.float32).ravel()
_Y, _X = np.mgrid[-1 : 1 : GRID_SIDE * 1j, -1 : 1 : GRID_SIDE * 1j]
# The y coordinate and the distance from the centre, scaled to about the variance of colour. The x
# coordinate is omitted, because a horizontal flip does not change the category of a scene.
POSITION_CHANNELS = np.array([0.3 * _Y, 0.5 * np.hypot(_Y, _X)], np.float32).reshape(2, -1)

# Each row is an offset (dy, dx), then the weights of the pixels at -offset, 0 and +offset.
FILTERS = np.array(
    [
        [0, 0, 0, 1, 0],  # the pixel itself
        [0, 1, -1, 0, 1],  # first derivative in x
        [1, 0, -1, 0, 1],  # first derivative in y
        [1, 1, -1, 0, 1],  # first derivatives along the diagonals
        [1, -1, -1, 0, 1],
        [0, 1, 1, -2, 1],  # second derivative in x
        [1, 0, 1, -2, 1],  # second derivative in y
    ]
)

_UPPER_TRIANGLE = np.triu_indices(CHANNEL_COUNT)
# Off-diagonal entries occur twice in the matrix, so √2 preserves the Frobenius norm.
_TRIANGLE_WEIGHTS = np.where(_UPPER_TRIANGLE[0] == _UPPER_TRIANGLE[1], 1, np.sqrt(2))


def compute_region_covariance(image: PreprocessedImage) -> Floats:
    """Return the upper triangle of the matrix logarithm of the covariance of 21 channels.

    Shape (231,), signed. Unlike in the paper, the samples are centre-weighted grid cells, and the
    metric is log-Euclidean (Arsigny et al., 2007): after the logarithm, Euclidean distance compares
    covariances by ratio.
    """
    covariance = np.empty((CHANNEL_COUNT, CHANNEL_COUNT))
    _fill_covariance(_compute_channels(image), CELL_WEIGHTS, covariance)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance, "L")
    logarithm = (eigenvectors * np.log(eigenvalues + MIN_VARIANCE)) @ eigenvectors.T
    return np.asarray(logarithm[_UPPER_TRIANGLE] * _TRIANGLE_WEIGHTS, np.float32)


@compile_kernel(_nrt=False, fastmath=True)
def _fill_covariance(samples: Floats, weights: Floats, covariance: Doubles) -> None:
    """Fill the lower triangle of `covariance`. `samples` has a row per channel, and is modified."""
    for row in range(CHANNEL_COUNT):
        mean = np.float32(0)
        for cell in range(CELL_COUNT):
            mean += samples[row, cell] * weights[cell]
        for cell in range(CELL_COUNT):
            samples[row, cell] -= mean
    for row in range(CHANNEL_COUNT):
        for column in range(0, row + 1, 3):  # three columns share each load of the row
            first = second = third = np.float32(0)
            for cell in range(CELL_COUNT):
                weighted = samples[row, cell] * weights[cell]
                first += weighted * samples[column, cell]
                second += weighted * samples[column + 1, cell]
                third += weighted * samples[column + 2, cell]
            covariance[row, column] = first
            covariance[row, column + 1] = second
            covariance[row, column + 2] = third


def _compute_channels(image: PreprocessedImage) -> Floats:
    """Return position, colour and derivatives per cell: (CHANNEL_COUNT, CELL_COUNT)."""
    channels = np.empty((CHANNEL_COUNT, CELL_COUNT), np.float32)
    channels[:2] = POSITION_CHANNELS
    for index, plane in enumerate(scale_to_unit(image.half_size_planes)):
        responses = _filter_plane(plane, 3)
        channels[2 + index], channels[5 + 2 * index : 7 + 2 * index] = responses[0], responses[1:]
    responses = _filter_plane(image.intensity, 7)
    channels[11:17] = responses[1:]
    channels[17:] = _filter_plane(responses[0].reshape(GRID_SIDE, GRID_SIDE), 5)[1:]
    np.sqrt(channels[5:], out=channels[5:])
    return channels


def _filter_plane(plane: Floats, filter_count: int) -> Floats:
    """Return the mean magnitude in each cell of the first `filter_count` of `FILTERS`."""
    padded_plane: Any = cv2.copyMakeBorder(plane, 1, 1, 1, 1, cv2.BORDER_REPLICATE)
    column_sums = np.empty(GRID_SIDE * len(plane), np.float32)
    responses = np.empty((filter_count, CELL_COUNT), np.float32)
    _average_responses(padded_plane.ravel(), FILTERS, column_sums, responses)
    return responses


@compile_kernel(_nrt=False, fastmath=True)
def _average_responses(
    padded_plane: Floats, filters: Ints, column_sums: Floats, responses: Floats
) -> None:
    """`column_sums` is a scratch buffer with a row per row of cells, whose side is 1, 2 or 4."""
    side = len(column_sums) // GRID_SIDE
    cell_side = side // GRID_SIDE
    for index in range(len(responses)):
        offset = filters[index, 0] * (side + 2) + filters[index, 1]
        scale = 1 / cell_side**2
        previous_weight = np.float32(filters[index, 2] * scale)
        centre_weight = np.float32(filters[index, 3] * scale)
        next_weight = np.float32(filters[index, 4] * scale)
        for x in range(len(column_sums)):
            column_sums[x] = 0
        for y in range(side):
            # An unsigned index needs no test for wraparound, so LLVM vectorises the loop.
            start, row = (y + 1) * (side + 2) + 1, np.uint64(y * GRID_SIDE // side * side)
            previous, centre = np.uint64(start - offset), np.uint64(start)
            following = np.uint64(start + offset)
            for column in range(np.uint64(side)):
                column_sums[row + column] += abs(
                    previous_weight * padded_plane[previous + column]
                    + centre_weight * padded_plane[centre + column]
                    + next_weight * padded_plane[following + column]
                )
        for cell in range(CELL_COUNT):  # LLVM makes a loop of each branch
            if cell_side == 1:
                total = column_sums[cell]
            elif cell_side == 2:
                total = column_sums[2 * cell] + column_sums[2 * cell + 1]
            else:
                total = column_sums[4 * cell] + column_sums[4 * cell + 1]
                total += column_sums[4 * cell + 2] + column_sums[4 * cell + 3]
            responses[index, cell] = total
