"""Detect a file's format from its content, and check the decoding limits from its header."""

import struct
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from typing import IO, NamedTuple, cast

from PIL import Image, ImageFile
from PIL.ExifTags import Base as Tag

from cbir.errors import OversizedImageError, UnreadableImageError
from cbir.images import file_types
from cbir.images.missing_codecs import check_tiff_compression, create_missing_codec_error

MAX_FILE_BYTES = 1 << 30
MAX_MEMORY_BYTES = 1_200_000_000  # of a 2 GB worker, for the file and its pixels together
MAX_SIDE = 1_000_000
TRUNCATED_REASON = "truncated: the file ends inside its image data"

_RAW_INTERPRETATIONS = {32803, 34892}  # the photometric interpretations CFA and LinearRaw


class MemoryBudget(NamedTuple):
    """Replaces `MAX_MEMORY_BYTES`. `reserve_bytes` is called before each decode, and may block."""

    max_bytes: int
    reserve_bytes: Callable[[int], None]


memory_budget = ContextVar[MemoryBudget | None]("memory_budget", default=None)


class FormatSpec(NamedTuple):
    plugin: str
    class_name: str
    max_pixels: int
    bytes_per_pixel: int  # the decoder's peak, with its copies


FORMATS = {
    "JPEG": FormatSpec("PIL.JpegImagePlugin", "JpegImageFile", 2_000_000_000, 4),
    "PNG": FormatSpec("PIL.PngImagePlugin", "PngImageFile", 250_000_000, 4),
    "TIFF": FormatSpec("PIL.TiffImagePlugin", "TiffImageFile", 250_000_000, 4),
    "BMP": FormatSpec("PIL.BmpImagePlugin", "BmpImageFile", 250_000_000, 4),
    "GIF": FormatSpec("PIL.GifImagePlugin", "GifImageFile", 250_000_000, 4),
    "WEBP": FormatSpec("PIL.WebPImagePlugin", "WebPImageFile", 250_000_000, 12),
    "AVIF": FormatSpec("PIL.AvifImagePlugin", "AvifImageFile", 250_000_000, 12),
    "HEIF": FormatSpec("pillow_heif.as_plugin", "HeifImageFile", 250_000_000, 8),
}


def check_file_size(file_size: int) -> None:
    if file_size > MAX_FILE_BYTES:
        raise OversizedImageError(f"over the limit of {MAX_FILE_BYTES >> 30} GiB for one file")


def detect_format(file: IO[bytes], file_size: int) -> str:
    """Return the key in `FORMATS` for `file`. Raises UnreadableImageError if it is rejected."""
    file.seek(0)
    header = file.read(file_types.HEADER_BYTES)
    format_name = file_types.detect_supported_format(header)
    if format_name is None:
        raise UnreadableImageError(file_types.get_rejection_reason(header))
    check_file_size(file_size)
    if format_name == "TIFF" and _is_camera_raw(file, header, file_size):
        raise UnreadableImageError(file_types.RAW_REASON)
    if format_name == "WEBP" and 8 + int.from_bytes(header[4:8], "little") > file_size:
        raise UnreadableImageError(TRUNCATED_REASON)
    if format_name in ("HEIF", "AVIF") and _has_truncated_box(file, file_size):
        raise UnreadableImageError(TRUNCATED_REASON)
    return format_name


def open_as_format(format_name: str, file: IO[bytes]) -> ImageFile.ImageFile:
    """Read the header. `Image.open` would load other plugins, and try the host program's too."""
    file.seek(0)
    plugin = import_module(FORMATS[format_name].plugin)
    if not getattr(plugin, "SUPPORTED", True):
        raise create_missing_codec_error(format_name, "Pillow was built without it")
    image = cast(ImageFile.ImageFile, getattr(plugin, FORMATS[format_name].class_name)(file))
    if format_name == "JPEG" and not image.tile:  # the file ends before its first scan
        raise UnreadableImageError(TRUNCATED_REASON)
    if format_name == "TIFF":
        check_tiff_compression(image)
    return image


