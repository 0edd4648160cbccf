"""Ambiguous queries: raw or stored vectors of equal dimension, and labels that contain commas."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cbir
from cbir.errors import UsageError
from cbir.search.queries import _detect_raw_rows
from tests import stored
from tests.photos import write_photo

FEATURES = "hsv,correlogram"  # raw descriptors and stored vectors both have dimension 96


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("ambiguous")
    for seed in range(24):
        label = ["a", "b", "Paris, France"][seed % 3]
        write_photo(root / f"photos/{label}/{seed}.jpg", seed)
    cbir.build(root / "photos", root / "index", features=FEATURES, workers=2)
    return root / "photos", root / "index"


def test_raw_and_stored_vectors_of_equal_dimension_find_their_image(directories):
    source_directory, index_directory = directories
    paths, vectors = stored.read_vectors(index_directory)
    descriptors = np.array(
        [cbir.describe(source_directory / path, features=FEATURES) for path in paths]
    )
    assert descriptors.shape == vectors.shape
    matrix = np.vstack([descriptors, vectors, vectors.astype(np.float16)])
    hits = cbir.Index(index_directory).search_vectors(matrix, k=1)
    assert hits["path"].to_pylist() == paths * 3
    assert max(hits["distance"].to_pylist()) < 1e-3


def test_batch_accepts_stored_vectors_and_a_label_with_a_comma(directories, tmp_path):
    paths, vectors = stored.read_vectors(directories[1])
    pq.write_table(pa.table({"id": paths, "vector": list(vectors)}), tmp_path / "queries.parquet")
    options = {"vectors": True, "k": 1, "where": "label != Paris, France", "workers": 2}
    cbir.batch(directories[1], tmp_path / "queries.parquet", tmp_path / "hits", **options)
    hits = pq.read_table(tmp_path / "hits").to_pylist()
    expected = {path for path in paths if not path.startswith("Paris")}
    assert {hit["path"] for hit in hits} == expected
    assert {hit["query"] for hit in hits if hit["distance"] < 1e-3} == expected


def test_ambiguous_query_with_no_valid_interpretation_raises(directories):
    index, vector = cbir.Index(directories[1]), stored.read_vectors(directories[1])[1][0]
    with pytest.raises(UsageError, match="neither raw hsv,correlogram descriptors"):
        index.search_vectors(vector / 2)
    with pytest.raises(UsageError, match="jaccard compares raw descriptors"):
        index.search_vectors(vector, metric="jaccard")
    with pytest.raises(UsageError, match="'a, b' looks like a list"):
        index.search_vectors(vector, where="label != a, b")


def test_stored_vector_of_the_sample_mean_is_not_raw():
    extractor = SimpleNamespace(non_negative_mask=np.ones(3, bool))
    assert _detect_raw_rows(np.float32([[0, 0, 1], [1, 0, 1]]), extractor).tolist() == [False, True]


def test_signed_row_that_could_be_raw_or_stored_raises():
    extractor = SimpleNamespace(
        non_negative_mask=np.zeros(2, bool), name="hf:model", dimension_count=2
    )
    assert _detect_raw_rows(np.float32([[1, 1], [0.6, -0.8]]), extractor).all()
    with pytest.raises(UsageError, match="--retrain"):
        _detect_raw_rows(np.float32([[-0.6, 0.8]]), extractor)
