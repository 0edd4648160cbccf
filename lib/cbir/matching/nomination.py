"""Nominate pairs from their stored thumbnails. Verification on the files confirms them."""

import numpy as np
from numpy.typing import NDArray

from cbir.arrays import Floats, Pixels
from cbir.matching.crops import (
    MIN_SEARCH_CORRELATION,
    NO_CROP,
    average_to_grid,
    refine_crops,
    search_crops,
)

_BATCH_SIZE = 64  # pairs whose working arrays stay in the processor's cache
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_MAX_UNALIGNED_RESIDUAL = 10.0  # times the tolerance; no crop explains more
_MAX_MEAN_DIFFERENCE = 48
_MAX_RESIDUAL = 0.12  # of the contrast
_RESIDUAL_FLOOR = 2.0  # levels


def may_be_copies(first: Pixels, second: Pixels) -> NDArray[np.bool_]:
    """Return a mask of the thumbnail pairs (count, 32, 32, 3) where one may crop to the other."""
    is_nominated = np.zeros(len(first), bool)
    for start in range(0, len(first), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        a, b = (np.moveaxis(x[batch], -1, 1).astype(np.float32, "C") for x in (first, second))
        a_grid, b_grid = average_to_grid(a, NO_CROP), average_to_grid(b, NO_CROP)
        residuals = _measure_residuals(a_grid, b_grid)
        is_similar = residuals < 1
        for outer, inner, inner_grid in ((a, b, b_grid), (b, a, a_grid)):
            if len(indices := np.flatnonzero(~is_similar & (residuals < _MAX_UNALIGNED_RESIDUAL))):
                is_similar[indices] = _may_be_crop(
                    outer[indices], inner[indices], inner_grid[indices]
                )
        is_nominated[batch] = is_similar
    return is_nominated


def _may_be_crop(outer: Floats, inner: Floats, inner_grid: Floats) -> NDArray[np.bool_]:
    outer_luma, inner_luma = (np.einsum("c,ncyx->nyx", _LUMA, images) for images in (outer, inner))
    crops, correlations = search_crops(outer_luma, inner_luma)
    is_crop = correlations > MIN_SEARCH_CORRELATION
    if len(indices := np.flatnonzero(is_crop)):
        crops = refine_crops(outer_luma[indices], inner_luma[indices], crops[indices])
        grids = average_to_grid(outer[indices], crops[:, None])
        is_crop[indices] = _measure_residuals(grids, inner_grid[indices]) < 1
    return is_crop


def _measure_residuals(first: Floats, second: Floats) -> Floats:
    """Return residual over tolerance for grids (count, 3, 8, 8), after fitting gain and offset."""
    a, b = (grids.reshape(len(grids), -1) for grids in (first, second))
    a_mean, b_mean = a.mean(axis=1, keepdims=True), b.mean(axis=1, keepdims=True)
    a, b = a - a_mean, b - b_mean
    a_norm, b_norm = (np.sqrt(np.mean(x * x, axis=1, keepdims=True) + 1) for x in (a, b))
    gain = np.sqrt(b_norm / a_norm).clip(0.85, 1.18)
    residual = np.sqrt(np.mean((a * gain - b / gain) ** 2, axis=1, keepdims=True))
    tolerance = _RESIDUAL_FLOOR + _MAX_RESIDUAL * np.minimum(a_norm, b_norm)
    ratios = np.maximum(residual / tolerance, np.abs(a_mean - b_mean) / _MAX_MEAN_DIFFERENCE)
    return np.asarray(ratios[:, 0])
