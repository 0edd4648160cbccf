"""Select a region of a query image."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil
from numbers import Real
from typing import NamedTuple

import numpy as np

from cbir.errors import UsageError
from cbir.images.decode import DecodedImage

type CropInput = str | Sequence[float]


class Crop(NamedTuple):
    """In pixels of the upright image, at its full size. `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    def __str__(self) -> str:
        return ",".join(map(str, self))


def parse_crop(value: CropInput) -> Crop:
    """`value` is four whole numbers, or text with commas or spaces between them."""
    try:
        items = value.strip("[]() ").replace(",", " ").split() if isinstance(value, str) else value
        numbers = [float(item) for item in items if isinstance(item, str | Real)]
        crop = Crop(*map(round, numbers))
    except TypeError, ValueError, OverflowError:
        raise UsageError(f"crop is {value!r}; give LEFT,TOP,RIGHT,BOTTOM in pixels") from None
    if max(numbers) <= 1:
        raise UsageError(f"crop is {value!r}; give LEFT,TOP,RIGHT,BOTTOM in pixels, not fractions")
    if not (0 <= crop.left < crop.right and 0 <= crop.top < crop.bottom):
        raise UsageError(
            f"crop is {crop}; give LEFT,TOP,RIGHT,BOTTOM with 0 ≤ LEFT < RIGHT and 0 ≤ TOP < BOTTOM"
        )
    return crop


def decode_region(
    decode: Callable[[tuple[int, int]], DecodedImage], size: tuple[int, int], crop: Crop, name: str
) -> DecodedImage:
    """Return `crop` of the image `name`, at the resolution that `size` gives a whole image."""
    image = decode(size)
    if crop.right > image.width or crop.bottom > image.height:
        raise UsageError(
            f"crop is {crop}, and {name} has {image.width} × {image.height} pixels; "
            "give a region inside it"
        )
    width, height = crop.right - crop.left, crop.bottom - crop.top
    scale = min(max(size[0] / max(width, height), size[1] / min(width, height)), 1)
    if image.pixels.shape[1] < scale * image.width:
        sides = sorted((ceil(scale * image.width), ceil(scale * image.height)))
        image = decode((sides[1], sides[0]))
    left, top, right, bottom = image.overhang
    x_scale = (image.pixels.shape[1] - left - right) / image.width
    y_scale = (image.pixels.shape[0] - top - bottom) / image.height
    rows = slice(int(top + crop.top * y_scale), ceil(top + crop.bottom * y_scale))
    columns = slice(int(left + crop.left * x_scale), ceil(left + crop.right * x_scale))
    pixels = np.ascontiguousarray(image.pixels[rows, columns])
    return replace(image, pixels=pixels, width=width, height=height, overhang=(0, 0, 0, 0))
