"""Decode an image file to upright sRGB pixels, as a viewer displays it."""

import io
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import IO, Any, NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cbir.arrays import Pixels
from cbir.errors import InsufficientMemoryError, UnreadableImageError, UsageError
from cbir.images import formats, jpeg, png
from cbir.images.cicp import attach_cicp
from cbir.images.colour import convert_to_opaque_srgb
from cbir.images.exif import Exif, read_exif
from cbir.images.missing_codecs import create_missing_codec_error, indicates_missing_codec
from cbir.images.pillow_settings import (
    fits_host_pixel_limit,
    muted_decoders,
    raised_pixel_limit,
    raised_png_chunk_limit,
)

DECODER_VERSION = 2  # of the pixels that `decode_image` returns; stored in the index
COMPATIBLE_VERSIONS = (1, DECODER_VERSION)  # see `upgrade.is_misread_by_version_1`
THUMBNAIL_SIDE = 32
MAX_FILE_BYTES = formats.MAX_FILE_BYTES

_MAX_LONG_SIDE = 8192  # a longer side is reduced on its own if the other side is too short
_UNSUPPORTED_MESSAGE = re.compile("unsupported|cannot handle|pixel mode|samples per pixel", re.I)

Edges = tuple[float, float, float, float]  # left, top, right, bottom


@dataclass(frozen=True, eq=False)
class DecodedImage:
    """`pixels` are upright, opaque sRGB, and reduced; `width` and `height` are the full size."""

    pixels: Pixels
    width: int
    height: int
    format: str
    date_taken: datetime | None = None
    is_from_camera: bool = False
    overhang: Edges = (0, 0, 0, 0)  # of `pixels` past the image, since reducing rounds sides up
    detail: DecodedImage | None = None  # the same image at `detail_size`, if that was requested

    @cached_property
    def thumbnail(self) -> Pixels:
        """The whole image, resized to a square of `THUMBNAIL_SIDE`."""
        pixels: Any = self.pixels
        if any(self.overhang):  # crop it, so that copies of different sizes align
            left, top, right, bottom = self.overhang
            height, width, _ = pixels.shape
            x_scale, y_scale = 1 - (left + right) / width, 1 - (top + bottom) / height
            matrix = np.array(
                [[x_scale, 0, left + (x_scale - 1) / 2], [0, y_scale, top + (y_scale - 1) / 2]]
            )
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            pixels = cv2.warpAffine(
                pixels, matrix, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE
            )
        return cast(Pixels, cv2.resize(pixels, (THUMBNAIL_SIDE,) * 2, interpolation=cv2.INTER_AREA))


class _Draft(NamedTuple):
    image: Image.Image
    full_size: tuple[int, int]
    extent: tuple[float, float]  # `full_size` in the pixels of `image`, before rounding up


class _ZeroCopyBytesIO(io.BytesIO):
    def getbuffer(self) -> memoryview:
        """Avoid BytesIO's copy of the whole file. Pillow reads only the buffer's length."""
        return memoryview(self.getvalue())


def decode_image(
    data: bytes | IO[bytes], size: tuple[int, int], detail_size: tuple[int, int] | None = None
) -> DecodedImage:
    """Decode `data`, reduced toward `size`, the minimum (long, short) sides in pixels.

    A file object must be seekable. Raises UnreadableImageError, whose message is the reason.
    `detail_size` does not change the pixels for `size`. Both come from one load, unless a JPEG's
    draft for `size` is too small for it.
    """
    with _open_draft(data, size) as draft:
        exif = load_pixels(draft.image)
        image = _create_decoded_image(draft, exif, size)
        if not detail_size:
            return image
        min_width, min_height = _orient_size(draft.image, detail_size)
        is_sufficient = draft.image.width >= min_width and draft.image.height >= min_height
        if is_sufficient or draft.image.size == draft.full_size:
            return replace(image, detail=_create_decoded_image(draft, exif, detail_size))
    return replace(image, detail=decode_image(data, detail_size))


