"""Estimate the crop box that aligns one frame with another."""

from typing import NamedTuple

import cv2
import numpy as np

from cbir.arrays import Doubles, Floats, Pixels
from cbir.images.decode import THUMBNAIL_SIDE
from cbir.images.frames import Frame
from cbir.matching.crops import (
    MIN_SEARCH_CORRELATION,
    NO_CROP,
    average_to_grid,
    refine_crops,
    search_crops,
)

_MIN_SIDE_FRACTION = 0.7
_MIN_ALIGNED_CORRELATION = 0.95
_MIN_CROP_CORRELATION = 0.985  # at 8 × 8 cells
_MAX_OVERHANG = 0.6  # pixels of the inner image; a nearest-neighbor resize shifts by up to 0.5
_PYRAMID = ((48, 2), (128, 2), (400, 2), (1200, 2))  # long side, and Gauss-Newton iterations


class Box(NamedTuple):
    """A rectangle, as fractions of the outer image's width and height."""

    left: float
    top: float
    right: float
    bottom: float


FULL_BOX = Box(0.0, 0.0, 1.0, 1.0)


def may_be_aligned(first: Frame, second: Frame) -> bool:
    """Return whether the thumbnails of the two frames correlate with no crop."""
    return _compute_correlation(first.thumbnail, second.thumbnail) > _MIN_ALIGNED_CORRELATION


def find_crop(outer: Frame, inner: Frame) -> Box | None:
    """Return the box of `outer` that matches `inner`, or None if no proper crop aligns."""
    outer_size, inner_size = np.array(outer.size), np.array(inner.size)
    if min(*outer_size, *inner_size) < THUMBNAIL_SIDE // 2:
        return None
    thumbnails = outer.thumbnail[None], inner.thumbnail[None]
    crops, (correlation,) = search_crops(*thumbnails)
    if correlation < MIN_SEARCH_CORRELATION:
        return None
    (crop,) = refine_crops(*thumbnails, crops)
    grids = average_to_grid(outer.thumbnail, crop), average_to_grid(inner.thumbnail, NO_CROP)
    if _compute_correlation(*grids) < _MIN_CROP_CORRELATION:
        return None
    box = crop[::-1].T.ravel().astype(np.float64)
    for long_side, iteration_count in _PYRAMID:
        scale = min(1.0, long_side / inner_size.max())
        box = _refine_box(outer.luma, inner.luma, box, scale, iteration_count)
        extent = box[2:] - box[:2]
        # The refined box is accurate to a fraction of a pixel of this level.
        trims = np.concatenate([box[:2], 1 - box[2:]]) * np.tile(inner_size, 2)
        if extent.min() < _MIN_SIDE_FRACTION or trims.min() < -_MAX_OVERHANG / scale:
            return None
        if np.abs(trims).max() < 0.1 / scale and outer.size == inner.size:
            return None
        if scale >= 0.3 and np.abs(extent * outer_size - inner_size).max() < 0.5:
            offset = np.rint((box[:2] + box[2:]) / 2 * outer_size - inner_size / 2)
            box = np.concatenate([offset, offset + inner_size]) / np.tile(outer_size, 2)
            break
        if scale >= 0.6:
            break
    return Box(*box.clip(0, 1).tolist())


def _compute_correlation(first: Floats, second: Floats) -> float:
    """Return the correlation of two arrays of luma. Two constant arrays correlate fully."""
    a, b = first - first.mean(), second - second.mean()
    ab, aa, bb = (float(np.vdot(x, y)) + 4 * a.size for x, y in ((a, b), (a, a), (b, b)))
    return float(ab / np.sqrt(aa * bb))


def _refine_box(
    outer: Pixels, inner: Pixels, box: Doubles, scale: float, iteration_count: int
) -> Doubles:
    """Run Gauss-Newton steps on `box`, a gain and an offset, with `inner` resized by `scale`."""
    size = np.maximum(np.rint(np.array(inner.shape[::-1]) * scale), 8)
    source_size = np.rint(size / (box[2:] - box[:2]))
    source, target = _resize_and_blur(outer, source_size), _resize_and_blur(inner, size)
    height, width = target.shape
    x = (np.arange(width, dtype=np.float32) + 0.5) / width
    y = (np.arange(height, dtype=np.float32)[:, None] + 0.5) / height
    for _ in range(iteration_count):
        (step_x, step_y), (left, top) = (
            (box[2:] - box[:2]) * source_size / size,
            box[:2] * source_size,
        )
        matrix = np.array(
            [[step_x, 0, left + (step_x - 1) / 2], [0, step_y, top + (step_y - 1) / 2]]
        )
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        warped = cv2.warpAffine(
            source, matrix, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE
        )
        dx = cv2.Sobel(warped, -1, 1, 0, ksize=1, scale=0.5)
        dy = cv2.Sobel(warped, -1, 0, 1, ksize=1, scale=0.5)
        terms = [
            dx - dx * x,
            dy - dy * y,
            dx * x,
            dy * y,
            warped,
            np.ones_like(dx),
            target - warped,
        ]
        # The blur reflects at the border of `target`, but not at that of the box in `source`.
        rows = np.stack([term[2:-2, 2:-2] for term in terms]).reshape(len(terms), -1)
        products = (rows[:-1] @ rows.T).astype(np.float64)
        damping = np.diag([20, 20, 20, 20, 1, 1])  # leaves `box` unchanged for a constant image
        shifts = np.linalg.solve(products[:, :-1] + damping, products[:, -1])[:4].clip(-2, 2)
        box = box + shifts * np.tile((box[2:] - box[:2]) / size, 2)
    return box


def _resize_and_blur(luma: Pixels, size: Doubles) -> Floats:
    resized = cv2.resize(luma, (int(size[0]), int(size[1])), interpolation=cv2.INTER_AREA)
    return np.asarray(cv2.GaussianBlur(resized.astype(np.float32) - 128, (5, 5), 0))
