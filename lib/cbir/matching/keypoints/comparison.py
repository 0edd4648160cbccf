"""Compare the previews of two aligned images. Each measure is a share of their overlap."""

from collections.abc import Sequence
from functools import cached_property
from math import sqrt
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from cbir.arrays import Doubles, Floats
from cbir.matching.keypoints.features import ImageKeypoints, resize_image
from cbir.matching.keypoints.geometry import Alignment

type Mask = NDArray[np.bool_]

_DETAIL_SIGMAS = (0.8, 2.4)  # of the band-pass filter, in pixels of the stored preview
_WINDOW_SIDE = 7
_NOISE_VARIANCE = 0.3
_MIN_DETAIL_VARIANCE = 2.0
_MIN_AGREEING_CORRELATION = 0.7
_MAX_CONFLICTING_CORRELATION = 0.5
_MAX_EQUAL_RESIDUAL = 4.0  # grey levels
_MIN_DIFFERENT_RESIDUAL = 10.0
_PAPER_LEVEL_COUNT = 21


class Comparison:
    """Works in the stored preview's pixels. A measure is computed when it is first read."""

    def __init__(self, query: ImageKeypoints, stored: ImageKeypoints, alignment: Alignment) -> None:
        self._stored, self._query, self._overlap = _align_previews(query, stored, alignment)
        self._inlier_points = alignment.inliers.stored_points / _get_pixel_matrix(stored)[0, 0]
        self._pixel_count = max(int(np.count_nonzero(self._overlap)), 1)
        correlations, max_variances = _correlate_details(self._stored, self._query, self._overlap)
        self._is_agreeing = self._overlap & (correlations > _MIN_AGREEING_CORRELATION)
        self._is_conflicting = (
            self._overlap
            & (correlations < _MAX_CONFLICTING_CORRELATION)
            & (max_variances > _MIN_DETAIL_VARIANCE)
        )
        self.agreeing_share = self._measure_share(self._is_agreeing)
        self.conflicting_share = self._measure_share(self._is_conflicting)

    @cached_property
    def correlation(self) -> float:
        """The correlation of the grey levels in the overlap."""
        stored, query = (each[self._overlap] for each in (self._stored, self._query))
        stored, query = stored - stored.mean(), query - query.mean()
        norm = sqrt(np.square(stored).sum() * np.square(query).sum())
        return float((stored * query).sum()) / (norm + 1)

    @cached_property
    def hull_agreement(self) -> float:
        """The agreeing share of the inliers' convex hull, which is low between two captions."""
        points = np.column_stack([self._inlier_points.real, self._inlier_points.imag])
        hull = np.zeros(self._overlap.shape, np.uint8)
        cv2.fillConvexPoly(hull, cv2.convexHull(points.astype(np.int32)), 1)
        return float(np.count_nonzero(hull & self._is_agreeing) / max(cv2.countNonZero(hull), 1))

    @cached_property
    def solid_share(self) -> float:
        """Agreeing regions that are wider than the strokes of a watermark."""
        return self._measure_share(_apply_morphology(self._is_agreeing, cv2.MORPH_OPEN, 11) > 0)

    @cached_property
    def replaced_contrast(self) -> float:
        """How far the replaced regions' levels are from the rest, in the image where it is less."""
        if not self._is_retained.any() or not self._is_replaced.any():
            return np.inf
        return min(
            float(abs(pixels[self._is_replaced] - np.median(pixels[self._is_retained])).mean())
            for pixels in (self._stored, self._query)
        )

    @cached_property
    def equal_share(self) -> float:
        """Where the levels are equal, after one change of brightness and contrast."""
        return self._measure_share(self._overlap & (self._residuals < _MAX_EQUAL_RESIDUAL))

    @cached_property
    def replaced_share(self) -> float:
        """Solid regions that differ, such as a sticker, or the pictures inside two equal frames."""
        return self._measure_share(self._is_replaced)

    @cached_property
    def oblique_share(self) -> float:
        """Agreeing structure that is neither horizontal nor vertical. Text and bars have little."""
        smoothed = _blur_pixels(self._query, 1)
        dx, dy = (cv2.Sobel(smoothed, cv2.CV_32F, *order) for order in ((1, 0), (0, 1)))
        is_oblique = abs(_blur_pixels(2 * dx * dy, 2)) > 0.4 * _blur_pixels(dx * dx + dy * dy, 2)
        return self._measure_share(is_oblique & self._is_agreeing & self._is_retained)

    @cached_property
    def paper_share(self) -> float:
        """Of the pixels that are not replaced, the share on one plain, light or dark background."""
        return _measure_paper(self._query, self._is_retained)

    @cached_property
    def background_share(self) -> float:
        """The share on one plain background, in the image where it is less."""
        return min(_measure_paper(pixels, self._overlap) for pixels in (self._stored, self._query))

    def find_visible_bounds(self) -> tuple[float, float, float, float]:
        """Return the left, top, right and bottom of the part that the query shows, as fractions.

        A crop that was pasted onto a page ends at a plain margin, before the stored image does.
        """
        arrays = self._stored, self._query, self._overlap, self._is_agreeing
        x, y = self._inlier_points.real, self._inlier_points.imag
        top, bottom = _find_visible_rows(arrays, x, y)
        left, right = _find_visible_rows([array.T for array in arrays], y, x)
        return left, top, right, bottom

    @cached_property
    def _residuals(self) -> Floats:
        """Fit a line to the levels of the agreeing pixels, trimming those that are far from it."""
        stored, query = _blur_pixels(self._stored, 1), _blur_pixels(self._query, 1)
        x, y = query[self._is_agreeing][::3], stored[self._is_agreeing][::3]
        if not len(x):
            return np.full_like(stored, np.inf)
        inlier_x, inlier_y = x, y
        for _ in range(4):
            mean_x, mean_y = inlier_x.mean(), inlier_y.mean()
            gain = np.sqrt((inlier_y.var() + 1) / (inlier_x.var() + 1))
            errors = abs(y - mean_y - gain * (x - mean_x))
            is_inlier = errors <= np.partition(errors, len(x) * 2 // 3)[len(x) * 2 // 3]
            inlier_x, inlier_y = x[is_inlier], y[is_inlier]
        return np.asarray(abs(stored - mean_y - gain * (query - mean_x)))

    @cached_property
    def _is_replaced(self) -> Mask:
        is_different = self._is_conflicting | (self._residuals > _MIN_DIFFERENT_RESIDUAL)
        closed = _apply_morphology(is_different & self._overlap, cv2.MORPH_CLOSE, 5)
        return self._overlap & (_apply_morphology(closed, cv2.MORPH_OPEN, 7) > 0)

    @cached_property
    def _is_retained(self) -> Mask:
        return self._overlap & ~(_apply_morphology(self._is_replaced, cv2.MORPH_DILATE, 5) > 0)

    def _measure_share(self, mask: Mask) -> float:
        return float(np.count_nonzero(mask) / self._pixel_count)


def measure_difference(query: ImageKeypoints, stored: ImageKeypoints) -> float:
    """Return the greatest local difference of the whole previews, in grey levels.

    A quarter of the local contrast is discounted, since resizing and compression displace edges.
    """
    pixels = stored.decode_preview()
    differences = resize_image(query.decode_preview(), stored.preview_size) - pixels.astype(
        np.float32
    )
    contrasts = _apply_morphology(pixels, cv2.MORPH_GRADIENT, 5)
    return float((abs(_blur_pixels(differences, 1.2)) - contrasts / 4).max())


def _align_previews(
    query: ImageKeypoints, stored: ImageKeypoints, alignment: Alignment
) -> tuple[Floats, Floats, Mask]:
    """Return the stored preview, the query's warped onto it at equal sharpness, and the overlap."""
    stored_pixels, query_pixels = (
        each.decode_preview().astype(np.float32) for each in (stored, query)
    )
    stored_to_units, query_to_units = _get_pixel_matrix(stored), _get_pixel_matrix(query)
    matrix = np.linalg.solve(query_to_units, alignment.matrix @ stored_to_units)
    scale = alignment.scale * stored_to_units[0, 0] / query_to_units[0, 0]
    if scale > 1.2:
        query_pixels = _blur_pixels(query_pixels, min(0.5 * sqrt(scale**2 - 1), 5))
    elif scale < 0.9:
        stored_pixels = _blur_pixels(stored_pixels, min(0.6 * sqrt(scale**-2 - 1), 5))
    size, flags = stored.preview_size, cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
    warped = cv2.warpPerspective(
        query_pixels, matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE
    )
    ones = np.ones(query_pixels.shape, np.uint8)
    overlap = cv2.warpPerspective(ones, matrix, size, flags=cv2.WARP_INVERSE_MAP) > 0
    return stored_pixels, cast(Floats, warped), overlap


def _get_pixel_matrix(image: ImageKeypoints) -> Doubles:
    """Return the transform from the preview's pixel indices to units."""
    x_step, y_step = (a / b for a, b in zip(image.extent, image.preview_size, strict=True))
    return np.array([[x_step, 0, x_step / 2], [0, y_step, y_step / 2], [0, 0, 1]])


def _correlate_details(first: Floats, second: Floats, overlap: Mask) -> tuple[Floats, Floats]:
    """Return the local correlation of the band-passed images, and the larger local variance."""
    weights = overlap.astype(np.float32)
    fine_weights, coarse_weights = (
        weights / (_blur_pixels(weights, s) + 1e-4) for s in _DETAIL_SIGMAS
    )
    first, second = (
        _blur_pixels(masked, _DETAIL_SIGMAS[0]) * fine_weights
        - _blur_pixels(masked, _DETAIL_SIGMAS[1]) * coarse_weights
        for masked in (first * weights, second * weights)
    )
    first_variances, second_variances, covariances = (
        cv2.blur(product, (_WINDOW_SIDE, _WINDOW_SIDE))
        for product in (first * first, second * second, first * second)
    )
    norms = np.sqrt((first_variances + _NOISE_VARIANCE) * (second_variances + _NOISE_VARIANCE))
    return np.asarray(covariances / norms, np.float32), np.maximum(
        first_variances, second_variances
    )


def _find_visible_rows(arrays: Sequence[NDArray[Any]], x: Floats, y: Floats) -> tuple[float, float]:
    """Return the nearest margins above and below the inliers at `x` and `y`, as fractions.

    `arrays` are the stored preview, the query's, the overlap and the mask of agreement.
    """
    columns = slice(int(x.min()), int(x.max()) + 1)
    stored, query, overlap, is_agreeing = (array[:, columns] for array in arrays)
    rows, deviations = np.arange(len(stored)), query.std(axis=1)
    is_margin = overlap.all(axis=1) & (deviations < 4) & ((stored - query).std(axis=1) > 6)
    shares = is_agreeing.mean(axis=1)
    # Little may agree beyond a margin. A row that is plain lies a pixel or two from the edge.
    is_top = is_margin & (rows < y.min()) & (shares.cumsum() < 0.15 * (rows + 1))
    is_bottom = is_margin & (rows > y.max()) & (shares[::-1].cumsum() < 0.15 * (rows + 1))[::-1]
    top, bottom = rows[is_top].max(initial=-2) + 2, rows[is_bottom].min(initial=len(rows) + 1) - 1
    return top / len(rows), bottom / len(rows)


def _measure_paper(pixels: Floats, region: Mask) -> float:
    """Return the share of `region` that has about one level, once text is erased."""
    shares = []
    for operation in (cv2.MORPH_CLOSE, cv2.MORPH_OPEN):  # erases dark text, or light text
        levels = _apply_morphology(pixels, operation, 7)[region]
        counts = np.convolve(np.bincount(levels, minlength=256), np.ones(_PAPER_LEVEL_COUNT))
        shares.append(float(counts.max()) / max(len(levels), 1))
    return max(shares)


def _blur_pixels(pixels: Any, sigma: float) -> Floats:
    side = 2 * round(2.5 * sigma) + 1
    return cast(
        Floats, cv2.GaussianBlur(pixels, (side, side), sigma, borderType=cv2.BORDER_REPLICATE)
    )


def _apply_morphology(pixels: NDArray[Any], operation: int, side: int) -> NDArray[Any]:
    return cv2.morphologyEx(pixels.astype(np.uint8), operation, np.ones((side, side), np.uint8))
