"""Find each search method's fastest setting that reaches the target recall."""

import json
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import faiss
import numpy as np
from threadpoolctl import threadpool_limits

from cbir.arrays import Floats, Ints

K = 20
TARGET_RECALL = 0.99
GROUND_TRUTH_QUERY_COUNT = 1000
COUNT_EFFORTS = np.unique(np.geomspace(2, 400, 100).round().astype(int)).tolist()

type SearchFunction = Callable[[Floats], Ints]


class Configuration(NamedTuple):
    """An index with all its settings but one, the *effort*, which trades speed for recall."""

    label: str  # has `{}` for the effort
    search: Callable[[float, Floats], Ints]
    efforts: Sequence[float] = COUNT_EFFORTS


class OperatingPoint(NamedTuple):
    configuration: Configuration
    effort: float
    recall: float
    seconds: float

    @property
    def label(self) -> str:
        return self.configuration.label.format(self.effort)

    @property
    def search(self) -> SearchFunction:
        return partial(self.configuration.search, self.effort)


def compute_ground_truth(vectors: Floats, queries: Floats) -> Ints:
    """Return the ids of the exact `K` nearest `vectors` of the first `queries`."""
    return faiss.knn(queries[:GROUND_TRUTH_QUERY_COUNT], vectors, K)[1]


def compute_recall(neighbour_ids: Ints, ground_truth: Ints) -> float:
    """Return the recall of the first `len(ground_truth)` rows of `neighbour_ids`."""
    matches = neighbour_ids[: len(ground_truth), :, None] == ground_truth[:, None]
    return float(matches.sum() / ground_truth.size)


def measure_point(
    configuration: Configuration, effort: float, queries: Floats, ground_truth: Ints
) -> OperatingPoint:
    """Measure CPU time, so that other processes do not decide which setting is the fastest."""
    start_time = time.process_time()
    neighbour_ids = configuration.search(effort, queries)
    seconds = time.process_time() - start_time
    return OperatingPoint(
        configuration, effort, compute_recall(neighbour_ids, ground_truth), seconds
    )


def tune_effort(
    configuration: Configuration, queries: Floats, ground_truth: Ints
) -> OperatingPoint | None:
    """Return the lowest effort that reaches `TARGET_RECALL`, or None if none does."""

    @cache
    def reaches_target(effort: float) -> bool:
        neighbour_ids = configuration.search(effort, queries[: len(ground_truth)])
        return compute_recall(neighbour_ids, ground_truth) >= TARGET_RECALL

    index = bisect_left(configuration.efforts, True, key=reaches_target)
    if index == len(configuration.efforts):
        return None
    return measure_point(configuration, configuration.efforts[index], queries, ground_truth)


def find_fastest_point(
    configurations: Iterable[Configuration],
    queries: Floats,
    ground_truth: Ints,
    cache_file: Path | None = None,
) -> OperatingPoint | None:
    """Tune each of `configurations` on one thread. `cache_file` keeps the results by label."""
    results = json.loads(cache_file.read_text()) if cache_file and cache_file.exists() else {}
    fastest = None
    with threadpool_limits(1):
        for configuration in configurations:
            if configuration.label not in results:
                point = tune_effort(configuration, queries, ground_truth)
                results[configuration.label] = point and point[1:]
                if point:
                    print(f"{point.label}: {len(queries) / point.seconds:,.0f}/s", flush=True)
                if cache_file:
                    cache_file.write_text(json.dumps(results))
            if result := results[configuration.label]:
                point = OperatingPoint(configuration, *result)
                fastest = point if not fastest or point.seconds < fastest.seconds else fastest
    return fastest
