"""Compiled kernels that group a scan's probes and results, and select the nearest of each group."""

import numpy as np

from cbir.arrays import Doubles, Ints
from cbir.jit import compile_kernel, compile_subroutine


@compile_kernel(_nrt=False)
def group_by_key(keys: Ints, offsets: Ints, order: Ints) -> None:
    """Counting sort: `order[offsets[key]:offsets[key + 1]]` become the positions of each key.

    `offsets` must be zero, and have two more elements than there are possible keys.
    """
    for key in keys:
        offsets[key + 2] += 1
    for index in range(2, len(offsets)):
        offsets[index] += offsets[index - 1]
    for position in range(len(keys)):
        order[offsets[keys[position] + 1]] = position
        offsets[keys[position] + 1] += 1


@compile_kernel(_nrt=False)
def remove_stale_results(heaps: Doubles, pairs: Ints, distances: Doubles, count: int) -> int:
    """Move the logged rows within their query's k-th distance to the front. Return their count."""
    live_count = 0
    for index in range(count):
        query, distance = pairs[0, index], distances[index]
        pairs[0, live_count], pairs[1, live_count] = query, pairs[1, index]
        distances[live_count] = distance
        live_count += distance <= heaps[query, 0]
    return live_count


@compile_kernel()
def select_nearest(
    query_indices: Ints, addresses: Ints, distances: Doubles, query_count: int, k: int
) -> tuple[Ints, Ints, Doubles]:
    """Return the fields of `Candidates`: each query's `k` nearest rows, and ties of the k-th."""
    offsets, order = np.zeros(query_count + 2, np.int64), np.empty(len(distances), np.int64)
    group_by_key(query_indices, offsets, order)
    sorted_addresses, sorted_distances = (
        np.empty(len(order), np.int64),
        np.empty(len(order), np.float64),
    )
    count = 0
    for query in range(query_count):
        first, size = offsets[query], offsets[query + 1] - offsets[query]
        offsets[query] = start = count
        for index in range(size):
            sorted_addresses[start + index] = addresses[order[first + index]]
            sorted_distances[start + index] = distances[order[first + index]]
        _sort_rows(sorted_addresses, sorted_distances, start, start + size)
        count += min(size, k)
        while count < start + size and sorted_distances[count] == sorted_distances[count - 1]:
            count += 1
    offsets[query_count] = count
    return offsets[:-1], sorted_addresses[:count], sorted_distances[:count]


@compile_subroutine(inline="always")
def _sort_rows(addresses: Ints, distances: Doubles, start: int, stop: int) -> None:
    """Shell sort by distance and then by address. For a few rows it is an insertion sort."""
    gap = 1
    while gap * 48 < stop - start:
        gap = 3 * gap + 1
    while gap:
        for index in range(start + gap, stop):
            address, distance, position = addresses[index], distances[index], index
            while position >= start + gap and (
                distances[position - gap] > distance
                or (distances[position - gap] == distance and addresses[position - gap] > address)
            ):
                addresses[position] = addresses[position - gap]
                distances[position] = distances[position - gap]
                position -= gap
            addresses[position], distances[position] = address, distance
        gap //= 3
