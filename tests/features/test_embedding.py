import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist, pdist
from skimage import data
from threadpoolctl import threadpool_limits

from cbir.features import DescriptorSpec, resolve_extractor
from cbir.features.embedding import Embedding

RICH_EXTRACTOR = resolve_extractor("rich")


@pytest.fixture(scope="module")
def descriptors():
    """Descriptors of 48 tiles of three photos, then of a black and a white image."""
    images = data.astronaut(), data.chelsea(), data.coffee()
    tiles = [
        image[y : y + 75, x : x + 110]
        for image in images
        for y in range(0, 300, 75)
        for x in range(0, 440, 110)
    ]
    flat_images = [np.full((8, 8, 3), level, np.uint8) for level in (0, 255)]
    return RICH_EXTRACTOR.describe_images(tiles + flat_images)


def test_embedding_matches_svd_reference():
    rng = np.random.default_rng(0)
    descriptors = np.hstack([rng.gamma(1, size=(400, 60)), rng.normal(size=(400, 70))], dtype="f4")
    specs = [
        DescriptorSpec("energy", 60, sqrt_count=2, weight=3),
        DescriptorSpec("signed", 70, sqrt_count=0, weight=4),
    ]
    blocks = []
    for weight, block in [(3 / 5, descriptors[:, :60] ** 0.25), (4 / 5, descriptors[:, 60:])]:
        min_std = 0.05 * max(np.linalg.norm(block.mean(0)), 1)
        blocks.append(weight * (block - block.mean(0)) / np.sqrt(block.var(0).sum() + min_std**2))
    rows = np.hstack(blocks)
    left_vectors, singular_values, _ = np.linalg.svd(rows.astype(float), full_matrices=False)
    components = left_vectors * singular_values / (singular_values**2 / 400 + 0.002) ** 0.25
    bias = 0.5 / np.sqrt(rows.var(0).sum() + 0.002)
    expected = np.column_stack([components[:, :95], np.full(400, bias)])
    vectors = Embedding.fit(descriptors, specs).embed_descriptors(descriptors)
    assert_allclose(pdist(vectors, "cosine"), pdist(expected, "cosine"), atol=1e-4)


@pytest.mark.parametrize("sample", [[0], [0, 20], range(10), [0] * 500, [48], [48, 49]], ids=len)
def test_rank_deficient_sample_gives_distinct_vectors(descriptors, sample):
    embedding = Embedding.fit(descriptors[list(sample)], RICH_EXTRACTOR.descriptor_specs)
    vectors = embedding.embed_descriptors(descriptors)
    assert vectors.shape == (50, embedding.dimension_count) == (50, 96)
    assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-6)
    assert pdist(vectors).min() > 0.01
    perturbed_vectors = embedding.embed_descriptors(descriptors * np.float32(1.01))
    assert cdist(perturbed_vectors, vectors).argmin(1).tolist() == list(range(50))


@pytest.fixture(scope="module")
def embedding(descriptors):
    return Embedding.fit(descriptors[:30], RICH_EXTRACTOR.descriptor_specs)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(row_indices=st.lists(st.integers(0, 49), max_size=70))
def test_vector_is_independent_of_batch(descriptors, embedding, row_indices):
    assert np.array_equal(
        embedding.embed_descriptors(descriptors[row_indices]),
        embedding.embed_descriptors(descriptors)[row_indices],
    )
    assert np.array_equal(
        embedding.embed_descriptors(np.asfortranarray(descriptors[row_indices])),
        embedding.embed_descriptors(descriptors)[row_indices],
    )


def test_fit_is_independent_of_thread_count(descriptors):
    with threadpool_limits(1):
        expected = Embedding.fit(descriptors[:30], RICH_EXTRACTOR.descriptor_specs)
    with threadpool_limits(2):
        actual = Embedding.fit(descriptors[:30], RICH_EXTRACTOR.descriptor_specs)
    assert np.array_equal(actual.projection, expected.projection)


def test_embedding_round_trips_through_npz(descriptors, embedding, tmp_path):
    np.savez(tmp_path / "embedding.npz", **embedding.to_arrays())
    with np.load(tmp_path / "embedding.npz") as arrays:
        assert np.array_equal(
            Embedding.from_arrays(arrays).embed_descriptors(descriptors),
            embedding.embed_descriptors(descriptors),
        )


def test_low_dimensional_descriptor_is_not_padded():
    descriptors = np.random.default_rng(0).random((20, 6), np.float32)
    embedding = Embedding.fit(descriptors, resolve_extractor("moments").descriptor_specs)
    assert embedding.embed_descriptors(descriptors).shape == (20, 7)


def test_signed_descriptor_dimension_differs_from_embedding_dimension():
    descriptors = np.random.default_rng(0).normal(size=(200, 96)).astype(np.float32)
    spec = DescriptorSpec("hf", 96, is_non_negative=False, sqrt_count=0)
    assert Embedding.fit(descriptors, [spec]).dimension_count == 97
