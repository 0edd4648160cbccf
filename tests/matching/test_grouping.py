import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbir.matching import grouping
from cbir.matching.grouping import (
    ImageSignatures,
    find_connected_components,
    link_copies,
    match_signatures,
)


@pytest.fixture
def batch_sizes(monkeypatch):
    """The size of each call to a `may_be_copies` stub, which compares scalar thumbnails."""
    sizes = []

    def may_be_copies(first, second):
        sizes.append(len(first))
        return first == second

    monkeypatch.setattr(grouping, "may_be_copies", may_be_copies)
    return sizes


def make_signatures(vectors, image_ids):
    return ImageSignatures(np.float32(vectors), np.array(image_ids))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 19), st.integers(0, 19)), max_size=25))
def test_connected_components_match_transitive_closure(edges):
    sources, targets = np.array(edges, np.int64).reshape(-1, 2).T
    adjacency = np.eye(20)
    adjacency[sources, targets] = adjacency[targets, sources] = 1
    expected = (np.linalg.matrix_power(adjacency, 20) > 0).argmax(1)
    assert find_connected_components(20, sources, targets).tolist() == expected.tolist()


def test_dense_clusters_of_copies_are_linked_with_linear_check_count(batch_sizes):
    rng = np.random.default_rng(0)
    clustered_vectors = (
        rng.normal(size=(50, 16)).repeat(100, axis=0) * 0.1 + rng.normal(size=(5000, 16)) * 1e-4
    )
    vectors = np.concatenate([clustered_vectors, rng.normal(size=(500, 16)) * 0.3])
    roots = link_copies(make_signatures(vectors, [0] * 5000 + list(range(10, 5010, 10))))
    assert roots.tolist() == [0] * 5000 + list(range(5000, 5500))
    assert sum(batch_sizes) < 2 * len(vectors)


def test_copies_separated_by_dense_cluster_are_linked(batch_sizes):
    dense_cluster = np.random.default_rng(0).normal(size=(100, 2)) * 0.01
    roots = link_copies(make_signatures([[-1, 0], [1, 0], *dense_cluster], [0, 0] + [9] * 100))
    assert roots.tolist() == [0, 0] + [2] * 100


def test_query_matches_its_copy_instead_of_nearest_candidate(batch_sizes):
    candidates = make_signatures([[0, 0], [1, 0], [9, 9]], [10, 20, 30])
    queries = make_signatures([[5, 5], [0.1, 0]], [50, 20])
    query_indices, candidate_indices = match_signatures(queries, candidates)
    assert (query_indices.tolist(), candidate_indices.tolist()) == ([1], [1])