@contextmanager
def open_image(data: bytes | IO[bytes], size: tuple[int, int]) -> Iterator[Image.Image]:
    """Yield the image in `data`: repaired, drafted toward `size`, limit-checked, not yet loaded.

    The block may `seek` and load it. Any exception in the block becomes UnreadableImageError.
    """
    with _open_draft(data, size) as draft:
        yield draft.image


@contextmanager
def _open_draft(data: bytes | IO[bytes], size: tuple[int, int]) -> Iterator[_Draft]:
    file = _ZeroCopyBytesIO(data) if isinstance(data, bytes | bytearray | memoryview) else data
    format_name = "image"
    with muted_decoders, ExitStack() as stack:
        try:
            file_size = file.seek(0, io.SEEK_END)
            format_name = formats.detect_format(file, file_size)
            if format_name == "PNG":
                stack.enter_context(raised_png_chunk_limit)
                if repaired := png.remove_invalid_chunks(file):
                    file = _ZeroCopyBytesIO(repaired)
            draft = _create_draft(format_name, file, file_size, size, stack)
            if format_name == "JPEG" and (repaired := jpeg.repair_end_marker(draft.image, file)):
                file = _ZeroCopyBytesIO(repaired)
                draft = _create_draft(format_name, file, file_size, size, stack)
            yield draft
        except Exception as error:  # Pillow raises errors of many types on a corrupt file
            raise _translate_error(error, format_name) from None


def _create_draft(
    format_name: str, file: IO[bytes], file_size: int, size: tuple[int, int], stack: ExitStack
) -> _Draft:
    image = _read_header(format_name, file, stack)
    attach_cicp(image, file)
    full_size = image.size
    extent = formats.draft_image(format_name, image, _orient_size(image, size), file_size)
    return _Draft(image, full_size, extent)


def _read_header(format_name: str, file: IO[bytes], stack: ExitStack) -> Image.Image:
    """Open `file`. If it exceeds the host program's pixel limit, override that on `stack`."""
    with suppress(Image.DecompressionBombError):
        image = formats.open_as_format(format_name, file)
        if fits_host_pixel_limit(image.width * image.height):
            return image
    stack.enter_context(raised_pixel_limit)
    return formats.open_as_format(format_name, file)


def load_image(image: bytes | Image.Image | NDArray[Any], size: tuple[int, int]) -> DecodedImage:
    """Decode bytes, a PIL image or an array as `decode_image` does. `image` is not modified."""
    if isinstance(image, bytes | bytearray | memoryview):
        return decode_image(image, size)
    if isinstance(image, np.ndarray):
        image = Image.fromarray(_convert_to_uint8(image))
    if not isinstance(image, Image.Image):
        raise UsageError(
            f"unsupported image type {type(image).__name__}: "
            "expected a path, bytes, a PIL image or an array"
        )
    if 0 in image.size:
        raise UsageError(f"unsupported image size {image.size}: expected at least 1 × 1 pixels")
    if file := _get_unloaded_file(image):
        position = file.tell()
        try:
            return decode_image(file, size)
        finally:
            file.seek(position)
    with muted_decoders:
        try:
            draft = _Draft(image, image.size, image.size)
            return _create_decoded_image(draft, load_pixels(image), size)
        except Exception as error:
            raise _translate_error(error, image.format or "image") from None


def _create_decoded_image(draft: _Draft, exif: Exif, size: tuple[int, int]) -> DecodedImage:
    """Reduce the loaded image of `draft` toward `size`, and apply its orientation."""
    image, full_size, extent = draft
    x_factor, y_factor = choose_reduction(image, size)
    reduced = convert_to_opaque_srgb(image, (x_factor, y_factor))
    overhang = 0.0, 0.0, reduced.width - extent[0] / x_factor, reduced.height - extent[1] / y_factor
    if exif.transpose is not None:
        reduced = reduced.transpose(exif.transpose)
        overhang = _transpose_edges(overhang, exif.transpose)
    width, height = full_size[::-1] if exif.swaps_axes else full_size
    pixels, format_name = np.asarray(reduced), image.format or ""
    return DecodedImage(
        pixels, width, height, format_name, exif.date_taken, exif.is_from_camera, overhang
    )


