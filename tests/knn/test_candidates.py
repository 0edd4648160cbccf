from typing import NamedTuple

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from cbir.knn.candidates import select_top_candidates

QUERY_COUNT = 5


class Hit(NamedTuple):
    query_index: int
    address: int
    distance: float


HIT_LISTS = st.lists(
    st.builds(Hit, st.integers(0, 3), st.integers(0, 30), st.sampled_from([0, 0.5, 1, 2, 3])),
    unique_by=lambda hit: (hit.query_index, hit.address),
)


def select_candidates(hits, k):
    query_indices, addresses, distances = np.array(hits, float).reshape(-1, 3).T
    return select_top_candidates(
        query_indices.astype(int), addresses.astype(int), distances, QUERY_COUNT, k
    )


def list_hits(candidates):
    columns = candidates.query_indices, candidates.addresses, candidates.distances
    return list(map(Hit, *columns, strict=True))


def format_path(address):
    """Return a path whose sort order differs from that of `address`."""
    return f"{address * 7 % 31}.jpg"


def read_paths(addresses):
    return pa.array(map(format_path, addresses))


@settings(derandomize=True, deadline=None)
@given(HIT_LISTS, st.integers(1, 6))
def test_select_top_candidates_keeps_k_nearest_and_ties(hits, k):
    def count_nearer_hits(hit):
        return sum(
            other.query_index == hit.query_index and other.distance < hit.distance for other in hits
        )

    expected = [hit for hit in hits if count_nearer_hits(hit) < k]
    expected.sort(key=lambda hit: (hit.query_index, hit.distance, hit.address))
    assert list_hits(select_candidates(hits, k)) == expected


@settings(derandomize=True, deadline=None)
@given(HIT_LISTS, st.integers(1, 6))
def test_take_top_k_breaks_ties_by_path(hits, k):
    ranked_hits = sorted(hits, key=lambda hit: (hit.distance, format_path(hit.address)))
    expected = []
    for query_index in range(QUERY_COUNT):
        expected += [hit for hit in ranked_hits if hit.query_index == query_index][:k]
    assert list_hits(select_candidates(hits, k).take_top_k(k, read_paths)) == expected


def test_take_top_k_reads_only_paths_of_ties():
    requested_addresses = []

    def record_read(addresses):
        requested_addresses.append(addresses.tolist())
        return read_paths(addresses)

    hits = [Hit(0, 1, 1.0), Hit(0, 2, 2.0), Hit(1, 3, 2.0)]
    select_candidates(hits, 5).take_top_k(5, record_read)
    assert requested_addresses == []
    select_candidates([*hits, Hit(0, 4, 2.0)], 5).take_top_k(5, record_read)
    assert requested_addresses == [[2, 4]]
