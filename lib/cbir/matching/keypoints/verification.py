"""Decide whether a query shows a stored image. The decision depends on that pair alone.

Keypoints alone also align two pictures with the same watermark, caption or frame. So the previews
must agree under the transform as well, in one of the ways of `_shows_same_picture`. Its
thresholds are empirical: `scripts/bench/run match-quality` measures the effect of a change.
"""

from math import log, log1p
from typing import NamedTuple

import cv2
import numpy as np

from cbir.arrays import Doubles
from cbir.matching.keypoints.comparison import Comparison, measure_difference
from cbir.matching.keypoints.features import ImageKeypoints
from cbir.matching.keypoints.frames import LONG_SIDE_UNITS
from cbir.matching.keypoints.geometry import (
    Alignment,
    InlierStatistics,
    find_overlap,
    iterate_alignments,
)

type Box = tuple[int, int, int, int]  # left, top, right, bottom in upright pixels

_MIN_COVERAGE = 0.04  # of the stored image; less is too few pixels of its preview
_MIN_OVERLAP = 0.3  # of either image
_MIN_IMPERFECT_OVERLAP = 0.5  # a tiled watermark aligns with itself in any smaller overlap
_MAX_EXACT_CONFLICT = 0.04  # the conflicting share of a copy that nothing covers
_EDGE_TOLERANCE = 2.5  # units; a box that is this near to an edge extends to it
_MAX_COLOUR_DIFFERENCE = 5  # levels, between plain copies
_MAX_PREVIEW_DIFFERENCE = 6


class Match(NamedTuple):
    inlier_count: int
    coverage: float  # the share of the stored image that the query shows
    is_mirrored: bool
    rotation: float
    query_box: Box
    stored_box: Box


def verify_match(
    query: ImageKeypoints, stored: ImageKeypoints, allows_views: bool = True
) -> Match | None:
    """With `allows_views`, another photograph of the same rigid object is a match too."""
    for alignment in iterate_alignments(query, stored):
        polygons = find_overlap(alignment.matrix, (0, 0, *stored.extent), query.extent)
        coverage = _measure_coverage(polygons[0], stored)
        overlap = max(coverage, _measure_coverage(polygons[1], query))
        if coverage < _MIN_COVERAGE or overlap < _MIN_OVERLAP:
            continue
        comparison = Comparison(query, stored, alignment)
        if _shows_same_picture(comparison, stored, alignment, coverage, overlap, allows_views):
            if comparison.conflicting_share > _MAX_EXACT_CONFLICT:
                bounds = np.multiply(comparison.find_visible_bounds(), 2 * stored.extent)
                polygons = find_overlap(alignment.matrix, bounds.tolist(), query.extent)
            return Match(
                len(alignment.inliers.weights),
                round(_measure_coverage(polygons[0], stored), 2),
                alignment.is_mirrored,
                _round_rotation(alignment.rotation),
                _compute_box(polygons[1], query),
                _compute_box(polygons[0], stored),
            )
    if _is_plain_copy(query, stored):
        boxes = (0, 0, query.width, query.height), (0, 0, stored.width, stored.height)
        return Match(0, 1.0, False, 0.0, *boxes)
    return None


def _shows_same_picture(
    comparison: Comparison,
    stored: ImageKeypoints,
    alignment: Alignment,
    coverage: float,
    overlap: float,
    allows_views: bool,
) -> bool:
    mutual_count = alignment.mutual_count
    if overlap < _MIN_IMPERFECT_OVERLAP:
        return comparison.conflicting_share < 0.08 and comparison.oblique_share > 0.07
    # Of the stored keypoints that the overlap should hold.
    inlier_share = len(alignment.inliers.weights) / (coverage * len(stored.codes) + 3)
    is_densely_aligned = comparison.agreeing_share > 0.4 and inlier_share > 0.5
    if is_densely_aligned and comparison.conflicting_share <= _MAX_EXACT_CONFLICT:
        return True
    if comparison.agreeing_share < 0.08 or comparison.conflicting_share > 0.85:
        return False
    inliers = alignment.measure_inliers(stored)
    is_copy = not _is_look_alike(comparison, inliers, mutual_count) and (
        is_densely_aligned
        or _is_overlaid_copy(comparison, mutual_count)
        or _is_relit_copy(comparison, inlier_share)
        or _is_inset_copy(comparison)
    )
    if is_copy or (allows_views and _is_other_view(comparison, alignment, inliers)):
        is_photographed = inliers.perspective > 1.4 and mutual_count >= 15
        return not (
            _is_shared_frame(comparison, is_photographed) or _is_shared_form(comparison, inliers)
        )
    return False


def _is_overlaid_copy(comparison: Comparison, mutual_count: int) -> bool:
    """Most levels are equal. Under a shared watermark, only those of the watermark are."""
    return comparison.equal_share > 0.57 and (
        comparison.equal_share
        + 0.8 * comparison.solid_share
        + 0.3 * comparison.correlation
        + 0.1 * log1p(mutual_count)
        > 1.2
    )


