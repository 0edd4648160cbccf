"""Fit the transform between two images to their keypoints, and derive where they overlap."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import atan2, degrees, sqrt
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from cbir.arrays import Doubles, Floats
from cbir.matching.keypoints.codes import find_pairs
from cbir.matching.keypoints.consensus import Correspondences, find_consensus
from cbir.matching.keypoints.features import WORKING_SIDE, ImageKeypoints
from cbir.matching.keypoints.frames import Complexes

_MIN_INLIER_COUNT = 5
_MAX_DISTANCE = 40  # bits of 128; about one unrelated pair in 500 is within it
_MAX_WEIGHT = 46  # of a pair, less its distance
_PAIRS_PER_KEYPOINT = 2
_MAX_ALIGNMENT_COUNT = 3
_MIN_SUPPORT = 80
_MIN_MUTUAL_COUNT = 4
_MAX_ERROR = 0.02  # of the root of the stored image's area
_MAX_AXIS_ERROR = 0.5
_MIN_HOMOGRAPHY_INLIER_COUNT = 10
_MAX_STRETCH = 2.5
_ROUNDING_ERROR = 0.3  # units
_MIRROR = np.diag([-1.0, 1, 1])


class InlierStatistics(NamedTuple):
    # The median error under a similarity transform, over that under the homography. It is about 1
    # if a program placed the shared part, and larger between two photographs.
    perspective: float
    fine_count: int  # of the inliers that are small and precisely aligned
    best_distance: float  # the mean Hamming distance of the 8 nearest pairs


@dataclass(frozen=True, eq=False)
class Alignment:
    """`matrix` is the homography from the stored image's units to the query's."""

    matrix: Doubles
    linear_map: Doubles  # 2 × 2: the derivative of `matrix` at the centre of the inliers
    inliers: Correspondences  # no keypoint is in two of them
    mutual_count: int  # of the inliers whose codes are each other's nearest

    @property
    def is_mirrored(self) -> bool:
        return bool(self.inliers.is_mirrored[0])

    @property
    def scale(self) -> float:
        (a, b), (c, d) = self.linear_map.tolist()
        return sqrt(abs(a * d - b * c))

    @property
    def rotation(self) -> float:
        """The query's clockwise rotation in degrees, after any left-right mirroring."""
        (a, b), (c, d) = self.linear_map.tolist()
        if self.is_mirrored:
            a, c = -a, -c
        return degrees(atan2(c - b, a + d))

    def measure_inliers(self, stored: ImageKeypoints) -> InlierStatistics:
        query_points, stored_points = self.inliers[:2]
        points = -query_points.conj() if self.is_mirrored else query_points
        errors = abs(_transform_points(points, np.linalg.inv(self.matrix)) - stored_points)
        similarity_error = _measure_similarity_error(query_points, stored_points)
        pixel_size = sqrt(stored.extent[0] * stored.extent[1]) / WORKING_SIDE
        sigmas = abs(self.inliers.stored_axes) / pixel_size
        return InlierStatistics(
            similarity_error / (float(np.median(errors)) + _ROUNDING_ERROR),
            int(np.count_nonzero((sigmas < 3.2) & (errors < 1.5 * pixel_size))),
            _MAX_WEIGHT - float(self.inliers.weights[:8].mean()),
        )


def iterate_alignments(query: ImageKeypoints, stored: ImageKeypoints) -> Iterator[Alignment]:
    """Yield the transform with the most support, and then those of the pairs that remain.

    A watermark or a frame that both images have can outweigh the picture that they also share.
    """
    ranges = np.zeros((len(query.codes), 3), np.int64)
    ranges[:, 0], ranges[:, 2] = np.arange(len(ranges)), len(stored.codes)
    code_pairs = find_pairs(query.codes, stored.codes, ranges, _MAX_DISTANCE, _PAIRS_PER_KEYPOINT)
    order = code_pairs.distances.argsort(kind="stable")
    query_indices, stored_indices, distances, is_mirrored = (each[order] for each in code_pairs)
    weights = (_MAX_WEIGHT - distances).astype(np.float32)
    pairs = Correspondences.from_frames(
        query.frames[query_indices], stored.frames[stored_indices], is_mirrored, weights
    )
    max_error = _MAX_ERROR * sqrt(stored.extent[0] * stored.extent[1])
    is_mutual = _mark_first(query_indices) & _mark_first(stored_indices)
    for _ in range(_MAX_ALIGNMENT_COUNT):
        is_consistent = find_consensus(pairs, np.array([0, len(pairs.weights)]))
        support = pairs.weights[is_consistent]
        has_mutual_pairs = np.count_nonzero(is_mutual & is_consistent) >= _MIN_MUTUAL_COUNT
        if len(support) < _MIN_INLIER_COUNT or support.sum() < _MIN_SUPPORT or not has_mutual_pairs:
            return
        inverse, is_inlier = _fit_homography(pairs, is_consistent, max_error)
        mutual_count = int(np.count_nonzero(is_mutual & is_inlier))
        alignment = _create_alignment(pairs.select_pairs(is_inlier), inverse, mutual_count)
        if alignment and mutual_count >= _MIN_MUTUAL_COUNT:
            yield alignment
        is_remaining = ~(is_inlier if alignment else is_consistent)
        pairs, is_mutual = pairs.select_pairs(is_remaining), is_mutual[is_remaining]


