"""Find the pairs of keypoints that roughly agree on one transform.

A pair's two frames determine a similarity transform. So each pair is a hypothesis that the others
support or not, and no random sampling is needed.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cbir.arrays import Floats, Ints
from cbir.jit import compile_kernel, compile_subroutine
from cbir.matching.keypoints.frames import Complexes, PackedFrames, unpack_frames

_MAX_HYPOTHESIS_COUNT = 48
_MAX_AXIS_ERROR = 0.45  # relative, so about 25° or a factor of 1.5 in scale
_POSITION_TOLERANCE = 12.0  # units
_DISTORTION_TOLERANCE = 0.25  # of the distance from the hypothesis, which allows for perspective
_MAX_SCALE = 8.0


class Correspondences(NamedTuple):
    """Pairs of keypoints. For a mirrored pair, the query's frame is reflected about x = 0."""

    query_points: Complexes
    stored_points: Complexes
    similarities: Complexes  # the rotation and scale from the query's frame to the stored one
    is_mirrored: Ints
    weights: Floats
    stored_axes: Complexes

    @classmethod
    def from_frames(
        cls, query: PackedFrames, stored: PackedFrames, is_mirrored: Ints, weights: Floats
    ) -> Correspondences:
        query_points, query_axes = (
            np.where(is_mirrored, -values.conj(), values) for values in unpack_frames(query)
        )
        stored_points, stored_axes = unpack_frames(stored)
        similarities = np.asarray(stored_axes / query_axes, np.complex64)
        return cls(query_points, stored_points, similarities, is_mirrored, weights, stored_axes)

    def select_pairs(self, selection: Ints | NDArray[np.bool_]) -> Correspondences:
        fields: list[Any] = [values[selection] for values in self]
        return Correspondences(*fields)


def find_consensus(pairs: Correspondences, offsets: Ints) -> NDArray[np.bool_]:
    """In each group `offsets[i]:offsets[i + 1]` of `pairs`, mark the consensus of greatest weight.

    Each group is in order of decreasing weight, since only its first pairs are hypotheses.
    """
    is_consistent = np.empty(len(pairs.weights), bool)
    _mark_consensus(*pairs[:5], offsets, is_consistent)
    return is_consistent


@compile_kernel(_nrt=False, fastmath={"reassoc", "nsz"})
def _mark_consensus(
    query_points: Complexes,
    stored_points: Complexes,
    similarities: Complexes,
    is_mirrored: Ints,
    weights: Floats,
    offsets: Ints,
    is_consistent: NDArray[np.bool_],
) -> None:
    position_limit, distortion_limit = (
        np.float32(_POSITION_TOLERANCE**2),
        np.float32(_DISTORTION_TOLERANCE**2),
    )
    for group in range(len(offsets) - 1):
        start, stop = np.uint64(offsets[group]), np.uint64(offsets[group + 1])
        hypothesis_count = min(offsets[group + 1] - offsets[group], _MAX_HYPOTHESIS_COUNT)
        best_hypothesis, best_support = start, np.float32(0)
        # The extra, last pass repeats the best hypothesis, which leaves its marks.
        for step in range(hypothesis_count + (hypothesis_count > 0)):
            hypothesis = start + np.uint64(step) if step < hypothesis_count else best_hypothesis
            similarity, mirrored = similarities[hypothesis], is_mirrored[hypothesis]
            query_origin, stored_origin = query_points[hypothesis], stored_points[hypothesis]
            squared_scale = _square_length(similarity)
            is_plausible = _MAX_SCALE**-2 < squared_scale < _MAX_SCALE**2
            axis_limit, support = (
                np.float32(_MAX_AXIS_ERROR**2 * squared_scale * is_plausible),
                np.float32(0),
            )
            for index in range(start, stop):  # has no branch, so that it is vectorised
                offset = stored_points[index] - stored_origin
                error = offset - similarity * (query_points[index] - query_origin)
                is_consistent[index] = agrees = (
                    (is_mirrored[index] == mirrored)
                    & (_square_length(similarities[index] - similarity) < axis_limit)
                    & (
                        _square_length(error)
                        < position_limit + distortion_limit * _square_length(offset)
                    )
                )
                support += weights[index] * np.float32(agrees)
            if support > best_support:
                best_hypothesis, best_support = hypothesis, support


@compile_subroutine()
def _square_length(value: np.complex64) -> np.float32:
    return value.real * value.real + value.imag * value.imag
