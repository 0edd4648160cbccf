"""Override Pillow's process-wide settings during a decode, and restore them afterwards."""

import ctypes
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from PIL import Image, _imaging

from cbir.shared_context import SharedContext

# Pillow raises at twice this value, which is the largest `max_pixels` in `formats.FORMATS`.
_MAX_IMAGE_PIXELS = 1_000_000_000
_MAX_PNG_CHUNK_BYTES = 32 << 20

# With no handler at all, logging prints Pillow's errors. A program's own handlers still get them.
logging.getLogger("PIL").addHandler(logging.NullHandler())


@contextmanager
def _raise_pixel_limit() -> Iterator[None]:
    """Replace Pillow's limit, which is below a phone's 200 megapixels."""
    previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, _MAX_IMAGE_PIXELS
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = previous_limit


@contextmanager
def _raise_png_chunk_limit() -> Iterator[None]:
    """Replace Pillow's limit of 1 MB for a compressed XMP, Exif or ICC chunk."""
    from PIL import PngImagePlugin

    previous_limit = PngImagePlugin.MAX_TEXT_CHUNK
    PngImagePlugin.MAX_TEXT_CHUNK = max(previous_limit, _MAX_PNG_CHUNK_BYTES)
    try:
        yield
    finally:
        PngImagePlugin.MAX_TEXT_CHUNK = previous_limit


@contextmanager
def _mute_decoders() -> Iterator[None]:
    """Mute Pillow's warnings and libtiff's messages, since the skip reason reports the error."""
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", module=r"PIL\.|pillow_heif")
        if set_handler := _find_libtiff_handler_setter():
            stack.callback(set_handler, set_handler(None))
        yield


raised_pixel_limit = SharedContext(_raise_pixel_limit)
raised_png_chunk_limit = SharedContext(_raise_png_chunk_limit)
muted_decoders = SharedContext(_mute_decoders)


def fits_host_pixel_limit(pixel_count: int) -> bool:
    """Return whether an image of `pixel_count` pixels decodes without `raised_pixel_limit`."""
    limit = Image.MAX_IMAGE_PIXELS
    if raised_pixel_limit.reference_count:  # `limit` is another block's, which may exit first
        return False
    return limit is None or pixel_count <= limit // 2  # the AVIF decoder applies half of it


@cache
def find_libtiff_function(name: str) -> Any:
    """Return the function `name` of the libtiff that Pillow links, or None."""
    return getattr(ctypes.CDLL(_imaging.__file__), name, None)


@cache
def _find_libtiff_handler_setter() -> Any:
    """libtiff prints to stderr from C, and Pillow has no switch for it."""
    function = find_libtiff_function("TIFFSetErrorHandler")
    if function is not None:  # a build that links libtiff statically hides it
        function.argtypes, function.restype = [ctypes.c_void_p], ctypes.c_void_p
    return function
