"""Choose the background for an image with transparency."""

import cv2
import numpy as np
from PIL import Image

_MIN_WHITE_LEVEL = 235
_MIN_ALPHA_RANGE = 16
_MIN_WHITE_FRACTION = 0.75
_MIN_WHITE_OUTLINE_FRACTION = 0.9
_MIN_TRANSPARENT_FRACTION = 0.25


def flatten_alpha(image: Image.Image) -> Image.Image:
    """Composite the RGBA `image` on white, or on black if white would hide its shape."""
    return composite_on(image, "black" if is_white_shape(image) else "white")


def composite_on(image: Image.Image, color: str) -> Image.Image:
    """Return the RGBA `image` as RGB, over a background of `color`."""
    background = Image.new("RGB", image.size, color)
    return Image.composite(image.convert("RGB"), background, image.getchannel("A"))


def is_white_shape(image: Image.Image) -> bool:
    """Return whether the RGBA `image` is a white icon or logo, whose content is its alpha.

    A cutout of a photo, outlined clip art and a white page with rounded corners are not.
    """
    pixels = np.asarray(image)
    alpha = pixels[..., 3]
    min_alpha, max_alpha = int(alpha.min()), int(alpha.max())
    if max_alpha - min_alpha < _MIN_ALPHA_RANGE:
        return False
    is_shape = alpha > (min_alpha + max_alpha) // 2
    is_white = pixels[..., :3].min(axis=2) >= _MIN_WHITE_LEVEL
    white_fraction = is_white[is_shape].mean()
    if white_fraction == 1:
        return True
    if white_fraction < _MIN_WHITE_FRACTION or 1 - is_shape.mean() < _MIN_TRANSPARENT_FRACTION:
        return False
    is_interior = cv2.erode(is_shape.astype(np.uint8), np.ones((3, 3), np.uint8)) > 0
    return bool(is_white[is_shape & ~is_interior].mean() >= _MIN_WHITE_OUTLINE_FRACTION)
