"""Divide a page's byte budget among its pictures, and encode each picture within its limits."""

import io
import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import PIL.Image

from cbir.arrays import Pixels

# For the base64 data of all pictures. With markup and MIME encoding, an email stays below 20 MB.
PAGE_BUDGET_BYTES = 12_000_000

_PRIORITY_WEIGHT = 3  # relative to a picture without priority
_MIN_BYTES_PER_SQUARED_SIDE = 0.04  # of a scanned document; a photo takes about 4 times as many
_MIN_CUBIC_SCALE = 0.7  # cubic interpolation is fast and keeps text sharp, but aliases below this
_JPEG_QUALITY = 76
_REDUCED_JPEG_QUALITY = 50  # for the same bytes, text is more legible than with fewer pixels


class PictureLimits(NamedTuple):
    max_side: int  # the longer side, in pixels
    max_bytes: int  # of the JPEG


_MAX_LIMITS = PictureLimits(1200, 120_000)
_MAX_PRIORITY_LIMITS = PictureLimits(1600, 360_000)


def get_thumbnail_limits(has_priority: bool) -> PictureLimits:
    """Return the limits of a picture that is displayed only as a thumbnail."""
    return PictureLimits(440 if has_priority else 240, _MAX_LIMITS.max_bytes)


def allocate_limits(priority_flags: Sequence[bool]) -> list[PictureLimits]:
    """Return the limits of each picture of a page, given whether each has priority."""
    weights = [_PRIORITY_WEIGHT if has_priority else 1 for has_priority in priority_flags]
    bytes_per_weight = PAGE_BUDGET_BYTES // 4 // max(sum(weights), 1) * 3  # before base64
    limits = []
    for has_priority, weight in zip(priority_flags, weights, strict=True):
        max_limits = _MAX_PRIORITY_LIMITS if has_priority else _MAX_LIMITS
        max_bytes = min(bytes_per_weight * weight, max_limits.max_bytes)
        max_side = round(math.sqrt(max_bytes / _MIN_BYTES_PER_SQUARED_SIDE))
        limits.append(PictureLimits(min(max_side, max_limits.max_side), max_bytes))
    return limits


def encode_within_limits(pixels: Pixels, limits: PictureLimits) -> tuple[bytes, tuple[int, int]]:
    """Return `pixels` as a JPEG, and its size. Reduce the quality first, then the resolution."""
    side = min(limits.max_side, max(pixels.shape[:2]))
    image = _resize_pixels(pixels, side)
    jpeg_bytes = _encode_jpeg(image, _JPEG_QUALITY)
    if len(jpeg_bytes) > limits.max_bytes:
        jpeg_bytes = _encode_jpeg(image, _REDUCED_JPEG_QUALITY)
    while len(jpeg_bytes) > limits.max_bytes and side > 1:
        # The byte count falls more slowly than the area. The margin usually avoids a second pass.
        side = max(int(0.97 * side * (limits.max_bytes / len(jpeg_bytes)) ** 0.65), 1)
        image = _resize_pixels(pixels, side)
        jpeg_bytes = _encode_jpeg(image, _REDUCED_JPEG_QUALITY)
    return jpeg_bytes, image.size


def _resize_pixels(pixels: Pixels, long_side: int) -> PIL.Image.Image:
    height, width, _ = pixels.shape
    scale = long_side / max(width, height)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    interpolation = cv2.INTER_CUBIC if scale >= _MIN_CUBIC_SCALE else cv2.INTER_AREA
    return PIL.Image.fromarray(cv2.resize(pixels, size, interpolation=interpolation))


def _encode_jpeg(image: PIL.Image.Image, quality: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality, optimize=True)
    return buffer.getvalue()
