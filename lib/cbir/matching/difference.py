"""Draw where one version of a picture differs from another."""

import cv2
import numpy as np

from cbir.arrays import Doubles, Pixels
from cbir.images.attributes import Encoding
from cbir.images.decode import DecodedImage
from cbir.images.frames import Frame
from cbir.matching.alignment import FULL_BOX, find_crop, may_be_aligned
from cbir.matching.keypoints.features import extract_keypoints
from cbir.matching.keypoints.geometry import iterate_alignments

DIFFERENT_COLOUR = (255, 45, 85)
UNCOVERED_COLOUR = (40, 110, 255)
_NOISE_LEVEL = 6  # of 255; recompression leaves about this much
_SATURATION_LEVEL = 48
_BLUR_SIGMA = 0.8  # pixels; it hides differences between resampling filters


def draw_difference(reference: DecodedImage, other: DecodedImage, max_side: int) -> Pixels:
    """Return `reference` in dark grey, tinted where `other` differs or does not cover it.

    `other` is aligned first. They are compared at the lower of their resolutions.
    """
    matrix = _find_transform(reference, other)
    size, other_size = (
        np.array(each.pixels.shape[1::-1], np.float64) for each in (reference, other)
    )
    covered_area = abs(np.linalg.det(matrix[:2, :2] / matrix[2, 2])) * size.prod()
    zoom = float(np.sqrt(covered_area / other_size.prod()))
    scale = min(1, 1 / zoom, max_side / size.max())
    target, source = (
        _scale_pixels(reference.pixels, scale),
        _scale_pixels(other.pixels, min(scale * zoom, 1)),
    )
    matrix = _get_pixel_matrix(target) @ matrix @ np.linalg.inv(_get_pixel_matrix(source))
    warped = cv2.warpPerspective(
        source, matrix, target.shape[1::-1], borderMode=cv2.BORDER_REPLICATE
    )
    is_covered = cv2.warpPerspective(
        np.ones(source.shape[:2], np.uint8), matrix, target.shape[1::-1], flags=cv2.INTER_NEAREST
    )
    blurred = [cv2.GaussianBlur(each, (0, 0), _BLUR_SIGMA) for each in (target, warped)]
    levels = cv2.absdiff(*blurred).max(axis=2).astype(np.float32)
    weights = ((levels - _NOISE_LEVEL) / (_SATURATION_LEVEL - _NOISE_LEVEL)).clip(0, 1)
    weights[is_covered == 0] = 0.45
    colours = np.array([UNCOVERED_COLOUR, DIFFERENT_COLOUR], np.uint8)[is_covered.astype(np.intp)]
    grey = cv2.cvtColor(cv2.cvtColor(target, cv2.COLOR_RGB2GRAY) // 3 + 16, cv2.COLOR_GRAY2RGB)
    return np.asarray(cv2.blendLinear(colours, grey, weights, 1 - weights), np.uint8)


def _find_transform(reference: DecodedImage, other: DecodedImage) -> Doubles:
    """Return the homography from `other` to `reference`, both in fractions of their sides."""
    outer, inner = (Frame(each.pixels, None, Encoding(True)) for each in (reference, other))
    box = find_crop(outer, inner)
    if not box and not may_be_aligned(outer, inner):
        query, stored = extract_keypoints(reference, True), extract_keypoints(other, True)
        if alignment := next(iterate_alignments(query, stored), None):
            to_fractions = np.diag([1 / query.extent[0], 1 / query.extent[1], 1])
            return np.asarray(to_fractions @ alignment.matrix @ np.diag([*stored.extent, 1]))
    left, top, right, bottom = box or FULL_BOX
    return np.array([[right - left, 0, left], [0, bottom - top, top], [0, 0, 1]])


def _get_pixel_matrix(pixels: Pixels) -> Doubles:
    """Return the map from fractions of the sides to pixel coordinates, with integer centres."""
    height, width = pixels.shape[:2]
    return np.array([[width, 0, -0.5], [0, height, -0.5], [0, 0, 1]])


def _scale_pixels(pixels: Pixels, scale: float) -> Pixels:
    width, height = (max(round(side * scale), 1) for side in pixels.shape[1::-1])
    return np.asarray(cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA), np.uint8)
