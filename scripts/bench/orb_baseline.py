"""Candidate search with OpenCV's ORB and a faiss binary IVF index: the baseline of `match`."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import faiss
import numba
import numpy as np
from harness import CORE_COUNT
from match_datasets import list_photos
from workspace import Workspace

IMAGE_SIDE = 300  # images are resized to the area of a square with this side
INDEXED_KEYPOINT_COUNT = 300
DESCRIPTOR_BYTES = 32
LIST_COUNT = 16_384
TRAINING_ROWS_PER_LIST = 40
TRAINING_ITERATION_COUNT = 5
HNSW_DEGREE = 16
BUILD_BEAM_WIDTH = 16


def decode_grey(path: Path, large_side: int = IMAGE_SIDE) -> np.ndarray:
    """Decode the luma channel to `large_side`² pixels if it has as many, else to `IMAGE_SIDE`²."""
    pixels = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
    scale = (large_side if pixels.size >= large_side**2 else IMAGE_SIDE) / pixels.size**0.5
    interpolation = cv2.INTER_AREA if scale < 0.7 else cv2.INTER_LINEAR
    return cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=interpolation)


def extract_descriptors(pixels: np.ndarray, keypoint_count: int) -> np.ndarray:
    detector = cv2.ORB_create(
        keypoint_count, scaleFactor=1.25, nlevels=6, edgeThreshold=21, patchSize=21, fastThreshold=8
    )
    descriptors = detector.detectAndCompute(pixels, None)[1]
    return np.empty((0, DESCRIPTOR_BYTES), np.uint8) if descriptors is None else descriptors


def write_descriptors(image_directory: Path, output_file: Path) -> None:
    """Write the `descriptors` of all images, and the `counts` of each, in `list_photos` order."""

    def describe_image(path: str) -> np.ndarray:
        return extract_descriptors(decode_grey(image_directory / path), INDEXED_KEYPOINT_COUNT)

    with ThreadPoolExecutor(CORE_COUNT) as pool:
        matrices = list(pool.map(describe_image, list_photos(image_directory)))
    np.savez(output_file, descriptors=np.concatenate(matrices), counts=list(map(len, matrices)))


def train_quantizer(descriptors: np.ndarray) -> faiss.IndexBinaryHNSW:
    """Cluster a sample of `descriptors` by k-majority, and return an HNSW graph of the centroids.

    faiss's own training converts to floats and assigns exhaustively, which is far slower.
    """
    rng = np.random.default_rng(0)
    sample_size = min(len(descriptors), TRAINING_ROWS_PER_LIST * LIST_COUNT)
    sample = descriptors[rng.choice(len(descriptors), sample_size, replace=False)]
    bits, centroids = np.unpackbits(sample, axis=1), sample[:LIST_COUNT].copy()
    for _ in range(TRAINING_ITERATION_COUNT):
        assignments = _build_graph(centroids).search(sample, 1)[1].ravel()
        order = np.argsort(assignments)
        list_ids, offsets, sizes = np.unique(
            assignments[order], return_index=True, return_counts=True
        )
        bit_counts = np.add.reduceat(bits[order], offsets, dtype=np.uint16)
        tie_breakers = rng.uniform(-0.25, 0.25, bit_counts.shape)
        centroids[list_ids] = np.packbits(bit_counts + tie_breakers > sizes[:, None] / 2, axis=1)
    return _build_graph(centroids)


def _build_graph(centroids: np.ndarray) -> faiss.IndexBinaryHNSW:
    graph = faiss.IndexBinaryHNSW(8 * DESCRIPTOR_BYTES, HNSW_DEGREE)
    graph.hnsw.efConstruction = 100
    graph.add(centroids)
    graph.hnsw.efSearch = BUILD_BEAM_WIDTH
    return graph


def write_index(descriptor_file: Path, output_file: Path) -> None:
    """Index the output of `write_descriptors`. A descriptor's id is the index of its image."""
    with np.load(descriptor_file) as arrays:
        descriptors, counts = arrays["descriptors"], arrays["counts"]
    image_ids = np.repeat(np.arange(len(counts)), counts)
    quantizer = train_quantizer(descriptors)
    index = faiss.IndexBinaryIVF(quantizer, 8 * DESCRIPTOR_BYTES, LIST_COUNT)
    for start in range(0, len(descriptors), 10**6):
        index.add_with_ids(descriptors[start : start + 10**6], image_ids[start : start + 10**6])
    faiss.write_index_binary(index, str(output_file))


