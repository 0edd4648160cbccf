"""Reduce an image of any mode, bit depth and colour profile, and convert it to 8-bit sRGB."""

import io
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from cbir.images import hdr
from cbir.images.background import flatten_alpha
from cbir.images.cicp import get_cicp

_STRIP_PIXELS = 1 << 21  # converted per step, so that a large image is never copied whole
_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)


def convert_to_opaque_srgb(image: Image.Image, factor: tuple[int, int]) -> Image.Image:
    """Return `convert_to_srgb(image, factor)` as RGB, with any alpha channel flattened."""
    reduced = convert_to_srgb(image, factor)
    return reduced if reduced.mode == "RGB" else flatten_alpha(reduced)


def convert_to_srgb(image: Image.Image, factor: tuple[int, int]) -> Image.Image:
    """Reduce the loaded `image` by `factor` (x, y) and convert it to 8-bit sRGB.

    Returns RGB, or RGBA with straight alpha. That may be `image` itself, which is not modified.
    """
    reduced = _reduce_image(image, factor)
    alpha = reduced.getchannel("A") if reduced.mode in ("RGBA", "LA") else None
    if alpha is not None:
        reduced = reduced.convert(reduced.mode[:-1])
    profile = image.info.get("icc_profile")
    transform = _build_icc_transform(profile, reduced.mode) if isinstance(profile, bytes) else None
    if cicp := get_cicp(image):
        reduced = reduced.convert("RGB")
        render = partial(hdr.render_srgb, cicp=cicp, peak=hdr.measure_peak(reduced, cicp))
        reduced = _convert_in_strips(reduced, (1, 1), render)
    elif transform is not None:
        reduced = transform.apply(reduced)
    elif reduced.mode != "RGB":
        reduced = reduced.convert("RGB")
    if alpha is not None:
        reduced.putalpha(alpha)
    return reduced


def is_srgb(image: Image.Image) -> bool:
    """Return False if `image` declares a non-sRGB color space or HDR, which sRGB would clip."""
    profile = image.info.get("icc_profile")
    has_transform = isinstance(profile, bytes) and _build_icc_transform(profile, "RGB") is not None
    return not has_transform and get_cicp(image) is None


def is_high_depth_white_is_zero(image: Image.Image) -> bool:
    """Return whether `image` is a WhiteIsZero TIFF of over 8 bits, which Pillow does not invert."""
    tags = getattr(image, "tag_v2", {})
    return _is_high_depth_grey(image) and tags.get(Tag.PhotometricInterpretation) == 0


def _is_high_depth_grey(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _reduce_image(image: Image.Image, factor: tuple[int, int]) -> Image.Image:
    """Return `image` reduced by `factor`, in one of the modes RGB, RGBA, L, LA and CMYK."""
    if _is_high_depth_grey(image):
        black, white = _find_grey_range(image)
        if is_high_depth_white_is_zero(image):
            black, white = white, black
        return _convert_in_strips(image, factor, partial(_scale_to_8_bit, black, white))
    if image.has_transparency_data:
        mode = "LA" if image.mode in ("1", "L", "LA", "La") else "RGBA"
    elif image.mode in ("RGB", "L", "CMYK"):
        return image if factor == (1, 1) else image.reduce(factor)
    else:
        mode = "L" if image.mode == "1" else "RGB"
    return _convert_in_strips(image, factor, lambda strip: strip.convert(mode))


def _list_strip_boxes(image: Image.Image, row_multiple: int) -> list[tuple[int, int, int, int]]:
    row_count = row_multiple * max(1, _STRIP_PIXELS // (image.width * row_multiple))
    tops = range(0, image.height, row_count)
    return [(0, top, image.width, min(top + row_count, image.height)) for top in tops]


def _convert_in_strips(
    image: Image.Image, factor: tuple[int, int], convert: Callable[[Image.Image], Image.Image]
) -> Image.Image:
    # `reduce` weights colours by alpha, so the colour of transparent pixels does not bleed.
    boxes = _list_strip_boxes(image, factor[1])
    strips = [convert(image.crop(box)).reduce(factor) for box in boxes]
    reduced = Image.new(strips[0].mode, (strips[0].width, sum(strip.height for strip in strips)))
    for index, strip in enumerate(strips):
        reduced.paste(strip, (0, index * strips[0].height))
    return reduced


def _find_grey_range(image: Image.Image) -> tuple[float, float]:
    """Return the black and white levels of `image`. Sensors often use only 10, 12 or 14 bits."""
    minimum, maximum = np.inf, -np.inf
    for box in _list_strip_boxes(image, 1):
        values = np.asarray(image.crop(box))
        if (values := values[np.isfinite(values)]).size:
            minimum, maximum = min(minimum, float(values.min())), max(maximum, float(values.max()))
    if minimum >= maximum:
        minimum, maximum = 0, max(maximum, 0)
    # Measurements, such as heights or temperatures, have no white level: use their full range.
    if minimum < 0 or 1 < maximum < 64 or maximum > _WHITE_LEVELS[-1]:
        return minimum, maximum
    return 0, next(white for white in _WHITE_LEVELS if maximum <= white)


def _scale_to_8_bit(black: float, white: float, strip: Image.Image) -> Image.Image:
    values = np.asarray(strip)
    levels = np.nan_to_num((values - np.float64(black)) * (255 / (white - black)), copy=False)
    grey = Image.fromarray(levels.clip(0, 255).round().astype(np.uint8))
    if "transparency" in strip.info:
        grey.putalpha(Image.fromarray(values != strip.info["transparency"]))
    return grey


@lru_cache(16)
def _build_icc_transform(profile: bytes, mode: str) -> Any:
    """Return the transform from `profile` to sRGB, or None if it is the identity.

    An invalid `profile` also returns None, since viewers ignore it.
    """
    from PIL import ImageCms

    try:
        source, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(source, srgb, mode, "RGB")
    except OSError, ImageCms.PyCMSError:
        return None
    cube = np.mgrid[0:256:17, 0:256:17, 0:256:17].reshape(3, 64, 64).T.astype(np.uint8)
    probe = Image.fromarray(cube).convert(mode)
    difference = np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).max() > 1 else None