def find_overlap(
    matrix: Doubles, stored_bounds: Sequence[float], query_extent: tuple[float, float]
) -> tuple[Doubles, Doubles]:
    """Return the part of `stored_bounds` that lies in the query, as a polygon in each's units."""
    x0, y0, x1, y1 = stored_bounds
    polygon = list(np.array([[x0, y0, 1], [x1, y0, 1], [x1, y1, 1], [x0, y1, 1]], np.float64))
    x_row, y_row, depth_row = matrix
    # Clipping before the division keeps out the points behind the camera.
    right, bottom = query_extent[0] * depth_row - x_row, query_extent[1] * depth_row - y_row
    for edge in (x_row, y_row, right, bottom):
        clipped = []
        margins = [float(edge @ point) for point in polygon]
        for index, (point, margin) in enumerate(zip(polygon, margins, strict=True)):
            previous, previous_margin = polygon[index - 1], margins[index - 1]
            if (margin >= 0) != (previous_margin >= 0):
                clipped.append(point + (previous - point) * margin / (margin - previous_margin))
            if margin >= 0:
                clipped.append(point)
        polygon = clipped
    points = np.reshape(polygon, (-1, 3))
    projected = points @ matrix.T
    return points[:, :2], projected[:, :2] / projected[:, 2:]


def _fit_homography(
    pairs: Correspondences, is_consistent: NDArray[np.bool_], max_error: float
) -> tuple[Doubles, NDArray[np.bool_]]:
    """Return the transform from the query to the stored image, and its inliers.

    It is an affine transform of the consensus, unless a homography of the pairs near it is better.
    """
    is_mirrored = bool(pairs.is_mirrored[is_consistent.argmax()])
    query_points, stored_points = map(_to_coordinates, pairs[:2])
    affine, _ = cv2.estimateAffine2D(
        query_points[is_consistent],
        stored_points[is_consistent],
        ransacReprojThreshold=max_error,
        maxIters=200,
        refineIters=2,
    )
    if affine is None:
        return np.eye(3), np.zeros_like(is_consistent)
    matrix = np.vstack([affine, [0, 0, 1]])
    similarity = pairs.similarities[is_consistent].mean()
    is_compatible = abs(pairs.similarities / similarity - 1) < _MAX_AXIS_ERROR
    is_compatible &= pairs.is_mirrored == is_mirrored

    def measure_errors(matrix: NDArray[Any]) -> NDArray[Any]:
        projected = _transform_points(pairs.query_points, matrix)
        return np.where(is_compatible, abs(projected - pairs.stored_points), np.inf) / max_error

    def measure_cost(errors: NDArray[Any]) -> float:
        return float(np.square(np.minimum(errors, 1)).sum())

    errors = measure_errors(matrix)
    near_count = np.count_nonzero(is_near := errors < 6)
    is_affine = np.count_nonzero(errors < 0.4) > 0.75 * near_count
    if near_count >= _MIN_HOMOGRAPHY_INLIER_COUNT and not is_affine:
        homography, _ = cv2.findHomography(
            query_points[is_near],
            stored_points[is_near],
            cv2.USAC_DEFAULT,
            0.6 * max_error,
            maxIters=300,
        )
        # Its two extra parameters must explain more than one pair.
        if (
            homography is not None
            and measure_cost(new_errors := measure_errors(homography)) < measure_cost(errors) - 1
        ):
            return homography.astype(np.float64), new_errors < 1
    return matrix, errors < 1


def _create_alignment(
    inliers: Correspondences, inverse: Doubles, mutual_count: int
) -> Alignment | None:
    """Return None unless `inverse`, from the query to the stored image, is plausible."""
    inliers = inliers.select_pairs(_mark_first(inliers[0]) & _mark_first(inliers[1]))
    is_invertible, matrix = cv2.invert(inverse)
    if len(inliers.weights) < _MIN_INLIER_COUNT or not is_invertible:
        return None
    centre = complex(inliers.stored_points.mean())
    matrix = matrix / (matrix[2] @ (centre.real, centre.imag, 1))
    image_centre = matrix[:2] @ (centre.real, centre.imag, 1)
    linear_map = matrix[:2, :2] - np.outer(image_centre, matrix[2, :2])
    (a, b), (c, d) = linear_map.tolist()
    # The singular values are the sum and the difference of these.
    conformal, anticonformal = abs(complex(a + d, c - b)), abs(complex(a - d, c + b))
    if conformal + anticonformal >= _MAX_STRETCH * (conformal - anticonformal):
        return None
    if inliers.is_mirrored[0]:
        matrix, linear_map = _MIRROR @ matrix, _MIRROR[:2, :2] @ linear_map
    return Alignment(matrix, linear_map, inliers, mutual_count)


def _measure_similarity_error(source: Complexes, target: Complexes) -> float:
    """Return the median error of a least-squares similarity, fitted again without its outliers."""
    is_near = np.ones(len(source), bool)
    for _ in range(2):
        x, y = source - source[is_near].mean(), target - target[is_near].mean()
        errors = abs(y - x * (x.conj() * y)[is_near].sum() / np.square(abs(x[is_near])).sum())
        median = float(np.median(errors))
        is_near = errors <= 2 * median
    return median


def _mark_first(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Return a mask of the first occurrence of each value."""
    is_first = np.zeros(len(values), bool)
    is_first[np.unique(values, return_index=True)[1]] = True
    return is_first


def _transform_points(points: Complexes, matrix: Doubles) -> Complexes:
    coordinates = cv2.perspectiveTransform(_to_coordinates(points)[None], matrix)
    return coordinates.view(np.complex64).ravel()


def _to_coordinates(points: Complexes) -> Floats:
    return np.asarray(points.view(np.float32).reshape(-1, 2))
