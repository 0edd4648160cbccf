"""Decode every frame or page of a file at full resolution, with its alpha channel."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from PIL import Image

from cbir.arrays import Floats, Pixels
from cbir.errors import UnreadableImageError
from cbir.images.attributes import Attributes, Encoding, read_attributes, read_encoding
from cbir.images.background import composite_on
from cbir.images.colour import convert_to_srgb
from cbir.images.decode import THUMBNAIL_SIDE, load_pixels, open_image

MAX_FRAME_PIXELS = 16_000_000  # an A4 page at 400 dpi
PREVIEW_SIDE = 128
_MIN_PHOTO_ENTROPY = 4.0  # bits of luma, excluding the background
_MAX_PAGE_PIXELS = 250_000_000  # opening a file checks the size of its first frame only
_MAX_HIGH_DEPTH_PIXELS = 100_000_000


@dataclass(frozen=True, eq=False)
class Frame:
    """One upright sRGB frame. Above `MAX_FRAME_PIXELS` it is reduced to that many pixels."""

    pixels: Pixels  # (height, width, 3), composited on white
    alpha: Pixels | None  # (height, width), or None if every pixel is opaque
    encoding: Encoding
    scale: float = 1.0  # of `pixels`, relative to the stored frame
    has_palette: bool = False
    orientation: Image.Transpose | None = None  # was applied to the stored pixels
    duration: float = 0.0  # milliseconds

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]

    @cached_property
    def luma(self) -> Pixels:
        return compute_luma(self.pixels)

    @cached_property
    def preview(self) -> Floats:
        """The luma, resized to a square of `PREVIEW_SIDE`."""
        resized = cv2.resize(self.luma, (PREVIEW_SIDE,) * 2, interpolation=cv2.INTER_AREA)
        return np.asarray(resized, np.float32)

    @cached_property
    def thumbnail(self) -> Floats:
        """The luma, resized to a square of `THUMBNAIL_SIDE`."""
        return np.asarray(
            cv2.resize(self.preview, (THUMBNAIL_SIDE,) * 2, interpolation=cv2.INTER_AREA)
        )

    @cached_property
    def is_photographic(self) -> bool:
        """Whether the tones are continuous, unlike those of a drawing, a mask or a flat shape."""
        counts = np.sort(np.bincount(self.preview.astype(np.uint8).ravel()))
        if counts[-4:].sum() > 0.85 * counts.sum():
            return False
        foreground = counts[counts > 0][:-1] / counts[:-1].sum()
        return bool(-np.vdot(foreground, np.log2(foreground)) > _MIN_PHOTO_ENTROPY)


@dataclass(frozen=True, eq=False)
class ImageFile:
    """A file's bytes with its primary frame. Further frames are decoded on demand."""

    data: bytes
    attributes: Attributes
    primary_frame: Frame
    size: tuple[int, int]  # upright, as stored

    @property
    def nbytes(self) -> int:
        return len(self.data) + 2 * self.primary_frame.pixels.nbytes

    def iterate_frames(self) -> Iterator[Frame]:
        """Yield each frame in turn. Raises UnreadableImageError at one that does not decode."""
        with open_image(self.data, self.size) as image:
            for index in range(self.attributes.frame_count):
                image.seek(index)
                if image.width * image.height > _MAX_PAGE_PIXELS:
                    raise UnreadableImageError(f"frame {index} has over {_MAX_PAGE_PIXELS} pixels")
                yield _decode_frame(image, self.data, image.size)

    def decode_samples(self) -> list[np.ndarray] | None:
        """Return the frames at their stored bit depth, or None if OpenCV cannot decode them."""
        if math.prod(self.size) * self.attributes.frame_count > _MAX_HIGH_DEPTH_PIXELS:
            return None
        try:
            buffer = np.frombuffer(self.data, np.uint8)
            is_decoded, frames = cv2.imdecodemulti(buffer, cv2.IMREAD_UNCHANGED)
        except cv2.error:
            return None
        is_complete = is_decoded and len(frames) == self.attributes.frame_count
        return list(frames) if is_complete and frames[0].itemsize > 1 else None


def compute_luma(pixels: Pixels) -> Pixels:
    return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))


def decode_file(data: bytes, size: tuple[int, int]) -> ImageFile:
    """Decode `data`, whose upright (width, height) is `size`. Raises UnreadableImageError."""
    long_side, short_side = sorted(_limit_size(size), reverse=True)
    with open_image(data, (long_side, short_side)) as image:
        attributes = read_attributes(image, data)
        swaps_axes = (image.width > image.height) != (size[0] > size[1])
        frame = _decode_frame(image, data, size[::-1] if swaps_axes else size)
    return ImageFile(data, attributes, frame, size)


def _limit_size(size: tuple[int, int]) -> tuple[int, int]:
    scale = min(1.0, math.sqrt(MAX_FRAME_PIXELS / math.prod(size)))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _decode_frame(image: Image.Image, data: bytes, stored_size: tuple[int, int]) -> Frame:
    """Decode the current frame of `image`, which may be a draft of `stored_size`."""
    encoding = read_encoding(image, data)
    orientation = load_pixels(image).transpose
    width, height = _limit_size(stored_size)
    factor = max(1, min(image.width // width, image.height // height))
    converted = convert_to_srgb(image, (factor, factor))
    if (width, height) != stored_size:
        # Drafting and reducing round each side up, so the last row and column are partial.
        divisor = factor * round(max(stored_size) / max(image.size))
        right = min(stored_size[0] / divisor, converted.width)
        bottom = min(stored_size[1] / divisor, converted.height)
        converted = converted.resize((width, height), box=(0, 0, right, bottom))
    if orientation is not None:
        converted = converted.transpose(orientation)
    alpha = None
    if converted.mode == "RGBA":
        alpha, converted = converted.getchannel("A"), composite_on(converted, "white")
    return Frame(
        pixels=np.asarray(converted),
        alpha=None if alpha is None or alpha.getextrema() == (255, 255) else np.asarray(alpha),
        encoding=encoding,
        scale=max(width, height) / max(stored_size),
        has_palette=image.mode == "P" or image.format == "GIF",
        orientation=orientation,
        duration=float(image.info.get("duration") or 0),
    )
