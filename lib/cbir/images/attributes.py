"""Read the bit depth, frame count, metadata and compression settings of an image file."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from PIL import Image, JpegImagePlugin
from PIL.ExifTags import Base as Tag

from cbir.images import trailers
from cbir.images.boxes import split_boxes
from cbir.images.colour import is_srgb
from cbir.images.exif import read_exif
from cbir.images.metadata import read_metadata_keys

_LOSSY_TIFF_COMPRESSIONS = ("jpeg", "tiff_jpeg", "webp")
# Photoshop layers, sub-images, and GeoTIFF's pixel scale, tie points and transformation.
_TIFF_PAYLOAD_TAGS = (37724, Tag.SubIFDs, 33550, 33922, 34264)
# An auxiliary image other than alpha (a depth map, a matte), or an ISO 21496-1 gain map.
_HEIF_AUXILIARY_IMAGE = re.compile(
    rb"auxC\0{4}(?!urn:mpeg:(?:hevc:2015:auxid:1|mpegB:cicp:systems:auxiliary:alpha))|tmap"
)


@dataclass(frozen=True)
class Attributes:
    """`extras` has one key for each item that deleting the file would lose, such as EXIF Make."""

    bit_depth: int
    frame_count: int
    is_animation: bool  # as opposed to a still image or a document of several pages
    capture_time: datetime | None
    extras: frozenset[str]


@dataclass(frozen=True)
class Encoding:
    """The compression of a frame. `quantization_tables` and `subsampling` are set for JPEG only."""

    is_lossy: bool
    quantization_tables: tuple[tuple[int, ...], ...] = ()
    subsampling: int = -1  # Pillow's code: 0 is 4:4:4, 1 is 4:2:2, 2 is 4:2:0

    @property
    def quantization_step(self) -> float | None:
        """The mean luma step of the 16 lowest frequencies: 0 if lossless, None if unknown."""
        if not self.quantization_tables:
            return None if self.is_lossy else 0.0
        luma = self.quantization_tables[0]
        return sum(luma[8 * row + column] for row in range(4) for column in range(4)) / 16


def read_encoding(image: Image.Image, data: bytes) -> Encoding:
    """Return the encoding of the current frame of `image`, which was opened from `data`."""
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        tables = tuple(tuple(table) for _, table in sorted(image.quantization.items()))
        return Encoding(True, tables, JpegImagePlugin.get_sampling(image))
    if image.format == "WEBP":
        return Encoding(b"VP8 " in trailers.iterate_webp_chunks(data))
    if image.format == "TIFF":
        return Encoding(image.info.get("compression") in _LOSSY_TIFF_COMPRESSIONS)
    return Encoding(image.format in ("HEIF", "AVIF"))


def read_attributes(image: Image.Image, data: bytes) -> Attributes:
    """Return the attributes of `image`, which was opened from `data` and is not loaded yet."""
    frame_count = getattr(image, "n_frames", 1)
    color_keys = [] if is_srgb(image) else ["color space"]
    return Attributes(
        bit_depth=max(8, _read_bit_depth(image, data)),
        frame_count=frame_count,
        is_animation=frame_count > 1 and image.format not in ("TIFF", "HEIF"),
        capture_time=read_exif(image).date_taken,
        extras=frozenset(
            [*color_keys, *_read_payload_keys(image, data), *read_metadata_keys(image)]
        ),
    )


def _read_bit_depth(image: Image.Image, data: bytes) -> int:
    """Parse the header in `data`, since Pillow reduces high-bit-depth color to 8 bits."""
    match image.format:
        case "PNG":
            return data[24]
        case "TIFF":
            return int(max(vars(image)["tag_v2"].get(Tag.BitsPerSample, [1])))
        case "HEIF":
            return int(image.info["bit_depth"])
        case "AVIF" if (offset := data.find(b"av1C")) > 0:
            return {0x40: 10, 0x60: 12}.get(data[offset + 6] & 0x60, 8)
    return 8


def _read_payload_keys(image: Image.Image, data: bytes) -> Iterator[str]:
    """Yield a digest of each payload that is not compared as pixels and must match exactly."""
    payloads = [trailers.read_trailer(data, image.format or "")]
    if image.format in ("HEIF", "AVIF"):
        boxes = list(split_boxes(memoryview(data)))
        if any(
            box_type == b"meta" and _HEIF_AUXILIARY_IMAGE.search(box) for box_type, box in boxes
        ):
            payloads.append(b"".join(box for box_type, box in boxes if box_type == b"mdat"))
    elif image.format == "TIFF" and any(tag in vars(image)["tag_v2"] for tag in _TIFF_PAYLOAD_TAGS):
        payloads.append(data)
    return (f"payload {hashlib.sha256(payload).hexdigest()}" for payload in payloads if payload)
