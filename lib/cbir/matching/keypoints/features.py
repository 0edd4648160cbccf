"""All that matching needs of one image, and its stored form."""

import struct
from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple, cast

import cv2
import numpy as np

from cbir.arrays import Pixels
from cbir.images.decode import DecodedImage
from cbir.matching.keypoints.codes import Codes, encode_descriptors
from cbir.matching.keypoints.description import describe_patches, estimate_angles
from cbir.matching.keypoints.detection import build_scale_space, detect_blobs
from cbir.matching.keypoints.frames import LONG_SIDE_UNITS, PackedFrames, pack_frames

KEYPOINTS_VERSION = 1  # of the codes and the stored form; the manifest records it
DECODE_SIZE = (200, 160)  # the minimum long and short sides to request from the decoder
QUERY_DECODE_SIZE = (320, 240)
COLOUR_GRID_SIDE = 4
WORKING_SIDE = 200  # of a square with the area in which an indexed image's keypoints are detected


class _Settings(NamedTuple):
    working_side: float
    keypoint_count: float
    crowding: float
    preview_side: float


_STORED_SETTINGS = _Settings(WORKING_SIDE, 330, 0.5, 96)
# The source may be a small part of a query. So a query gets more of each, if it has the pixels.
_SMALL_QUERY_SETTINGS = _Settings(230, 600, 0.45, 176)
_LARGE_QUERY_SETTINGS = _Settings(330, 750, 0.8, 176)
_QUERY_SIDES = (380, 560)  # of a square with the area of a small query, and of a large one
_PREVIEW_QUALITIES = (50, 30, 15, 5)
_MAX_PREVIEW_BYTES = 1900
_HEADER = struct.Struct("<IIHHH")  # width, height, keypoint count, preview width and height


@dataclass(frozen=True, eq=False)
class ImageKeypoints:
    """`codes` and `frames` have a row for each keypoint, the most repeatable first."""

    width: int
    height: int
    codes: Codes
    frames: PackedFrames
    colours: Pixels  # the mean RGB of each cell of a `COLOUR_GRID_SIDE` grid, flattened
    preview_size: tuple[int, int]  # width, height
    preview_data: bytes  # the grey image: a byte for each pixel, or else a shorter JPEG file

    @property
    def extent(self) -> tuple[float, float]:
        """The width and height in the units of `frames`."""
        return _compute_extent(self.width, self.height)

    def decode_preview(self) -> Pixels:
        width, height = self.preview_size
        data = np.frombuffer(self.preview_data, np.uint8)
        if len(data) == width * height:
            return data.reshape(height, width)
        return cast(Pixels, cv2.imdecode(data, cv2.IMREAD_GRAYSCALE))

    def to_bytes(self) -> bytes:
        header = _HEADER.pack(self.width, self.height, len(self.codes), *self.preview_size)
        arrays = (array.tobytes() for array in (self.codes, self.frames, self.colours))
        return b"".join([header, *arrays, self.preview_data])

    @classmethod
    def from_bytes(cls, data: bytes) -> ImageKeypoints:
        width, height, count, preview_width, preview_height = _HEADER.unpack_from(data)
        frames_start = _HEADER.size + 16 * count
        colours_start = frames_start + 4 * count
        preview_start = colours_start + 3 * COLOUR_GRID_SIDE**2
        return cls(
            width,
            height,
            np.frombuffer(data[_HEADER.size : frames_start], "<u8").reshape(count, 2).copy(),
            np.frombuffer(data[frames_start:colours_start], "<u4"),
            np.frombuffer(data[colours_start:preview_start], np.uint8),
            (preview_width, preview_height),
            data[preview_start:],
        )


def extract_keypoints(image: DecodedImage, is_query: bool) -> ImageKeypoints:
    """`image` was decoded toward `QUERY_DECODE_SIZE` if `is_query`, or else `DECODE_SIZE`."""
    settings = _STORED_SETTINGS
    if is_query:
        limits = zip(_SMALL_QUERY_SETTINGS, _LARGE_QUERY_SETTINGS, strict=True)
        side = sqrt(image.width * image.height)
        settings = _Settings(*(float(np.interp(side, _QUERY_SIDES, each)) for each in limits))
    grey = cast(Pixels, cv2.cvtColor(image.pixels, cv2.COLOR_RGB2GRAY))
    working_image = resize_image(grey, _fit_area(image, settings.working_side))
    preview = resize_image(working_image, _fit_area(image, settings.preview_side))
    return ImageKeypoints(
        image.width,
        image.height,
        *_describe_image(working_image, _compute_extent(image.width, image.height), settings),
        _average_colours(image.pixels),
        (preview.shape[1], preview.shape[0]),
        preview.tobytes() if is_query else _compress_preview(preview),
    )


def resize_image(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    """Resize to `size`, a width and a height, by at most a half in each step to limit aliasing.

    OpenCV's area interpolation is several times slower.
    """
    while pixels.shape[1::-1] != size:
        height, width = pixels.shape[:2]
        step_size = max(width // 2, size[0]), max(height // 2, size[1])
        pixels = cast(Pixels, cv2.resize(pixels, step_size, interpolation=cv2.INTER_LINEAR))
    return pixels


def _fit_area(image: DecodedImage, side: float) -> tuple[int, int]:
    """Return a size with the proportions of `image` and the area `side`², unless it is too long."""
    scale = min(side / sqrt(image.width * image.height), 4 * side / max(image.width, image.height))
    return max(round(image.width * scale), 1), max(round(image.height * scale), 1)


def _compute_extent(width: int, height: int) -> tuple[float, float]:
    scale = LONG_SIDE_UNITS / max(width, height)
    return width * scale, height * scale


def _describe_image(
    grey: Pixels, extent: tuple[float, float], settings: _Settings
) -> tuple[Codes, PackedFrames]:
    octaves = build_scale_space(grey)
    blobs = octaves and detect_blobs(octaves, round(settings.keypoint_count), settings.crowding)
    if not blobs or not len(blobs.x):
        return np.empty((0, 2), np.uint64), np.empty(0, np.uint32)
    angles = estimate_angles(octaves, blobs)
    x_scale, y_scale = extent[0] / grey.shape[1], extent[1] / grey.shape[0]
    x, y = (blobs.x + 0.5) * x_scale, (blobs.y + 0.5) * y_scale
    frames = pack_frames(x, y, blobs.sigma * x_scale, angles)
    return encode_descriptors(describe_patches(octaves, blobs, angles)), frames


def _average_colours(pixels: Pixels) -> Pixels:
    reduced = resize_image(pixels, (16 * COLOUR_GRID_SIDE,) * 2)
    grid = cv2.resize(reduced, (COLOUR_GRID_SIDE,) * 2, interpolation=cv2.INTER_AREA)
    return cast(Pixels, grid.ravel())


def _compress_preview(preview: Pixels) -> bytes:
    for quality in _PREVIEW_QUALITIES:
        settings = [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
        if len(data := cv2.imencode(".jpg", preview, settings)[1]) <= _MAX_PREVIEW_BYTES:
            break
    return data.tobytes() if len(data) < preview.size else preview.tobytes()
