import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.spatial.distance import cdist
from scipy.stats import spearmanr

from cbir.errors import UsageError
from cbir.knn.metrics import METRIC_NAMES, create_metric


def generate_correlated_vectors(row_count, dimension):
    rng = np.random.default_rng(dimension)
    mixing_matrix = np.eye(dimension) + rng.normal(size=(dimension, dimension)) / dimension
    vectors = rng.normal(size=(row_count, dimension)) @ mixing_matrix
    return (3 + vectors * 2 ** rng.uniform(-3, 3, dimension)).astype("f4")


@pytest.mark.parametrize("dimension", [3, 16, 37])
@pytest.mark.parametrize(
    ("name", "scipy_name"),
    [
        ("euclidean", "euclidean"),
        ("manhattan", "cityblock"),
        ("chebyshev", "chebyshev"),
        ("ChessBoard", "chebyshev"),
        ("cosine", "cosine"),
        ("correlation", "correlation"),
        ("seuclidean", "seuclidean"),
        ("mahalanobis", "mahalanobis"),
    ],
)
def test_metric_matches_scipy(name, scipy_name, dimension):
    vectors = generate_correlated_vectors(200, dimension)
    float64_vectors = vectors.astype(float)
    metric = pickle.loads(pickle.dumps(create_metric(name, covariance=np.cov(float64_vectors.T))))
    # SciPy estimates the covariance from both inputs together, so they must not overlap.
    expected = cdist(float64_vectors[:1], float64_vectors[1:], scipy_name)[0]
    assert metric.compute_distances(vectors[0], vectors[1:]) == pytest.approx(
        expected, rel=1e-9, abs=1e-14
    )


@pytest.mark.parametrize("p", [0.5, 1, 1.5, 2, 3, 7.25, np.inf])
def test_minkowski_matches_scipy(p):
    vectors = generate_correlated_vectors(50, 21)
    expected = cdist(vectors[:1], vectors, "minkowski", p=p)[0]
    assert create_metric("minkowski", p=p).compute_distances(vectors[0], vectors) == pytest.approx(
        expected, 1e-12
    )


@pytest.mark.parametrize("p", [400, 1e30])
def test_large_p_does_not_overflow(p):
    assert create_metric("minkowski", p=p).compute_distances([0, 0], [[2.0**100, 5]]) == [2.0**100]


def test_spearman_matches_scipy_on_tied_values():
    vectors = generate_correlated_vectors(30, 20).round()
    expected = [1 - spearmanr(vectors[0], vector).statistic for vector in vectors]
    assert create_metric("spearman").compute_distances(vectors[0], vectors) == pytest.approx(
        expected, abs=1e-14
    )


def test_inner_product_is_negated():
    distances = create_metric("inner_product").compute_distances([1, 2], [[3, 4], [2, -1], [-1, 0]])
    assert list(map(str, distances)) == ["-11.0", "0.0", "1.0"]


def test_jaccard_is_one_minus_ratio_of_minima_to_maxima():
    # For the first row, the minima sum to 1 + 1 + 0, and the maxima to 2 + 2 + 4.
    distances = create_metric("jaccard").compute_distances(
        [1, 2, 0], [[2, 1, 4], [1, 2, 0], [0, 0, 3], [0, 0, 0]]
    )
    assert distances.tolist() == [1 - 2 / 8, 0, 1, 1]
    assert create_metric("jaccard").compute_distances([0, 0], [[0, 0]]) == [0]


@pytest.mark.parametrize(
    ("name", "constant"), [("cosine", 0), ("correlation", 0.1), ("spearman", 7)]
)
def test_zero_norm_vector_has_distance_one_to_nonzero_vectors(name, constant):
    vectors = np.array([[constant] * 3, [1, 2, 4], [0, 0, 0]], "f4")
    assert create_metric(name).compute_distances(vectors[0], vectors).tolist() == [0, 1, 0]


def test_zero_variance_directions_are_ignored():
    independent_columns = (100 * generate_correlated_vectors(100, 3)).round()
    dependent_column = independent_columns[:, 0] + independent_columns[:, 1]
    vectors = np.column_stack([independent_columns, dependent_column, np.full(100, 5, "f4")])
    covariance = np.cov(vectors.T)
    for name, reference in [("mahalanobis", independent_columns), ("seuclidean", vectors[:, :4])]:
        metric = create_metric(name, covariance=covariance)
        expected = cdist(reference[:1], reference[1:], name)[0]
        assert metric.compute_distances(vectors[0], vectors[1:]) == pytest.approx(expected)
        metric = create_metric(name, covariance=np.zeros_like(covariance))
        assert not metric.compute_distances(vectors[0], vectors).any()


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.sampled_from(METRIC_NAMES),
    arrays(
        "f4",
        array_shapes(min_dims=2, max_dims=2, max_side=20),
        elements=st.floats(allow_nan=False, allow_infinity=False, width=32),
    ),
)
def test_finite_vectors_give_finite_symmetric_distances(name, vectors):
    vectors = abs(vectors) if name == "jaccard" else vectors
    metric = create_metric(name, covariance=np.atleast_2d(np.cov(vectors, rowvar=False, ddof=0)))
    distances = np.array([metric.compute_distances(vector, vectors) for vector in vectors])
    assert np.isfinite(distances).all()
    assert (distances == distances.T).all()
    if name != "inner_product":
        assert (distances >= 0).all()
        assert not distances.diagonal().any()


def test_invalid_arguments_are_rejected():
    with pytest.raises(UsageError, match="euclidean, manhattan"):
        create_metric("hamming")
    for p in (0, -1, np.nan):
        with pytest.raises(UsageError, match="p of at least"):
            create_metric("minkowski", p=p)
    with pytest.raises(UsageError, match="requires the index's `covariance`"):
        create_metric("mahalanobis").compute_distances([1], [[1]])
    with pytest.raises(UsageError, match="has dimension 1, expected 2"):
        create_metric("euclidean").compute_distances([1], [[1, 2]])
