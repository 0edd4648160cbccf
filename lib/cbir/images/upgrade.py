"""Detect the files that decoder version 1 misread, so that its indexes need no rebuild."""

from cbir.images.background import is_white_shape
from cbir.images.cicp import get_cicp
from cbir.images.colour import convert_to_srgb, is_high_depth_white_is_zero
from cbir.images.decode import choose_reduction, open_image


def is_misread_by_version_1(data: bytes, size: tuple[int, int]) -> bool:
    """Return whether `decode_image(data, size)` returned different pixels in version 1.

    Reads only the header, unless the image has transparency. Raises UnreadableImageError.
    """
    with open_image(data, size) as image:
        if get_cicp(image) or is_high_depth_white_is_zero(image):
            return True
        if not image.has_transparency_data:
            return False
        image.load()
        reduced = convert_to_srgb(image, choose_reduction(image, size))
        return reduced.mode == "RGBA" and is_white_shape(reduced)
