"""The inner loop of a scan: several partitions, each against the queries that probe it.

Dot products of 8-bit codes score every row. Exact distances are computed only for the shortlist of
rows whose score is within the query's threshold (see `codes`).
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cbir.arrays import Doubles, Floats, Ints
from cbir.jit import compile_kernel, compile_subroutine
from cbir.knn.kernels.codes import (
    MAX_THRESHOLD,
    Codes,
    QuantisedRows,
    allocate_quantised_rows,
    compute_row_scale,
    compute_threshold,
    quantise_row,
)
from cbir.knn.kernels.distances import Matrix, compute_distance, compute_euclidean_radius
from cbir.knn.kernels.simd import (
    MASK_SIZE,
    QUERY_GROUP_SIZE,
    TILE_SIZE,
    compare_scores,
    count_set_bits,
    count_trailing_zeros,
    find_score_range,
    prefetch_row,
    score_tile,
)
from cbir.knn.kernels.vector_ir import view_memory

# A partition as the kernel receives it. Passing its arrays one by one would take longer than
# scanning it for one query, so the first six fields are their memory addresses.
_POINTER_FIELDS = ("rows", "addresses", "centre", "tiles", "coefficients", "duplicate_counts")
PARTITION_RECORD = np.dtype(
    [(name, np.int64) for name in (*_POINTER_FIELDS, "row_count", "max_duplicate_count")]
    + [("scale", np.float64), ("norm", np.float64)]
)

_MAX_PREFETCHED_ROWS = 32


class Results(NamedTuple):
    """A max-heap of each query's k smallest distances, and a log of the rows that entered one.

    In a range search, k exceeds the row count, and `heaps` is one fixed radius per query.
    """

    heaps: Doubles  # (query, k)
    pairs: Ints  # (2, entry): query indices, then addresses
    distances: Doubles  # (entry,)


class _ScratchBuffers(NamedTuple):
    """Buffers for one group of queries. A *slot* is the index of a query within its group."""

    queries: QuantisedRows
    factors: Floats  # (1, slot): 2 × the query's quantisation step / scale
    bounds: Doubles  # (slot, 4): the query's scale, |q̂|², f, and its highest evaluated score
    scores: Floats  # (slot, row)
    shortlists: Ints  # (slot, row), and in the last column the size
    distances: Doubles  # (slot, row): exact distances


def pack_partition(rows: Matrix, addresses: Ints, codes: Codes) -> bytes:
    """Return a `PARTITION_RECORD`, which is valid only while the arguments are alive."""
    arrays = rows, addresses, codes.centre, codes.tiles, codes.coefficients, codes.duplicate_counts
    sizes = len(rows), codes.duplicate_counts.max(initial=0)
    record = (*(array.ctypes.data for array in arrays), *sizes, codes.scale, codes.norm)
    return np.array(record, PARTITION_RECORD).tobytes()


@compile_kernel()
def scan_probes(
    family: int,
    p: float,
    k: int,
    queries: Matrix,
    partitions: NDArray[Any],
    probe_offsets: Ints,
    query_indices: Ints,
    first_probe: int,
    heaps: Doubles,
    result_pairs: Ints,
    result_distances: Doubles,
    result_count: int,
) -> tuple[int, int]:
    """Scan each of `partitions` for `query_indices[probe_offsets[i]:probe_offsets[i + 1]]`.

    Starts at `query_indices[first_probe]`, and stops early if the log of `Results` may fill up.
    Returns the index of the next probe, and the new `result_count`.
    """
    max_row_count = 0
    for index in range(len(partitions)):
        max_row_count = max(max_row_count, partitions[index].row_count)
    max_row_count += -max_row_count % MASK_SIZE
    scratch_buffers = _ScratchBuffers(
        allocate_quantised_rows(QUERY_GROUP_SIZE, queries.shape[1]),
        np.empty((1, QUERY_GROUP_SIZE), np.float32),
        np.empty((QUERY_GROUP_SIZE, 4), np.float64),
        np.empty((QUERY_GROUP_SIZE, max_row_count), np.float32),
        np.empty((QUERY_GROUP_SIZE, max_row_count + 1), np.int64),
        np.empty((QUERY_GROUP_SIZE, max_row_count), np.float64),
    )
    for index in range(len(partitions)):
        first_probe, result_count = _scan_partition(
            family,
            p,
            k,
            queries,
            partitions[index],
            query_indices,
            first_probe,
            probe_offsets[index + 1],
            scratch_buffers,
            Results(heaps, result_pairs, result_distances),
            result_count,
        )
        if first_probe < probe_offsets[index + 1]:
            break
    return first_probe, result_count


# Inlining by Numba spares LLVM from optimising this twice, here and again in its caller.
@compile_subroutine(inline="always")
def _scan_partition(
    family: int,
    p: float,
    k: int,
    queries: Matrix,
    partition: Any,
    query_indices: Ints,
    start: int,
    stop: int,
    scratch_buffers: _ScratchBuffers,
    results: Results,
    result_count: int,
) -> tuple[int, int]:
    """Update the heaps of `query_indices[start:stop]`, and return what `scan_probes` does.

    Rows that remain in a heap or tie with its maximum, at most 2k per query, are logged.
    """
    quantised, factors, bounds, scores, shortlists, distances = scratch_buffers
    heaps, result_pairs, result_distances = results
    dimension, row_count = queries.shape[1], partition.row_count
    scale, norm = partition.scale, partition.norm
    tile_count, padded_count = -(-row_count // TILE_SIZE), row_count + -row_count % MASK_SIZE
    rows = view_memory(partition.rows, (row_count, dimension), queries.dtype)
    addresses = view_memory(partition.addresses, (row_count, 1), np.int64)
    centre = view_memory(partition.centre, (1, dimension), np.float64)
    tiles_shape = tile_count, -(-dimension // 4), TILE_SIZE
    tiles = view_memory(partition.tiles, tiles_shape, np.int32)
    coefficients = view_memory(partition.coefficients, (2, padded_count), np.float32)
    for slot in range(QUERY_GROUP_SIZE):
        for row in range(tile_count * TILE_SIZE, padded_count):
            scores[slot, row] = math.inf

    while start < stop:
        group_size = min(QUERY_GROUP_SIZE, stop - start)
        if result_count + group_size * min(2 * k, row_count) > len(result_distances):
            break
        for slot in range(group_size):
            query = query_indices[start + slot]
            query_scale = compute_row_scale(family, queries, query, norm)
            step, squared_norm, squared_error = quantise_row(
                queries, query, query_scale, centre, quantised, slot
            )
            bounds[slot, 0], bounds[slot, 1] = query_scale, squared_norm
            bounds[slot, 2], bounds[slot, 3] = math.sqrt(squared_error), -math.inf
            # Above 1e25, the rounding tolerance of the threshold alone exceeds any dot product.
            factors[0, slot] = min(2 * step / scale, 1e25)
        for index in range(start + group_size, min(start + 2 * group_size, len(query_indices))):
            prefetch_row(queries, query_indices[index])
            prefetch_row(heaps, query_indices[index])
        for tile in range(tile_count):
            score_tile(
                tiles, coefficients, tile, quantised.words, quantised.offsets, factors, scores
            )

        # Building all of the group's shortlists first hides the latency of prefetching their rows.
        for slot in range(group_size):
            query = query_indices[start + slot]
            threshold = _get_threshold(
                family, p, dimension, heaps[query, 0], partition, bounds, slot
            )
            if not _fill_shortlist(scores, slot, threshold, partition, k, 2 * k, shortlists):
                # Any k rows bound the k-th distance, and the lowest scores give a tight bound.
                kth_score = _estimate_kth_score(scores, slot, padded_count, threshold, k)
                _fill_shortlist(scores, slot, kth_score, partition, k, row_count, shortlists)
                _prefetch_shortlist(rows, shortlists, slot)
                kth_distance, bounds[slot, 3] = -math.inf, kth_score
                for index in range(shortlists[slot, -1]):
                    row = shortlists[slot, index]
                    distance = compute_distance(family, p, queries, query, rows, row, math.inf)
                    distances[slot, row], kth_distance = distance, max(kth_distance, distance)
                kth_distance = min(kth_distance, heaps[query, 0])
                threshold = _get_threshold(
                    family, p, dimension, kth_distance, partition, bounds, slot
                )
                _fill_shortlist(scores, slot, threshold, partition, k, row_count, shortlists)
            _prefetch_shortlist(rows, shortlists, slot)

        for slot in range(group_size):
            query, size = query_indices[start + slot], shortlists[slot, -1]
            for index in range(size):
                row = shortlists[slot, index]
                if scores[slot, row] > bounds[slot, 3]:
                    prefetch_row(addresses, row)
                    distances[slot, row] = compute_distance(
                        family, p, queries, query, rows, row, heaps[query, 0]
                    )
            for index in range(size if heaps.shape[1] == k else 0):
                distance = distances[slot, shortlists[slot, index]]
                if distance < heaps[query, 0]:
                    _replace_heap_maximum(heaps, query, distance)
            tie_count, max_distance = 0, heaps[query, 0]
            for index in range(size):
                row = shortlists[slot, index]
                distance = distances[slot, row]
                tie_count += distance == max_distance
                if distance < max_distance or (distance == max_distance and tie_count <= k):
                    result_pairs[0, result_count] = query
                    result_pairs[1, result_count] = addresses[row, 0]
                    result_distances[result_count] = distance
                    result_count += 1
        start += group_size
    return start, result_count


@compile_subroutine(_nrt=False, forceinline=True)
def _get_threshold(
    family: int,
    p: float,
    dimension: int,
    max_distance: float,
    partition: Any,
    bounds: Doubles,
    slot: int,
) -> np.float32:
    """Return the maximum score of a row within `max_distance` of the query in `slot`."""
    radius = compute_euclidean_radius(
        family, p, dimension, max_distance, partition.norm, bounds[slot, 0]
    )
    return compute_threshold(radius, bounds[slot, 1], bounds[slot, 2], partition.scale)


@compile_subroutine(_nrt=False, forceinline=True)
def _fill_shortlist(
    scores: Floats,
    slot: int,
    threshold: np.float32,
    partition: Any,
    k: int,
    max_size: int,
    shortlists: Ints,
) -> bool:
    """Write the ascending indices of rows with a score ≤ `threshold` to `shortlists[slot]`.

    Omits rows that have `k` earlier duplicates, which win the ties. Returns False, with an
    incomplete shortlist, if there are more than `max_size` rows.
    """
    duplicate_counts = view_memory(partition.duplicate_counts, (partition.row_count,), np.int64)
    has_duplicates, size = partition.max_duplicate_count >= k, 0
    for start in range(0, partition.row_count, MASK_SIZE):
        mask = compare_scores(scores, slot, start, threshold)
        while mask:
            row = start + count_trailing_zeros(mask)
            mask &= mask - 1
            shortlists[slot, size] = row
            size += not (has_duplicates and duplicate_counts[row] >= k)
        if size > max_size:
            return False
    shortlists[slot, -1] = size
    return True


@compile_subroutine(_nrt=False, forceinline=True)
def _prefetch_shortlist(rows: Matrix, shortlists: Ints, slot: int) -> None:
    for index in range(min(shortlists[slot, -1], _MAX_PREFETCHED_ROWS)):
        prefetch_row(rows, shortlists[slot, index])


@compile_subroutine(_nrt=False)
def _estimate_kth_score(
    scores: Floats, slot: int, padded_count: int, threshold: np.float32, k: int
) -> np.float32:
    """Bisect for a tight upper bound on the k-th lowest score, which must be ≤ `threshold`."""
    low, high = threshold, np.float32(-MAX_THRESHOLD)
    for start in range(0, padded_count, MASK_SIZE):
        minimum, maximum = find_score_range(scores, slot, start, threshold)
        low, high = min(low, minimum), max(high, maximum)
    if k == 1:
        return low
    for _ in range(24):
        middle, count = np.float32(0.5 * low + 0.5 * high), 0
        for start in range(0, padded_count, MASK_SIZE):
            count += count_set_bits(compare_scores(scores, slot, start, middle))
        if count < k:
            low = middle
        else:
            high = middle
            if count <= k + k // 8:
                break
    return high


@compile_subroutine(_nrt=False, forceinline=True)
def _replace_heap_maximum(heaps: Doubles, query: int, value: float) -> None:
    size, parent, child = heaps.shape[1], 0, 1
    while child < size:
        child += heaps[query, min(child + 1, size - 1)] > heaps[query, child]
        if heaps[query, child] <= value:
            break
        heaps[query, parent] = heaps[query, child]
        parent, child = child, 2 * child + 1
    heaps[query, parent] = value
