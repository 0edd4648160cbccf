"""8-bit scalar quantisation of rows, and the distance bound that prunes rows by their codes.

A row r and a query q, both relative to the partition's centre, are quantised to r̂ and q̂, with
errors of norm e and f. If |q - r| ≤ R, then |q̂ - r̂| ≤ (R + f) + e, so for any s > 0

    |q̂ - r̂|² ≤ (1 + s)(R + f)² + (1 + 1/s)e²,  or
    |r̂|² - (1 + 1/s)e² - 2 q̂·r̂  ≤  (1 + s)(R + f)² - |q̂|².

The left side is the row's *score*: a bias, minus an exact integer dot product times the two
quantisation steps. The right side is the query's *threshold*. A row whose score exceeds the
threshold is pruned without computing its exact distance.

Cosine and the inner product become Euclidean on a sphere, and the query is scaled to its radius.
For cosine, rows are scaled to unit length. For the inner product, the radius is the largest norm,
and a shorter row gets one more coordinate, whose square is simply added to its bias.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cbir.arrays import Doubles, Floats, Ints
from cbir.errors import UsageError
from cbir.jit import compile_kernel, compile_subroutine
from cbir.knn.kernels.distances import (
    COSINE,
    INNER_PRODUCT,
    Matrix,
    compute_max_difference,
    sum_products,
)
from cbir.knn.kernels.simd import (
    BLOCK_WORD_COUNT,
    MASK_SIZE,
    MAX_HALF_NORM,
    TILE_SIZE,
    quantise_residuals,
    subtract_centre,
)

Words = NDArray[np.int32]

_SLACK = 1 / 70  # s in the module docstring. The bound is tightest where e / R = s.
_ROUNDING_TOLERANCE = 4e-6  # bounds the float32 error of a score, relative to |q̂|² + |r̂|²
_UNDERFLOW_TOLERANCE = 1e-30
_MAX_DIMENSION = 100_000  # keeps a dot product of codes within int32
_MAX_BIAS = 1e30
MAX_THRESHOLD = 3e38  # finite in float32, so that a row with an infinite bias is always pruned
_SIGN_BIT_MASK = np.int32(-0x7F7F7F80)  # 0x80808080: XOR with it adds 128 to each byte of a word
_CENTRE_SAMPLE_SIZE = 64


class Codes(NamedTuple):
    """The quantised rows of a partition."""

    centre: Doubles  # (1, dimension)
    scale: float  # the unit of length of scores and thresholds, which keeps them within float32
    norm: float  # the radius of the sphere, for cosine and the inner product
    tiles: Words  # (tile, word, row in the tile); a word contains four unsigned codes
    coefficients: Floats  # (2, row): biases and quantisation steps, padded to whole masks
    duplicate_counts: Ints  # per row, a lower bound on the number of equal earlier rows


class QuantisedRows(NamedTuple):
    """Buffers for `quantise_row`. A *slot* is a row of these."""

    residuals: Doubles  # (1, column)
    words: Words  # (slot, word): four signed codes each
    offsets: Words  # (slot, block): the initial value of each dot product


def encode_rows(rows: Matrix, family: int) -> Codes:
    row_count, dimension = rows.shape
    if dimension > _MAX_DIMENSION:
        raise UsageError(
            f"the vectors have dimension {dimension:,}, expected at most {_MAX_DIMENSION:,}"
        )
    padded_count = -(-row_count // MASK_SIZE) * MASK_SIZE
    tiles_shape = -(-row_count // TILE_SIZE), -(-dimension // 4), TILE_SIZE
    centre, duplicate_counts = np.zeros((1, dimension)), np.zeros(row_count, np.int64)
    tiles = _allocate_aligned_array(tiles_shape, np.int32)
    coefficients = _allocate_aligned_array((2, padded_count), np.float32)
    scale, norm = _fill_codes(rows, family, centre, tiles, coefficients, duplicate_counts)
    return Codes(centre, scale, norm, tiles, coefficients, duplicate_counts)


def _allocate_aligned_array(shape: tuple[int, ...], dtype: type[np.generic]) -> Matrix:
    """Return an uninitialised array of a 4-byte `dtype`, aligned to avoid cache-line splits."""
    size = math.prod(shape)
    buffer = np.empty(size + 15, dtype)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + size].reshape(shape)


@compile_subroutine(inline="always")
def allocate_quantised_rows(slot_count: int, dimension: int) -> QuantisedRows:
    padded_dimension = -(-dimension // 16) * 16
    block_count = -(-dimension // (4 * BLOCK_WORD_COUNT))
    return QuantisedRows(
        np.empty((1, padded_dimension), np.float64),
        np.empty((slot_count, padded_dimension // 4), np.int32),
        np.empty((slot_count, block_count), np.int32),
    )


@compile_subroutine(_nrt=False, forceinline=True)
def compute_row_scale(family: int, rows: Matrix, row: int, norm: float) -> float:
    """Return the factor that gives `rows[row]` the length `norm`, or 1 if `family` needs none."""
    if family != COSINE and family != INNER_PRODUCT:
        return 1.0
    squared_norm = sum_products(rows, row, rows, row)
    return norm / math.sqrt(squared_norm) if squared_norm else 0.0


@compile_subroutine(_nrt=False)
def quantise_row(
    rows: Matrix,
    row: int,
    row_scale: float,
    centre: Doubles,
    output: QuantisedRows,
    slot: int,
) -> tuple[float, float, float]:
    """Quantise `row_scale * rows[row] - centre` to codes within ±127, in `slot` of `output`.

    Returns the quantisation step, |r̂|² and e².
    """
    residuals, words, offsets = output
    dimension, block_size = rows.shape[1], 4 * BLOCK_WORD_COUNT
    max_value = max_square = 0.0
    for start in range(0, dimension, block_size):
        stop = min(start + block_size, dimension)
        value, square = subtract_centre(rows, row, row_scale, centre, start, stop, residuals)
        max_value, max_square = max(max_value, value), max(max_square, square)
    step = max(max_value * (1 / 127), math.sqrt(max_square) * (1 / MAX_HALF_NORM))
    inverse_step = 1 / step if step > 0 else 0.0
    squared_norm = squared_error = 0.0
    for start in range(0, dimension, block_size):
        stop = min(start + block_size, dimension)
        square, error = quantise_residuals(
            residuals, inverse_step, start, stop, words, offsets, slot
        )
        squared_norm, squared_error = squared_norm + square, squared_error + error
    # `quantise_residuals` computes the error in float32.
    squared_error += 1e-4 * dimension + 1e-3 * squared_error
    return step, squared_norm * step * step, squared_error * step * step


@compile_subroutine(_nrt=False, forceinline=True)
def compute_threshold(
    radius: float, squared_norm: float, error_norm: float, scale: float
) -> np.float32:
    """Return the maximum score of a row within `radius` of a query, given its |q̂|² and f."""
    bound = (1 + _SLACK + _ROUNDING_TOLERANCE) * (radius + error_norm) * (radius + error_norm)
    threshold = (bound - (1 - _ROUNDING_TOLERANCE) * squared_norm) / (scale * scale)
    threshold += _UNDERFLOW_TOLERANCE
    return np.float32(threshold if threshold < MAX_THRESHOLD else MAX_THRESHOLD)


@compile_kernel()
def _fill_codes(
    rows: Matrix,
    family: int,
    centre: Doubles,
    tiles: Words,
    coefficients: Floats,
    duplicate_counts: Ints,
) -> tuple[float, float]:
    """Fill the last four arguments, and return the `scale` and the `norm` of `Codes`."""
    row_count, dimension = rows.shape
    row_family = family if family == COSINE else -1  # only cosine scales the stored rows
    # The bound holds for any centre, and is tight for one near the mean.
    sampled_rows = range(0, row_count, row_count // _CENTRE_SAMPLE_SIZE + 1)
    for row in sampled_rows:
        weight = compute_row_scale(row_family, rows, row, 1.0) / len(sampled_rows)
        for column in range(dimension):
            centre[0, column] += weight * rows[row, column]
    squared_radius = 0.0 if family == INNER_PRODUCT else 1.0
    for row in range(row_count if family == INNER_PRODUCT else 0):
        squared_radius = max(squared_radius, sum_products(rows, row, rows, row))

    quantised = allocate_quantised_rows(1, dimension)
    biases_and_steps = np.empty((2, row_count), np.float64)
    last_row_by_bucket = np.empty((1, 2 * row_count + 1), np.int32)
    for index in range(last_row_by_bucket.size):
        last_row_by_bucket[0, index] = 0
    scale = 0.0
    for row in range(row_count):
        row_scale = compute_row_scale(row_family, rows, row, 1.0)
        step, squared_norm, squared_error = quantise_row(rows, row, row_scale, centre, quantised, 0)
        for word in range(tiles.shape[1]):
            unsigned_codes = quantised.words[0, word] ^ _SIGN_BIT_MASK
            tiles[row // TILE_SIZE, word, row % TILE_SIZE] = unsigned_codes
        bias = squared_norm
        if family == INNER_PRODUCT:
            bias += squared_radius - sum_products(rows, row, rows, row)
        bias = (1 - _ROUNDING_TOLERANCE) * bias - (1 + 1 / _SLACK) * squared_error
        biases_and_steps[0, row], biases_and_steps[1, row] = bias, step
        scale = max(scale, step)
        # Equal rows have equal biases, so the bits of the bias serve as a hash.
        bucket = np.float64(bias).view(np.int64) % last_row_by_bucket.size
        earlier_row = last_row_by_bucket[0, bucket]
        if (
            earlier_row < row
            and biases_and_steps[0, earlier_row] == bias
            and compute_max_difference(rows, row, rows, earlier_row) == 0
        ):
            duplicate_counts[row] = duplicate_counts[earlier_row] + 1
        last_row_by_bucket[0, bucket] = row
    scale = scale if scale > 0 else 1.0
    for row in range(coefficients.shape[1]):
        coefficients[0, row], coefficients[1, row] = math.inf, 0.0
        if row < row_count:
            coefficients[0, row] = min(biases_and_steps[0, row] / (scale * scale), _MAX_BIAS)
            coefficients[1, row] = biases_and_steps[1, row] / scale
    return scale, math.sqrt(squared_radius)