def _is_relit_copy(comparison: Comparison, inlier_share: float) -> bool:
    """The levels differ, as in a photo of a print, but the detail agrees between the inliers."""
    return (
        inlier_share > 0.32
        and comparison.correlation > 0.5
        and comparison.solid_share > 0.12
        and comparison.hull_agreement > 0.5
    )


def _is_inset_copy(comparison: Comparison) -> bool:
    """A solid region, larger than a sticker, is the same in different surroundings."""
    return (
        comparison.solid_share > 0.32
        and comparison.hull_agreement > 0.8
        and comparison.equal_share > 0.3
        and comparison.oblique_share > 0.06
    )


def _is_other_view(comparison: Comparison, alignment: Alignment, inliers: InlierStatistics) -> bool:
    """One plane of a scene agrees, as between two photographs of a building or a book.

    The weights are from a logistic regression of such pairs against look-alikes and overlays.
    """
    # A watermark has one size and orientation in both images, which a moved camera rarely gives.
    is_unmoved = abs(alignment.scale - 1) < 0.03 and abs(alignment.rotation) < 1.5
    if alignment.mutual_count < 7 or (
        is_unmoved and inliers.perspective < 1.4 and comparison.conflicting_share > 0.4
    ):
        return False
    # Two shared captions have near codes, and little agrees between them.
    may_be_captions = inliers.best_distance < 20 and comparison.conflicting_share > 0.3
    if comparison.hull_agreement < (0.45 if may_be_captions else 0.33):
        return False
    if inliers.perspective > 1.5 and inliers.fine_count >= 60 and comparison.hull_agreement > 0.7:
        return True  # whatever glare does to the rest
    if comparison.correlation < 0.45 and comparison.conflicting_share > 0.45:  # as around a logo
        return False
    perspective = log(min(max(inliers.perspective, 0.9), 2.5))
    evidence = (
        (1.9 + 3.4 * perspective) * log1p(inliers.fine_count)
        + 13.3 * comparison.hull_agreement
        + 7 * comparison.correlation
        - 14.8 * comparison.conflicting_share
        - 7.2 * comparison.background_share
        # An overlay's codes are nearly equal in both images, and a second photograph's are not.
        + 0.74 * min(inliers.best_distance, 27)
    )
    return evidence > 28.6


def _is_look_alike(comparison: Comparison, inliers: InlierStatistics, mutual_count: int) -> bool:
    """Only coarse shapes agree, and not closely, as between two animals in one pose."""
    return (
        inliers.fine_count < 0.55 * mutual_count
        and inliers.best_distance > 11
        and comparison.conflicting_share > 0.2
    )


def _is_shared_frame(comparison: Comparison, is_photographed: bool) -> bool:
    """What agrees is text and bars on a plain background, and each image has its own inset."""
    # A photograph of a printed page is plain too, but its levels are not those of the original.
    is_rendered = comparison.equal_share > (0.44 if is_photographed else 0.06) or (
        comparison.conflicting_share > 0.45 and comparison.background_share > 0.5
    )
    return (
        comparison.conflicting_share > 0.05
        and is_rendered
        and comparison.replaced_share > 0.1
        and comparison.oblique_share < 0.07
        and comparison.paper_share > 0.58
        and comparison.background_share > 0.36
        and comparison.replaced_contrast > 14
    )


def _is_shared_form(comparison: Comparison, inliers: InlierStatistics) -> bool:
    """Two flat scans of documents have one layout, and some lines that differ."""
    return (
        inliers.best_distance > 10.5
        and inliers.perspective < 1.7
        and comparison.conflicting_share > 0.05
        and comparison.correlation < 0.8
        and comparison.background_share > 0.8
    )


def _is_plain_copy(query: ImageKeypoints, stored: ImageKeypoints) -> bool:
    """Return whether the whole images are equal but for size and compression."""
    # Resizing rounds each side by up to a pixel.
    tolerance = 0.01 + 1 / min(query.width, query.height, stored.width, stored.height)
    return (
        abs(query.width * stored.height / (query.height * stored.width) - 1) <= tolerance
        and int(cv2.absdiff(query.colours, stored.colours).max()) <= _MAX_COLOUR_DIFFERENCE
        and measure_difference(query, stored) <= _MAX_PREVIEW_DIFFERENCE
    )


def _measure_coverage(polygon: Doubles, image: ImageKeypoints) -> float:
    area = cv2.contourArea(polygon.astype(np.float32)) if len(polygon) else 0
    return min(area / (image.extent[0] * image.extent[1]), 1.0)


def _round_rotation(degrees: float) -> float:
    """Return a value above -180 and up to 180, which is never -0."""
    return round(180 - (180 - round(degrees, 1)) % 360, 1)


def _compute_box(polygon: Doubles, image: ImageKeypoints) -> Box:
    polygon = np.where(polygon < _EDGE_TOLERANCE, 0, polygon)
    polygon = np.where(image.extent - polygon < _EDGE_TOLERANCE, image.extent, polygon)
    pixels = np.rint(polygon * (max(image.width, image.height) / LONG_SIDE_UNITS)).astype(int)
    return *pixels.min(axis=0).tolist(), *pixels.max(axis=0).tolist()