def get_index_file(workspace: Workspace, image_directory: Path) -> Path:
    def create_index(output_file: Path) -> None:
        descriptor_file = workspace.get_or_create(
            f"orb-{image_directory.name}.npz", partial(write_descriptors, image_directory)
        )
        write_index(descriptor_file, output_file)

    return workspace.get_or_create(f"orb-{image_directory.name}.faiss", create_index)


class Configuration(NamedTuple):
    keypoint_count: int  # per `IMAGE_SIDE`² pixels of the query, and again of its mirror image
    large_side: int  # of `decode_grey`; a photo in a screenshot needs the additional resolution
    probe_count: int
    beam_width: int  # the quantizer's `efSearch`
    neighbour_count: int

    @property
    def label(self) -> str:
        return (
            f"{self.keypoint_count} keypoints, up to {self.large_side}² pixels, "
            f"nprobe {self.probe_count}, efSearch {self.beam_width}, "
            f"{self.neighbour_count} neighbours"
        )


class CandidateSearcher:
    def __init__(self, index_file: Path, image_directory: Path) -> None:
        self.image_paths = list_photos(image_directory)
        self.index = faiss.read_index_binary(str(index_file))
        empty_matrix = np.empty((0, 1), np.int64)
        _rank_by_votes(empty_matrix.astype(np.int32), empty_matrix, np.zeros(1, np.int64), 1, 1)

    def search_candidates(
        self, configuration: Configuration, candidate_count: int, query_files: Sequence[Path]
    ) -> np.ndarray:
        """Return each query's best indices into `image_paths`, padded with -1."""
        keypoints_per_pixel = configuration.keypoint_count / IMAGE_SIDE**2
        matrices = [
            extract_descriptors(view, round(keypoints_per_pixel * view.size))
            for pixels in (decode_grey(file, configuration.large_side) for file in query_files)
            for view in (pixels, cv2.flip(pixels, 1))
        ]
        self.index.nprobe = configuration.probe_count
        faiss.downcast_IndexBinary(self.index.quantizer).hnsw.efSearch = configuration.beam_width
        offsets = np.cumsum([0, *map(len, matrices)])
        # This reads each list once for the whole batch. faiss requires more rows than lists for it.
        self.index.per_invlist_search = bool(offsets[-1] > self.index.nlist)
        distances, image_ids = self.index.search(
            np.concatenate(matrices), configuration.neighbour_count
        )
        return _rank_by_votes(distances, image_ids, offsets, len(self.image_paths), candidate_count)


@numba.njit
def _rank_by_votes(
    distances: np.ndarray,
    image_ids: np.ndarray,
    offsets: np.ndarray,
    image_count: int,
    candidate_count: int,
) -> np.ndarray:
    """Rank images by the higher of their scores for a query and for its mirror image.

    `offsets` delimits the rows of both views of each query. A row votes once for each image, with
    the weight (distance of its last neighbour − distance to the image)².
    """
    candidates = np.full((len(offsets) // 2, candidate_count), -1)
    scores, last_voters = np.zeros((image_count, 2), np.int32), np.full(image_count, -1)
    for query_index in range(len(candidates)):
        first_row = offsets[2 * query_index]
        voted_ids = []
        for view in range(2):
            for row in range(offsets[2 * query_index + view], offsets[2 * query_index + view + 1]):
                if image_ids[row, -1] < 0:
                    continue
                for column in range(image_ids.shape[1] - 1):
                    image_id = image_ids[row, column]
                    if last_voters[image_id] < first_row:
                        voted_ids.append(image_id)
                    if last_voters[image_id] != row:
                        last_voters[image_id] = row
                        scores[image_id, view] += (distances[row, -1] - distances[row, column]) ** 2
        best_ids, best_scores = candidates[query_index], np.zeros(candidate_count, np.int32)
        for image_id in voted_ids:
            score, rank = max(scores[image_id, 0], scores[image_id, 1]), candidate_count
            scores[image_id] = 0
            while rank > 0 and score > best_scores[rank - 1]:
                if rank < candidate_count:
                    best_ids[rank], best_scores[rank] = best_ids[rank - 1], best_scores[rank - 1]
                rank -= 1
            if rank < candidate_count:
                best_ids[rank], best_scores[rank] = image_id, score
    return candidates
