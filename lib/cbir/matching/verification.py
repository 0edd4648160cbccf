"""Verify on the pixels that one frame is another one re-encoded, resized, cropped or brightened.

The test is asymmetric: the source must explain everything in the copy, and not the reverse.
"""

from collections.abc import Iterator
from math import hypot
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from cbir.arrays import Doubles, Pixels
from cbir.images.frames import Frame
from cbir.matching.alignment import FULL_BOX, Box, find_crop, may_be_aligned
from cbir.matching.appearance import match_brightness, measure_palette_error
from cbir.matching.fidelity import has_extra_detail, is_finer, is_quantized_photo, simulate_encoding
from cbir.matching.noise import NoiseModel, is_within_noise

MAX_AREA_RATIO = 1.02  # a copy with more pixels than this, relative to its source, is enlarged
_UNKNOWN_QUANTIZATION_STEP = 24.0  # for WebP, AVIF and HEIF; JPEG quality 30 has 27
_MAX_QUANTIZATION_STEP = 40.0  # JPEG quality 20; a coarser step would mask a changed character
_MAX_AXIS_SCALE = 1.25
_MAX_STRETCH = 1.03  # of a drawing, in addition to rounding
_MAX_DRAWING_PALETTE_ERROR = 7.0
_MAX_LABEL_RANGE = 32
_MIN_IMPROVEMENT = 0.85
# The likeliest first. None is bilinear with no antialiasing, which is OpenCV's default.
_KERNELS = (
    Image.Resampling.BICUBIC,
    Image.Resampling.LANCZOS,
    Image.Resampling.BILINEAR,
    Image.Resampling.BOX,
    Image.Resampling.NEAREST,
    None,
)


class _Prediction(NamedTuple):
    """The expected pixels of a copy that is resampled from the source with `kernel`."""

    kernel: Image.Resampling | None
    pixels: Pixels
    encoded: Pixels | None  # `pixels` after the copy's JPEG encoding, if that is the better model
    is_brightened: bool
    error: float  # the norm of the difference from the copy


def find_source_box(source: Frame, copy: Frame) -> Box | None:
    """Return the box of `source` from which `copy` derives, or None if there is none."""
    if may_be_aligned(source, copy) and is_derived(source, copy, FULL_BOX):
        return FULL_BOX
    box = find_crop(source, copy)
    return box if box and is_derived(source, copy, box) else None


def is_derived(source: Frame, copy: Frame, box: Box) -> bool:
    """Return whether `box` of `source` explains `copy`, compared at the resolution of `copy`."""
    edges = np.multiply(box, source.size * 2)
    scales = np.divide(copy.size, edges[2:] - edges[:2]) * source.scale / copy.scale
    is_stretched = scales.max() > scales.min() * (_MAX_STRETCH + 1 / min(copy.size))
    is_magnified = scales.prod() > MAX_AREA_RATIO or scales.max() > _MAX_AXIS_SCALE
    is_resized = bool(np.abs(scales - 1).max() > 1e-3 or np.abs(edges - edges.round()).max() > 1e-3)
    # In a drawing, the proportions, size and position of a shape are the content.
    if not source.is_photographic and (is_stretched or (is_resized and box != FULL_BOX)):
        return False
    if (is_magnified and copy.scale < 1) or (copy.alpha is not None and source.alpha is None):
        return False
    is_resampled = is_resized or copy.scale < 1 or source.scale < 1
    noise = NoiseModel(_combine_steps(source, copy, float(scales.min())), is_resampled)
    may_be_better = bool(is_magnified) or (not is_resized and _may_be_finer(copy, source))
    for prediction in _iterate_predictions(source, copy, edges, is_resized):
        is_match = prediction.error == 0 or (
            _is_color_match(source, copy, prediction, noise, is_resized)
            and not (may_be_better and has_extra_detail(copy, prediction.pixels))
        )
        if is_match:
            return _is_alpha_match(source, copy, edges, prediction, noise)
    return False


def _iterate_predictions(
    source: Frame, copy: Frame, edges: Doubles, is_resized: bool
) -> Iterator[_Prediction]:
    """Yield renderings of `source` as `copy`, each a clearly better fit than the one before.

    A worse fit is skipped, since its noise could hide the change that a better fit has shown.
    """
    min_error = np.inf
    for kernel in _KERNELS if is_resized else _KERNELS[:1]:
        pixels = rendered = _render_region(source.pixels, edges, copy.size, kernel)
        if source.is_photographic and source.alpha is None:
            pixels = match_brightness(rendered, copy.pixels)
        error, encoded = cv2.norm(pixels, copy.pixels), None
        is_brightened = pixels is not rendered
        if copy.encoding.quantization_tables and copy.scale == 1 and not is_brightened:
            # This often reproduces the noise itself, and always the bias of clipped ringing.
            simulated = simulate_encoding(pixels, copy)
            simulated_error = cv2.norm(simulated, copy.pixels)
            if simulated_error < _MIN_IMPROVEMENT * error or not source.is_photographic:
                error, encoded = simulated_error, simulated
        if error < _MIN_IMPROVEMENT * min_error:
            min_error = error
            yield _Prediction(kernel, pixels, encoded, is_brightened, error)


