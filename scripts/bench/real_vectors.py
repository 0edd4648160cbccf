"""Three sets of real vectors, made from the photos. No query comes from an indexed photo."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from workspace import DATASETS_DIRECTORY, Workspace, write_vectors

import cbir
from cbir.arrays import Floats

QUERY_PHOTO_INTERVAL = 8  # every eighth photo supplies queries
MODEL_NAME = "facebook/dinov2-small"
_ROWS_PER_FILE = 50_000


class VectorSet(NamedTuple):
    name: str
    title: str
    vectors: Floats
    queries: Floats

    def get_source(self, workspace: Workspace) -> Path:
        """Return a Parquet dataset of `vectors`, whose ids are the row indices."""
        return write_dataset(workspace, self.name, self.vectors)


def write_dataset(workspace: Workspace, name: str, vectors: Floats) -> Path:
    chunks = np.split(vectors, range(_ROWS_PER_FILE, len(vectors), _ROWS_PER_FILE))
    return workspace.get_or_create(name, partial(write_vectors, chunks=iter(chunks)))


def load_vector_set(workspace: Workspace, name: str) -> VectorSet:
    description, compute_vectors, row_count, query_count = _DEFINITIONS[name]

    def write_arrays(path: Path) -> None:
        rng = np.random.default_rng(0)
        vectors, queries = compute_vectors(workspace)
        np.savez(
            path,
            vectors=rng.choice(vectors, row_count, replace=False),
            queries=rng.choice(queries, query_count, replace=False),
        )

    arrays = np.load(workspace.get_or_create(f"{name}.npz", write_arrays))
    vectors = arrays["vectors"]
    size = "1M" if row_count == 10**6 else f"{row_count:,}"
    return VectorSet(name, f"{size} × {vectors.shape[1]} {description}", vectors, arrays["queries"])


def _list_photos(*dataset_names: str) -> list[Path]:
    directories = (DATASETS_DIRECTORY / name for name in dataset_names)
    return [path for directory in directories for path in sorted(directory.rglob("*.jpg"))]


def _split_by_photo(matrices: list[Floats]) -> tuple[Floats, Floats]:
    """Return the indexed vectors and the queries, given one matrix per photo."""
    indexed = [matrix for index, matrix in enumerate(matrices) if index % QUERY_PHOTO_INTERVAL]
    return np.concatenate(indexed), np.concatenate(matrices[::QUERY_PHOTO_INTERVAL])


def _compute_sift_descriptors(_: Workspace) -> tuple[Floats, Floats]:
    detector, matrices = cv2.SIFT.create(), []
    for path in _list_photos("wang", "scenes", "captions"):
        descriptors = detector.detectAndCompute(cv2.imread(path, cv2.IMREAD_GRAYSCALE), None)[1]
        matrices.append(np.empty((0, 128), np.float32) if descriptors is None else descriptors)
    return _split_by_photo(matrices)


def _read_stored_vectors(workspace: Workspace) -> tuple[Floats, Floats]:
    """Split the vectors of the 100,000 crops by the photo that each was cut from."""
    index = cbir.Index(workspace.get_index(workspace.get_photos(100_000)))
    vectors = index.row_reader.read_vectors(np.arange(len(index)))
    seeds = np.array([int(Path(path).stem) for path in index.paths()])
    originals = seeds % len(_list_photos("wang", "scenes"))
    return _split_by_photo([vectors[originals == number] for number in np.unique(originals)])


def _compute_patch_embeddings(_: Workspace) -> tuple[Floats, Floats]:
    """Return the model's unit-length embedding of each 14 × 14 patch, 256 per photo."""
    import torch
    from transformers import AutoModel

    model, matrices = AutoModel.from_pretrained(MODEL_NAME).eval(), []
    for path in _list_photos("wang", "scenes", "captions")[::4]:
        pixels = cv2.resize(cv2.imread(path, cv2.IMREAD_COLOR_RGB), (224, 224)) / 255
        batch = torch.tensor((pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225))
        with torch.inference_mode():
            tokens = model(batch.float().permute(2, 0, 1)[None]).last_hidden_state[0, 1:]
        matrices.append(torch.nn.functional.normalize(tokens).numpy())
    return _split_by_photo(matrices)


# name: (description, function that returns vectors and queries, row count, query count)
_DEFINITIONS: dict[str, tuple[str, Callable[[Workspace], tuple[Floats, Floats]], int, int]] = {
    "sift": ("SIFT", _compute_sift_descriptors, 10**6, 100_000),
    "stored": ("stored vectors of photos", _read_stored_vectors, 87_000, 10_000),
    "dinov2": ("DINOv2 embeddings", _compute_patch_embeddings, 145_000, 10_000),
}
VECTOR_SET_NAMES = tuple(_DEFINITIONS)
