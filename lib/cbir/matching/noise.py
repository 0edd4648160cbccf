"""Test whether two aligned images differ by no more than compression and resampling explain.

The difference is low-pass filtered into a few bands and pooled into blocks. Every block of every
band must stay within its tolerance, so one changed character fails a page. Levels are 0 to 255.
"""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from cbir.arrays import Floats, Pixels
from cbir.images.frames import compute_luma

BLOCK_SIDE = 4
_SQUARE_3, _SQUARE_4 = np.ones((3, 3), np.uint8), np.ones((BLOCK_SIDE,) * 2, np.uint8)
_RGB_TO_YCBCR = np.array(
    [[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32
)
_ROUNDING_ERROR = 1.5
_MAX_UNEXPLAINED_VARIANCE = 0.1
_PATCHY_OUTLIER_FLOOR = 0.55


class NoiseModel(NamedTuple):
    """The known causes of a difference between two aligned images."""

    quantization_step: float  # as in `Encoding.quantization_step`
    is_resampled: bool
    is_patchy: bool = False  # it may be absent from most blocks, and at full strength in a few
    palette_error: Floats | None = None  # per block: the distance to the nearest palette color


class _Band(NamedTuple):
    """The terms of a block's tolerance, and the limits on error over tolerance.

    The values are just above the errors of JPEG, WebP, AVIF, palettes and resizing on photographs.
    """

    flat_quantization: float  # × the quantization step, in a block with no contrast
    max_quantization: float  # × the quantization step
    resampling: float  # × the block's contrast
    subsampling: float  # × its color contrast; clipping turns a chroma error into a luma error
    palette: float  # × the palette error
    max_mean_ratio: float
    outlier_floor: float  # the worst ratio may be this much plus `outlier_slope` × the mean ratio
    outlier_slope: float


_FINE_LUMA = _Band(0.2, 1.05, 0.1, 0.2, 2.0, 0.34, 0.2, 4.5)
_COARSE_LUMA = _Band(0.12, 0.25, 0.02, 0.05, 1.5, 0.35, 0.35, 7.0)
_CHROMA = _Band(0.25, 0.6, 0.02, 0.04, 1.0, 0.3, 0.35, 5.0)


def is_within_noise(expected: Pixels, actual: Pixels, noise: NoiseModel) -> bool:
    """Return whether `actual` is `expected` plus `noise`. Both are (height, width, 3) RGB."""
    expected_blocks, actual_blocks = map(_average_ycbcr, (expected, actual))
    difference = _blur_values(actual_blocks - expected_blocks)
    if not _has_same_structure(expected_blocks, difference, noise):
        return False
    expected_luma = compute_luma(expected)
    contrast, errors = _measure_contrast(expected_luma), np.abs(difference)
    ranges = cv2.morphologyEx(expected_blocks, cv2.MORPH_GRADIENT, _SQUARE_3)
    color_ranges = np.maximum(ranges[..., 1], ranges[..., 2])
    color_contrast = np.asarray(cv2.dilate(color_ranges, _SQUARE_3), np.float32)
    color_errors = np.maximum(errors[..., 1], errors[..., 2])
    if not (
        _is_within_band(_COARSE_LUMA, errors[..., 0], contrast, color_contrast, noise)
        and _is_within_band(_CHROMA, color_errors, color_contrast, color_contrast, noise)
    ):
        return False
    fine_difference = _blur_values(
        cv2.subtract(compute_luma(actual), expected_luma, dtype=cv2.CV_32F)
    )
    if noise.is_resampled:
        fine_difference = _remove_sharpening(fine_difference, expected_luma)
    fine_errors = pool_maximum(np.abs(fine_difference, out=fine_difference))
    return _is_within_band(_FINE_LUMA, fine_errors, contrast, color_contrast, noise)


def _has_same_structure(blocks: Floats, difference: Floats, noise: NoiseModel) -> bool:
    """Compare `difference` with the contrast of `blocks`, which may be only a few levels."""
    (bias, deviation), contrast = cv2.meanStdDev(difference), cv2.meanStdDev(blocks)[1]
    palette_error = 0.0 if noise.palette_error is None else float(noise.palette_error.mean())
    # JPEG rounds the mean of a block to an eighth of its lowest step, whatever the content.
    max_bias = 1.2 + 0.06 * noise.quantization_step + 0.12 * palette_error
    max_variance = _MAX_UNEXPLAINED_VARIANCE * np.sum(contrast**2) + 1e-4
    return bool(np.abs(bias).max() < max_bias and np.sum(deviation**2) < max_variance)


def _is_within_band(
    band: _Band, errors: Floats, contrast: Floats, color_contrast: Floats, noise: NoiseModel
) -> bool:
    """Return whether the `errors` of all blocks are within tolerance, with no outlier."""
    step = noise.quantization_step
    tolerance = np.minimum(
        band.flat_quantization * step + 0.3 * contrast, band.max_quantization * step
    )
    tolerance += _ROUNDING_ERROR + band.resampling * noise.is_resampled * contrast
    tolerance += band.subsampling * bool(step) * color_contrast
    if noise.palette_error is not None:
        tolerance += band.palette * noise.palette_error
    ratios = errors / tolerance
    # Weight by contrast: blank regions have no noise, and would dilute the mean around text.
    weights = np.minimum(contrast, 40) ** 2 + 0.01
    mean_ratio = float(np.vdot(ratios, weights) / weights.sum())
    # Noise affects all blocks, so an outlier block is a change of content.
    floor = _PATCHY_OUTLIER_FLOOR if noise.is_patchy else band.outlier_floor
    limit = min(1.0, floor + band.outlier_slope * mean_ratio)
    return bool(mean_ratio <= band.max_mean_ratio and ratios.max() <= limit)


def average_blocks(pixels: Pixels) -> Floats:
    """Return the mean of each 4 × 4 block. Partial blocks replicate the border."""
    height, width = pixels.shape[:2]
    if height % BLOCK_SIDE or width % BLOCK_SIDE:
        bottom, right = -height % BLOCK_SIDE, -width % BLOCK_SIDE
        pixels = np.asarray(cv2.copyMakeBorder(pixels, 0, bottom, 0, right, cv2.BORDER_REPLICATE))
    for _ in range(2):  # OpenCV has a fast path for halving
        pixels = np.asarray(cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA))
    return pixels.astype(np.float32)


def _average_ycbcr(pixels: Pixels) -> Floats:
    return np.asarray(cv2.transform(average_blocks(pixels), _RGB_TO_YCBCR))


def _blur_values(values: NDArray[Any]) -> Floats:
    return np.asarray(cv2.GaussianBlur(values, (3, 3), 0))


def pool_maximum(values: NDArray[Any]) -> Floats:
    """Return the maximum of each 4 × 4 block."""
    maxima = cv2.dilate(values, _SQUARE_4, anchor=(0, 0))
    return np.ascontiguousarray(maxima[::BLOCK_SIDE, ::BLOCK_SIDE], np.float32)


def _measure_contrast(luma: Pixels) -> Floats:
    """Return the range of `luma` around each block, as far as a JPEG block's ringing reaches."""
    maxima, minima = pool_maximum(luma), -pool_maximum(~luma) + 255
    return np.asarray(cv2.dilate(maxima, _SQUARE_3) - cv2.erode(minima, _SQUARE_3))


def _remove_sharpening(difference: Floats, luma: Pixels) -> Floats:
    """Subtract the best-fitting multiple of the Laplacian, by which resampling kernels differ."""
    laplacian = _blur_values(cv2.Laplacian(luma, cv2.CV_32F, borderType=cv2.BORDER_REPLICATE))
    weight = np.vdot(difference, laplacian) / (np.vdot(laplacian, laplacian) + 1)
    return np.asarray(cv2.scaleAdd(laplacian, -float(np.clip(weight, -0.25, 0.15)), difference))