def draft_image(
    format_name: str, image: Image.Image, size: tuple[int, int], file_size: int
) -> tuple[float, float]:
    """Set the decoder to reduce toward `size` if it can, and reject `image` if over a limit.

    Returns the image's exact width and height in the draft's pixels.
    """
    width, height = image.size
    pixel_count, draft_result = width * height, None
    if pixel_count > FORMATS[format_name].max_pixels:
        raise create_pixel_limit_error(format_name)
    if max(width, height) > MAX_SIDE:
        raise OversizedImageError(f"over the limit of {MAX_SIDE:,} pixels for one side")
    estimate_memory = partial(_estimate_memory, format_name, image, pixel_count, file_size)
    budget = memory_budget.get()
    max_bytes = budget.max_bytes if budget else MAX_MEMORY_BYTES
    # A HEIF's draft is its embedded thumbnail, often too coarse to match the photo's copies.
    if format_name != "HEIF" or estimate_memory() > max_bytes:
        draft_result = image.draft(None, size)
    if (byte_count := estimate_memory()) > max_bytes:
        raise OversizedImageError(
            f"over the limit of {max_bytes / 1e9} GB of memory to decode "
            f"({width} × {height} pixels): save it smaller, or as a baseline JPEG"
        )
    if budget:
        budget.reserve_bytes(byte_count)
    return draft_result[1][2:] if draft_result else image.size


def create_pixel_limit_error(format_name: str) -> UnreadableImageError:
    limit = FORMATS[format_name].max_pixels // 1_000_000
    return OversizedImageError(f"over the limit of {limit:,} megapixels for {format_name}")


def _estimate_memory(format_name: str, image: Image.Image, pixel_count: int, file_size: int) -> int:
    """Return the peak bytes to decode `image`, whose size before drafting is `pixel_count`."""
    byte_count = file_size + image.width * image.height * FORMATS[format_name].bytes_per_pixel
    if format_name == "JPEG" and image.info.get("progressive"):
        return byte_count + _count_coefficient_bytes(image, pixel_count)
    if format_name == "TIFF":
        return byte_count + _count_tiff_buffer_bytes(image, pixel_count)
    copies_file = format_name in ("WEBP", "AVIF", "HEIF")
    return byte_count + file_size if copies_file else byte_count


def _count_coefficient_bytes(image: Image.Image, pixel_count: int) -> int:
    """A progressive JPEG buffers all coefficients, at two bytes each, at any draft scale."""
    sample_counts = [horizontal * vertical for _, horizontal, vertical, _ in vars(image)["layer"]]
    return int(2 * pixel_count * sum(sample_counts) / max(sample_counts))


def _count_tiff_buffer_bytes(image: Image.Image, pixel_count: int) -> int:
    """Return the larger of one unpacked strip or tile, and the copy that orients `image`."""
    tags = vars(image)["tag_v2"]
    transpose_bytes = 4 * pixel_count if tags.get(Tag.Orientation, 1) != 1 else 0
    if image.info["compression"] == "raw":
        return transpose_bytes
    rows_per_strip = min(tags.get(Tag.RowsPerStrip, MAX_SIDE), max(image.size))
    row_count = tags.get(Tag.TileLength) or rows_per_strip
    block_pixels = row_count * tags.get(Tag.TileWidth, tags[Tag.ImageWidth])
    if Tag.TileWidth not in tags:
        block_pixels = min(block_pixels, pixel_count)
    bits_per_pixel = max(tags.get(Tag.BitsPerSample, [1])) * tags.get(Tag.SamplesPerPixel, 1)
    return int(max(transpose_bytes, block_pixels * bits_per_pixel // 8))


def _is_camera_raw(file: IO[bytes], header: bytes, file_size: int) -> bool:
    """Detect NEF, DNG, ARW and other TIFFs whose first image is a preview of the sensor data."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    def read_ifd(offset: int | None) -> ImageFileDirectory_v2:
        tags = ImageFileDirectory_v2(header[: 16 if b"+" in header[2:4] else 8])
        offset = offset or tags.next or 0
        if offset >= file_size:
            raise UnreadableImageError(TRUNCATED_REASON)
        file.seek(offset)
        tags.load(file)
        return tags

    first_ifd = read_ifd(None)
    is_preview = first_ifd.get(Tag.NewSubfileType) == 1 or Tag.ImageWidth not in first_ifd
    if Tag.DNGVersion in first_ifd or (Tag.Make in first_ifd and is_preview):
        return True
    ifds = (first_ifd, *map(read_ifd, first_ifd.get(Tag.SubIFDs, ())[:8]))
    return any(ifd.get(Tag.PhotometricInterpretation) in _RAW_INTERPRETATIONS for ifd in ifds)


def _has_truncated_box(file: IO[bytes], file_size: int) -> bool:
    """Check the box sizes, since a truncated HEIF may still decode from its thumbnail."""
    offset = 0
    while offset + 16 <= file_size:
        file.seek(offset)
        size, box_type, large_size = struct.unpack(">I4sQ", file.read(16))
        size = large_size if size == 1 else size
        if size < 8:  # zero means that the box extends to the end of `file`
            break
        offset += size
        if offset > file_size:
            return box_type in (b"ftyp", b"meta", b"moov", b"mdat")  # phones append trailers
    return False