def choose_reduction(image: Image.Image, size: tuple[int, int]) -> tuple[int, int]:
    """Return the largest (x, y) factors that leave the loaded `image` at least `size`."""
    min_width, min_height = _orient_size(image, size)
    factor = max(1, min(image.width // min_width, image.height // min_height))
    x_factor, y_factor = (max(factor, side // max(_MAX_LONG_SIDE, *size)) for side in image.size)
    return x_factor, y_factor


def _transpose_edges(edges: Edges, transpose: Image.Transpose) -> Edges:
    left, top, right, bottom = edges
    grid = Image.fromarray(np.array([[0, top, 0], [left, 0, right], [0, bottom, 0]], np.float32))
    (_, top, _), (left, _, right), (_, bottom, _) = np.asarray(grid.transpose(transpose)).tolist()
    return left, top, right, bottom


def load_pixels(image: Image.Image) -> Exif:
    """Load `image`, and return its EXIF fields with the orientation that remains to apply."""
    if image.format == "TIFF":  # `load` applies the orientation and releases the file and its tags
        exif = read_exif(image)._replace(transpose=None, swaps_axes=False)
        image.load()
        return exif
    image.load()  # first, since a PNG's EXIF may follow its pixels
    return read_exif(image)


def _orient_size(image: Image.Image, size: tuple[int, int]) -> tuple[int, int]:
    return size if image.width >= image.height else size[::-1]


def _translate_error(error: Exception, format_name: str) -> UnreadableImageError:
    if isinstance(error, UnreadableImageError):
        return error
    if isinstance(error, Image.DecompressionBombError) and format_name in formats.FORMATS:
        return formats.create_pixel_limit_error(format_name)
    if isinstance(error, MemoryError):
        return InsufficientMemoryError("too large to decode in the available memory")
    if isinstance(error, OSError) and error.errno:
        return UnreadableImageError(f"cannot be read: {error.strerror}")
    message = " ".join(str(error).split())
    if indicates_missing_codec(error):
        return create_missing_codec_error(format_name, message)
    if "truncated" in message.lower():
        return UnreadableImageError(formats.TRUNCATED_REASON)
    if _UNSUPPORTED_MESSAGE.search(message):
        return UnreadableImageError(f"unsupported kind of {format_name}: {message}")
    return UnreadableImageError(f"corrupt {format_name}: {message or type(error).__name__}")


def _get_unloaded_file(image: Image.Image) -> IO[bytes] | None:
    """Return the file of `image` if it is opened but not loaded, and so cannot have been edited."""
    file = getattr(image, "fp", None)
    if file is None or getattr(file, "closed", False) or image._im is not None or image.tell():
        return None
    return file if image.format in (*formats.FORMATS, "MPO") else None


def _convert_to_uint8(array: NDArray[Any]) -> Pixels:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)) or not array.size:
        raise UsageError(
            f"unsupported image shape {array.shape}: expected non-empty (height, width), "
            "or (height, width, 3 or 4) for RGB or RGBA"
        )
    if array.dtype == np.uint8:
        return array
    if array.dtype == np.uint16:
        return cast(Pixels, np.rint(array / 257).astype(np.uint8))
    if array.dtype.kind in "bf" and array.min() >= 0 and array.max() <= 1:
        return cast(Pixels, np.rint(array * np.float32(255)).astype(np.uint8))
    raise UsageError(
        f"unsupported image dtype {array.dtype}: expected uint8, uint16, or float in [0, 1]"
    )
