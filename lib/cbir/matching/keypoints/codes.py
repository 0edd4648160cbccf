"""Binary codes of 128 bits, and the search for codes within a Hamming distance.

A code is two uint64 words. The first is the same for a patch and its mirror image, and the second
is inverted, so one comparison gives the distance in both orientations.
"""

from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from cbir.arrays import Floats, Ints
from cbir.jit import compile_kernel
from cbir.matching.keypoints.description import IS_SYMMETRIC, multiply_matrices

type Codes = NDArray[np.uint64]  # (count, 2)

WORD_BIT_COUNT = 64
PROJECTION_FILE_NAME = "projection.npy"


class Pairs(NamedTuple):
    """Pairs of a query's code and a stored code."""

    query_indices: Ints
    stored_indices: Ints
    distances: Ints
    is_mirrored: Ints  # 0 or 1


def encode_descriptors(descriptors: Floats) -> Codes:
    """Return the code of each column of `descriptors`."""
    mean, symmetric, antisymmetric = _load_projection()
    centred = descriptors - mean
    values = [
        multiply_matrices(symmetric, centred[IS_SYMMETRIC]),
        multiply_matrices(antisymmetric, centred[~IS_SYMMETRIC]),
    ]
    return pack_bits(np.concatenate(values).T > 0)


def pack_bits(bits: NDArray[np.bool_]) -> Codes:
    """Return a code for each row of 128 `bits`."""
    return np.packbits(np.ascontiguousarray(bits), axis=1).view("<u8")


def find_pairs(
    query_codes: Codes, stored_codes: Codes, ranges: Ints, max_distance: int, max_count: int
) -> Pairs:
    """For each (query index, start, stop) of `ranges`, find the nearest of those `stored_codes`.

    A range gives its `max_count` nearest codes within `max_distance`. Ties go to the first.
    """
    lengths = ranges[:, 2] - ranges[:, 1]
    max_length = int(lengths.max(initial=0))
    # Pages that the kernel does not write to take no memory.
    pairs = np.empty((int(np.minimum(lengths, max_count).sum()), 4), np.int64)
    scratch = np.empty(max_length, np.int32), np.empty(max_distance + 1, np.int64)
    count = _fill_pairs(query_codes, stored_codes.reshape(-1), ranges, max_count, *scratch, pairs)
    return Pairs(*pairs[:count].T.copy())


@cache
def _load_projection() -> tuple[Floats, Floats, Floats]:
    """The file has a row for each component of a descriptor: its mean, then its weight in each bit.

    `scripts/tools/keypoint_projection.py` fits it.
    """
    with files(__package__).joinpath(PROJECTION_FILE_NAME).open("rb") as file:
        table = np.load(file, allow_pickle=False).astype(np.float32)
    weights = table[:, 1:]
    return table[:, :1], weights[IS_SYMMETRIC].T.copy(), weights[~IS_SYMMETRIC].T.copy()


@intrinsic  # type: ignore[untyped-decorator]
def count_bits(_context: Any, _word: Any) -> Any:
    """Return the number of set bits of a uint64, in a kernel."""
    return types.int64(types.uint64), lambda _, builder, __, arguments: builder.ctpop(*arguments)


@compile_kernel(_nrt=False)
def _fill_pairs(
    query_codes: Codes,
    stored_words: NDArray[np.uint64],
    ranges: Ints,
    max_count: int,
    distances: NDArray[np.int32],
    histogram: Ints,
    pairs: Ints,
) -> int:
    """`distances` and `histogram` are scratch. The latter has an item for each distance to keep."""
    max_distance, count = len(histogram) - 1, 0
    for row in range(len(ranges)):
        query_index, start, stop = ranges[row, 0], ranges[row, 1], ranges[row, 2]
        first, second = query_codes[query_index, 0], query_codes[query_index, 1]
        words, near_count = stored_words[2 * start : 2 * stop], 0
        for offset in range(stop - start):  # has no branch, so that it is vectorised
            flips = count_bits(second ^ words[2 * offset + 1])
            distance = count_bits(first ^ words[2 * offset]) + min(flips, WORD_BIT_COUNT - flips)
            distances[offset] = distance
            near_count += distance <= max_distance
        limit, tie_count = max_distance, near_count
        if near_count > max_count:
            for distance in range(len(histogram)):
                histogram[distance] = 0
            for offset in range(stop - start):
                if distances[offset] <= max_distance:
                    histogram[distances[offset]] += 1
            limit, tie_count, near_count = 0, max_count, max_count
            while histogram[limit] < tie_count:
                tie_count -= histogram[limit]
                limit += 1
        end = count + near_count
        for offset in range(stop - start if near_count else 0):
            if distances[offset] <= limit:
                tie_count -= distances[offset] == limit
                if distances[offset] < limit or tie_count >= 0:
                    pairs[count, 0], pairs[count, 1] = query_index, start + offset
                    pairs[count, 2] = distances[offset]
                    pairs[count, 3] = (
                        2 * count_bits(second ^ words[2 * offset + 1]) > WORD_BIT_COUNT
                    )
                    count += 1
                    if count == end:
                        break
    return count
