"""Wavelet moments."""

from functools import cache

import numpy as np

from cbir.arrays import Floats
from cbir.features.handcrafted.preprocessing import PreprocessedImage, compute_row_moments
from cbir.jit import compile_kernel

_TAP_COUNT = 6
_PADDING = 2  # the taps of output i cover the inputs from 2i - 2 to 2i + 3


def compute_wavelet_moments(image: PreprocessedImage, level_count: int) -> Floats:
    """Return each subband's mean magnitude, then each subband's standard deviation.

    Shape (2 × (3 × level_count + 1),), non-negative. The subbands are those of
    `pywt.wavedec2(..., "coif1", "periodization")`: horizontal, vertical and diagonal detail per
    level, finest level first, then the approximation. That function takes 0.4 ms per image, so the
    transform is a compiled kernel.
    """
    approximation, moments_by_level = image.intensity, []
    for level in range(level_count):
        side = len(approximation) // 2
        subbands = np.empty((4, side, side), np.float32)
        padded_row = np.empty(2 * (side + _PADDING), np.float32)
        _transform_plane(approximation, _load_filter_bank(), padded_row, subbands)
        approximation = subbands[3]
        measured = subbands if level == level_count - 1 else subbands[:3]
        moments_by_level.append(compute_row_moments(measured.reshape(-1, side * side)))
    means, magnitudes, squares = np.concatenate(moments_by_level, axis=1)
    deviations = np.sqrt(np.maximum(squares - means * means, 0))
    return np.concatenate([magnitudes, deviations], dtype=np.float32)


@cache
def _load_filter_bank() -> Floats:
    """Return the low-pass and high-pass coif1 filters, with shape (2, 6)."""
    # Imported late, because only this descriptor needs it.
    import pywt

    wavelet = pywt.Wavelet("coif1")
    # `_transform_plane` correlates, which is a convolution with the reversed filter.
    return np.array([wavelet.dec_lo[::-1], wavelet.dec_hi[::-1]], np.float32)


@compile_kernel(_nrt=False, fastmath=True)
def _transform_plane(plane: Floats, filters: Floats, padded_row: Floats, subbands: Floats) -> None:
    """Fill `subbands` with the horizontal, vertical and diagonal detail, and the approximation.

    `plane` is square, and its side is a power of two. `padded_row` is a scratch buffer.
    """
    side = len(plane)
    for y in range(side // 2):
        for column_filter in range(2):
            for x in range(side):
                total = np.float32(0)
                for tap in range(_TAP_COUNT):
                    row = np.uint64((2 * y + tap - _PADDING) & (side - 1))
                    total += filters[column_filter, tap] * plane[row, x]
                padded_row[x + _PADDING] = total
            for x in range(_PADDING):
                padded_row[x] = padded_row[side + x]
                padded_row[side + _PADDING + x] = padded_row[_PADDING + x]
            for row_filter in range(2):
                subband = (column_filter + 2 * row_filter - 1) & 3
                for x in range(side // 2):
                    total = np.float32(0)
                    for tap in range(_TAP_COUNT):
                        total += filters[row_filter, tap] * padded_row[np.uint64(2 * x + tap)]
                    subbands[subband, y, x] = total
