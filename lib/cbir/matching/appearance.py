"""Model the two color changes allowed in a copy: a brightness curve, and palette quantization."""

import cv2
import numpy as np
from PIL import Image

from cbir.arrays import Floats, Pixels
from cbir.matching.noise import average_blocks, pool_maximum

_MIN_GAIN, _MAX_GAIN = 0.75, 1.35
_MAX_OFFSET = 45
_MIN_BRIGHTNESS_CHANGE = 1.5
_MAX_BACKGROUND_FRACTION = 0.4
_MIN_TEXTURED_FRACTION = 0.12
_MAX_PALETTE_ERROR = 45


def match_brightness(source: Pixels, target: Pixels) -> Pixels:
    """Return `source` under the gain and offset that fit `target`, or unchanged if none fit."""
    source_levels, target_levels = (
        cv2.cvtColor(average_blocks(pixels), cv2.COLOR_RGB2GRAY) for pixels in (source, target)
    )
    differences = np.abs(target_levels - source_levels)
    if abs(target_levels.mean() - source_levels.mean()) < _MIN_BRIGHTNESS_CHANGE:
        return source
    # An unchanged light background means that the subject changed, not the exposure.
    if (
        np.mean((differences < _MIN_BRIGHTNESS_CHANGE) & (source_levels > 128))
        > _MAX_BACKGROUND_FRACTION
    ):
        return source
    # Without texture, brightness is the content: a darker gradient is a different image.
    if np.mean(np.abs(cv2.Laplacian(source_levels, -1)) > 3) < _MIN_TEXTURED_FRACTION:
        return source
    peaks = pool_maximum(cv2.max(source, target))
    is_unclipped = np.maximum(np.maximum(peaks[..., 0], peaks[..., 1]), peaks[..., 2]) < 250
    if is_unclipped.sum() < 16:
        return source
    x, y = source_levels[is_unclipped], target_levels[is_unclipped]
    gain = np.vdot(x - x.mean(), y - y.mean()) / (len(x) * x.var() + 1)
    offset = y.mean() - gain * x.mean()
    if not (_MIN_GAIN < gain < _MAX_GAIN and abs(offset) < _MAX_OFFSET):
        return source
    curve = np.rint(gain * np.arange(256) + offset).clip(0, 255).astype(np.uint8)
    return np.asarray(cv2.LUT(source, curve))


def measure_palette_error(source: Pixels, target: Pixels) -> Floats | None:
    """Return the block distances of `source` to the colors of `target`, or None if it has > 256."""
    if (colors := Image.fromarray(target).getcolors(256)) is None:
        return None
    palette = Image.new("P", (1, 1))
    palette.putpalette(np.ravel([color for _, color in colors]).tolist())
    nearest = Image.fromarray(source).quantize(palette=palette, dither=Image.Dither.NONE)
    errors = cv2.absdiff(np.asarray(nearest.convert("RGB")), source)
    distances = cv2.GaussianBlur(cv2.transform(errors, np.full((1, 3), 0.5)), (3, 3), 0)
    block_errors = pool_maximum(distances)
    # Dithering and fast quantizers also choose colors other than the nearest.
    return np.asarray(np.minimum(block_errors + 0.8 * block_errors.mean(), _MAX_PALETTE_ERROR))