def _is_color_match(
    source: Frame, copy: Frame, prediction: _Prediction, noise: NoiseModel, is_resized: bool
) -> bool:
    expected = prediction.pixels
    if prediction.encoded is not None:
        # An inexact prediction rounds scattered coefficients the other way. An exact one differs
        # only where the content does.
        differing_count = int(np.count_nonzero(prediction.encoded != copy.pixels))
        is_inexact = source.is_photographic and differing_count > 0.03 * copy.pixels.size
        return is_within_noise(
            prediction.encoded, copy.pixels, noise._replace(is_patchy=is_inexact)
        )
    if copy.encoding.is_lossy:
        # On the block grid of an earlier JPEG, most blocks may be stored with no further loss.
        is_on_grid = bool(copy.encoding.quantization_tables) and not noise.is_resampled
        return is_within_noise(expected, copy.pixels, noise._replace(is_patchy=is_on_grid))
    if np.ptp(expected) < _MAX_LABEL_RANGE:  # one level may be one class of a mask, and not noise
        return False
    if copy.has_palette and (is_resized or not source.has_palette or is_quantized_photo(copy)):
        errors = measure_palette_error(expected, copy.pixels)
        if errors is not None and _may_quantize(source, float(errors.mean())):
            noise = noise._replace(is_patchy=True, palette_error=errors)
            return is_within_noise(expected, copy.pixels, noise)
    if is_resized:
        return is_within_noise(expected, copy.pixels, noise)
    # A lossless file has no noise. Only a fitted brightness curve may round differently.
    return prediction.is_brightened and cv2.norm(expected, copy.pixels, cv2.NORM_INF) <= 2


def _is_alpha_match(
    source: Frame, copy: Frame, edges: Doubles, prediction: _Prediction, noise: NoiseModel
) -> bool:
    if source.alpha is None:
        return True
    if copy.alpha is None:  # flattened on white, so the result must not be blank
        return bool(np.ptp(prediction.pixels))
    expected = _render_region(source.alpha, edges, copy.size, prediction.kernel)
    if not (noise.is_resampled or copy.encoding.is_lossy or copy.has_palette):
        return bool(np.array_equal(expected, copy.alpha))
    return is_within_noise(np.dstack([expected] * 3), np.dstack([copy.alpha] * 3), noise)


def _may_be_finer(copy: Frame, source: Frame) -> bool:
    """Return whether lossy `copy` may have detail that `source` lacks at the same resolution."""
    if copy.encoding.quantization_tables:
        return not is_finer(source, copy)
    return copy.encoding.is_lossy and is_finer(copy, source)


def _may_quantize(source: Frame, mean_error: float) -> bool:
    """Allow any palette for a photo, but for a drawing only a close one of a lossless `source`."""
    if source.is_photographic:
        return True
    return not source.encoding.is_lossy and mean_error < _MAX_DRAWING_PALETTE_ERROR


def _combine_steps(source: Frame, copy: Frame, scale: float) -> float:
    """Return the quantization step that accounts for the noise between the two frames.

    Two exports of one original each have their own noise. A `source` far noisier than `copy` does
    not cover it, so its contribution is capped.
    """
    copy_step, source_step = (
        _UNKNOWN_QUANTIZATION_STEP if step is None else step
        for step in (copy.encoding.quantization_step, source.encoding.quantization_step)
    )
    source_contribution = min(source_step * min(1, scale), copy_step / 2 + 4)
    return min(hypot(copy_step, source_contribution), _MAX_QUANTIZATION_STEP)


def _render_region(
    pixels: Pixels, edges: Doubles, size: tuple[int, int], kernel: Image.Resampling | None
) -> Pixels:
    """Resample the rectangle `edges` (left, top, right, bottom) of `pixels` to `size`."""
    left, top, right, bottom = rounded = edges.round().astype(int)
    is_crop = (right - left, bottom - top) == size and np.abs(edges - rounded).max() <= 1e-3
    if is_crop:
        return pixels[top:bottom, left:right]
    if kernel is None:
        return np.asarray(cv2.resize(pixels[top:bottom, left:right], size))
    return np.asarray(Image.fromarray(pixels).resize(size, kernel, tuple(edges), reducing_gap=4))
