"""Retrieval quality of descriptors, embedding, re-ranking and feedback, by exhaustive search."""

import io

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from cbir.features import resolve_extractor
from cbir.features.embedding import Embedding
from cbir.images.decode import decode_image
from cbir.ranking.diffusion import MAX_RERANKED_COUNT, rerank_candidates
from cbir.ranking.feedback import refine_query
from tests import stored
from tests.data import require_dataset

EXTRACTOR = resolve_extractor("rich")
MIN_PRECISION = {"wang": {10: 0.91, 20: 0.89, 50: 0.84, 100: 0.69}, "scenes": {20: 0.8}}
EDITED_IMAGE_COUNT = 100

# Each edit is a transform and a JPEG quality.
EDITS = {
    "quality 30": (lambda image: image, 30),
    "half size": (lambda image: image.reduce(2), 75),
    "cropped": (lambda image: image.crop(tuple(np.outer([0.1, 0.9], image.size).flat)), 75),
    "brighter": (lambda image: ImageEnhance.Brightness(image).enhance(1.15), 75),
}


class LabelledDataset:
    """The vectors of dataset `name`, from the descriptors that `index` already stores."""

    def __init__(self, name, index):
        descriptors_by_path = stored.read_descriptors(index)
        self.name = name
        self.paths = [require_dataset(name) / path for path in descriptors_by_path]
        self.labels = np.array([path.parent.name for path in self.paths])
        descriptors = np.vstack(list(descriptors_by_path.values()))
        self.embedding = Embedding.fit(descriptors, EXTRACTOR.descriptor_specs)
        self.vectors = self.embedding.embed_descriptors(descriptors)

    def embed_image(self, data):
        pixels = decode_image(data, EXTRACTOR.decode_size).pixels
        return self.embedding.embed_descriptors(EXTRACTOR.describe_images([pixels]))[0]

    def rank_images(self, query):
        distances = np.linalg.norm(self.vectors - query, axis=1).astype(float)
        nearest = np.argsort(distances, kind="stable")[:MAX_RERANKED_COUNT]
        return nearest[rerank_candidates(query, self.vectors[nearest], distances[nearest])]


@pytest.fixture(scope="module", params=["wang", "scenes"])
def dataset(request):
    return LabelledDataset(request.param, request.getfixturevalue(f"{request.param}_index"))


def test_precision_meets_minimum(dataset):
    hits = [dataset.rank_images(vector) for vector in dataset.vectors]
    relevance = dataset.labels[hits] == dataset.labels[:, None]
    for k, min_precision in MIN_PRECISION[dataset.name].items():
        assert relevance[:, :k].mean() >= min_precision


@pytest.mark.parametrize(("transform", "quality"), EDITS.values(), ids=EDITS)
def test_edited_copy_ranks_its_original_first(dataset, transform, quality):
    is_first = []
    for index in range(0, len(dataset.paths), len(dataset.paths) // EDITED_IMAGE_COUNT):
        buffer = io.BytesIO()
        with Image.open(dataset.paths[index]) as image:
            transform(image).save(buffer, "JPEG", quality=quality)
        is_first.append(dataset.rank_images(dataset.embed_image(buffer.getvalue()))[0] == index)
    assert np.mean(is_first) >= 0.97


def test_feedback_increases_precision_of_unjudged_hits(dataset):
    vectors, labels = dataset.vectors, dataset.labels
    baseline_relevance, refined_relevance = [], []
    for query, label in zip(vectors[::3], labels[::3], strict=True):
        judged, unjudged = np.split(dataset.rank_images(query), [20])
        is_relevant = labels[judged] == label
        refined = refine_query(query, vectors[judged[is_relevant]], vectors[judged[~is_relevant]])
        refined_hits = dataset.rank_images(refined)
        baseline_relevance.append(labels[unjudged[:20]] == label)
        refined_relevance.append(labels[refined_hits[~np.isin(refined_hits, judged)][:20]] == label)
    assert np.mean(refined_relevance) > np.mean(baseline_relevance) + 0.04
