"""Tune the ORB baseline to a target recall, and time it with cbir's geometric verification."""

import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from harness import CORE_COUNT
from match_datasets import Dataset, Query, list_photos
from orb_baseline import CandidateSearcher, Configuration, get_index_file
from threadpoolctl import threadpool_limits
from workspace import Workspace

from cbir.images.decode import decode_image
from cbir.matching.keypoints import features
from cbir.matching.keypoints.verification import verify_match

# Votes from 2 neighbours rank the source higher than votes from 3 to 32, and cost less.
CONFIGURATIONS = [
    Configuration(300, 450, 1, 8, 2),
    Configuration(150, 450, 1, 8, 2),
    Configuration(300, 300, 1, 8, 2),
    Configuration(300, 450, 2, 16, 2),
    Configuration(450, 450, 1, 8, 2),
    Configuration(600, 450, 1, 8, 2),
    Configuration(600, 450, 1, 8, 4),
    Configuration(600, 450, 2, 16, 2),
    Configuration(600, 450, 4, 32, 2),
]
CANDIDATE_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_COST_SAMPLE_SIZE = 200
_MAX_TIMED_PAIR_COUNT = 4000  # in each process


class OperatingPoint(NamedTuple):
    configuration: Configuration
    candidate_count: int
    recall: float  # after verification
    seconds_per_query: float  # an estimate, on one core

    @property
    def label(self) -> str:
        return f"{self.configuration.label}, {self.candidate_count} candidates"


class OrbTuner:
    def __init__(self, workspace: Workspace, dataset: Dataset, image_directory: Path) -> None:
        self.workspace, self.dataset, self.image_directory = workspace, dataset, image_directory
        self.index_file = get_index_file(workspace, image_directory)
        self.image_paths = np.array(list_photos(image_directory))
        self.queries = dataset.read_queries("edited")
        self._get_searcher = cache(partial(CandidateSearcher, self.index_file, image_directory))

    def find_operating_points(self, target_recalls: Sequence[float]) -> list[OperatingPoint]:
        """Return the fastest point that reaches each target, or else the best recall."""
        cv2.setNumThreads(1)
        with threadpool_limits(1):
            points = self.measure_points()
        self._get_searcher.cache_clear()
        print_frontier(points)
        points.sort(key=lambda point: point.seconds_per_query)
        best_point = max(points, key=lambda point: point.recall)
        return [
            next((point for point in points if point.recall >= recall), best_point)
            for recall in target_recalls
        ]

    def measure_points(self) -> list[OperatingPoint]:
        """Estimate every point from the cached candidates, and one verification of each source."""
        expected_paths = [query.expected_path for query in self.queries]
        expected_ids = np.searchsorted(self.image_paths, expected_paths)
        source_pairs = (self._load_pair(query, query.expected_path) for query in self.queries)
        is_verified = np.array([verify_match(*pair) is not None for pair in source_pairs])
        verification_seconds = self._measure_verification_seconds()
        points = []
        for configuration in CONFIGURATIONS:
            candidates, search_seconds = self.get_candidates(configuration)
            is_source = candidates == expected_ids[:, None]
            for count in CANDIDATE_COUNTS:
                recall = float(np.mean(is_source[:, :count].any(axis=1) & is_verified))
                seconds = search_seconds + count * verification_seconds
                points.append(OperatingPoint(configuration, count, recall, seconds))
        return points

    def get_candidates(self, configuration: Configuration) -> tuple[np.ndarray, float]:
        """Return the ranked candidates of the `edited` queries, and the CPU seconds per query."""

        def search_queries(output_file: Path) -> None:
            searcher = self._get_searcher()
            files = [self.dataset.query_directory / query.path for query in self.queries]
            start_time = time.process_time()
            candidates = searcher.search_candidates(configuration, max(CANDIDATE_COUNTS), files)
            seconds = (time.process_time() - start_time) / len(files)
            print(f"{configuration.label}: {1000 * seconds:.1f} ms a query", file=sys.stderr)
            np.savez(output_file, candidates=candidates, seconds=seconds)

        name = "-".join(map(str, ("candidates", self.index_file.stem, *configuration)))
        with np.load(self.workspace.get_or_create(f"{name}.npz", search_queries)) as arrays:
            return arrays["candidates"], float(arrays["seconds"])

    def _measure_verification_seconds(self) -> float:
        """Return the mean time to reject a candidate, which is the cost of each additional one."""
        candidates = self.get_candidates(CONFIGURATIONS[0])[0]
        sample = np.linspace(0, len(self.queries) - 1, _COST_SAMPLE_SIZE, dtype=int)
        pairs = [
            self._load_pair(self.queries[row], self.image_paths[candidates[row, 2]])
            for row in sample
        ]
        start_time = time.process_time()
        for pair in pairs:
            verify_match(*pair)
        return (time.process_time() - start_time) / len(pairs)

    def _load_pair(self, query: Query, path: str) -> tuple[features.ImageKeypoints, ...]:
        return (
            load_keypoints(self.dataset.query_directory / query.path, is_query=True),
            load_keypoints(self.image_directory / path, is_query=False),
        )

    def measure_throughput(self, point: OperatingPoint) -> float:
        """Return the queries a second for all queries of the dataset, on `CORE_COUNT` cores.

        The time excludes starting the processes, loading the index, and cbir's keypoint extraction.
        """
        queries = self.dataset.read_queries()
        run_shard = partial(
            _match_queries, self.index_file, self.image_directory, self.dataset, point
        )
        shards = [queries[offset::CORE_COUNT] for offset in range(CORE_COUNT)]
        with ProcessPoolExecutor(CORE_COUNT) as pool:
            return len(queries) / float(np.mean(list(pool.map(run_shard, shards))))


