"""Copy detection with the perceptual hashes PDQ and pHash: the baselines of `match-quality`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from match_datasets import Dataset, list_photos
from PIL import Image
from workspace import Workspace


def compute_pdq_hashes(image: Image.Image, is_query: bool) -> np.ndarray:
    """Return a row of 256 bits for each orientation: all 8 if `is_query`, else 1."""
    import pdqhash

    if is_query:
        return np.array(pdqhash.compute_dihedral(np.asarray(image))[0])
    return pdqhash.compute(np.asarray(image))[0][None]


def compute_phash(image: Image.Image, is_query: bool) -> np.ndarray:
    import imagehash

    return imagehash.phash(image).hash.reshape(1, -1)


HASH_FUNCTIONS: dict[str, Callable[[Image.Image, bool], np.ndarray]] = {
    "PDQ": compute_pdq_hashes,
    "pHash": compute_phash,
}


def find_copies(
    workspace: Workspace, dataset: Dataset, hash_name: str, max_false_match_rate: float
) -> tuple[np.ndarray, int]:
    """Return whether each `edited` query is within the threshold of its source, and the threshold.

    The threshold is the largest Hamming distance at which at most `max_false_match_rate` of the
    `absent` queries match an indexed image.
    """
    distance_file = workspace.get_or_create(
        f"{hash_name.lower()}-{dataset.directory.name}.npz",
        partial(_write_distances, dataset, hash_name),
    )
    with np.load(distance_file) as distances:
        allowed_count = int(max_false_match_rate * len(distances["absent"]))
        threshold = int(np.sort(distances["absent"])[allowed_count]) - 1
        return distances["edited"] <= threshold, threshold


def _write_distances(dataset: Dataset, hash_name: str, output_file: Path) -> None:
    """Write each `edited` query's distance to its source, and each `absent` one's to any image."""

    def hash_file(path: Path, is_query: bool) -> np.ndarray:
        bits = HASH_FUNCTIONS[hash_name](Image.open(path).convert("RGB"), is_query)
        return np.packbits(bits.astype(bool), axis=1).view(np.uint64)

    paths = list_photos(dataset.image_directory)
    indexed_hashes = np.vstack([hash_file(dataset.image_directory / path, False) for path in paths])

    def compute_distances(query_path: str) -> np.ndarray:
        query_hashes = hash_file(dataset.query_directory / query_path, True)
        return np.bitwise_count(query_hashes[:, None] ^ indexed_hashes).sum(axis=2).min(axis=0)

    np.savez(
        output_file,
        edited=[
            compute_distances(query.path)[paths.index(query.expected_path)]
            for query in dataset.read_queries("edited")
        ],
        absent=[compute_distances(query.path).min() for query in dataset.read_queries("absent")],
    )