def print_frontier(points: Sequence[OperatingPoint]) -> None:
    """Log the points that no faster point equals in recall: the last 1% costs the most time."""
    best_recall = 0.0
    for point in sorted(points, key=lambda point: point.seconds_per_query):
        if point.recall > best_recall:
            best_recall, milliseconds = point.recall, 1000 * point.seconds_per_query
            print(f"{best_recall:.4f} in {milliseconds:.1f} ms: {point.label}", file=sys.stderr)


@lru_cache(maxsize=4096)
def load_keypoints(path: Path, is_query: bool) -> features.ImageKeypoints:
    size = features.QUERY_DECODE_SIZE if is_query else features.DECODE_SIZE
    return features.extract_keypoints(decode_image(path.read_bytes(), size), is_query)


def _match_queries(
    index_file: Path,
    image_directory: Path,
    dataset: Dataset,
    point: OperatingPoint,
    queries: Sequence[Query],
) -> float:
    """Return the seconds of search and verification on one thread.

    Verification is timed on a sample of `queries` and extrapolated, because the untimed extraction
    of every candidate's keypoints would take many minutes.
    """
    cv2.setNumThreads(1)
    with threadpool_limits(1):
        searcher = CandidateSearcher(index_file, image_directory)
        files = [dataset.query_directory / query.path for query in queries]
        verify_match(  # loads the Numba kernels
            load_keypoints(files[0], is_query=True),
            load_keypoints(image_directory / queries[0].expected_path, is_query=False),
        )
        start_time = time.perf_counter()
        candidates = searcher.search_candidates(point.configuration, point.candidate_count, files)
        search_seconds, verification_seconds = time.perf_counter() - start_time, 0.0
        sample_size = _MAX_TIMED_PAIR_COUNT // point.candidate_count
        sample = np.random.default_rng(0).permutation(len(queries))[:sample_size]
        for row in sample:
            query_keypoints = load_keypoints(files[row], is_query=True)
            candidate_keypoints = [
                load_keypoints(image_directory / searcher.image_paths[image_id], is_query=False)
                for image_id in candidates[row]
                if image_id >= 0
            ]
            start_time = time.perf_counter()
            for indexed_keypoints in candidate_keypoints:
                verify_match(query_keypoints, indexed_keypoints)
            verification_seconds += time.perf_counter() - start_time
    return search_seconds + verification_seconds * len(queries) / len(sample)
