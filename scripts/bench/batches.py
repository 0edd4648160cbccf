"""`batch --vectors` against in-memory faiss and MLlib's LSH join."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import baselines
import numpy as np
import pyarrow.parquet as pq
import synthetic
from harness import (
    CORE_COUNT,
    LOCAL_FLAGS,
    SPARK_MASTER,
    ResultRow,
    measure_seconds,
    run_cbir,
    time_interleaved,
)
from real_vectors import load_vector_set, write_dataset
from searching import configure_recall, open_index, tune_faiss, tune_methods
from tuning import K, compute_ground_truth, compute_recall
from workspace import Workspace

import cbir
from cbir.arrays import Floats, Ints
from cbir.config import SparkOptions
from cbir.executors.spark.session import open_session

LSH_TARGET_RECALL = 0.95
LSH_QUERY_COUNT = 200  # the join's time grows with the query count: 10,000 take minutes per setting


def read_neighbour_ids(output_directory: Path, query_count: int) -> Ints:
    """Return the hits as a (`query_count`, `K`) matrix of ids, with -1 for a missing hit."""
    hits = pq.read_table(output_directory)
    query_ids, ranks, hit_ids = (
        hits[name].cast("int64").to_numpy() for name in ("query", "rank", "path")
    )
    neighbour_ids = np.full((query_count, K), -1)
    neighbour_ids[query_ids, ranks - 1] = hit_ids
    return neighbour_ids


def tune_recall(index: cbir.Index, queries: Floats, ground_truth: Ints) -> float:
    """Return the lowest `recall` option with which `index` reaches the target recall."""
    methods = {"cbir": [configure_recall(index)]}
    return tune_methods(methods, queries[: len(ground_truth)], ground_truth)["cbir"].effort


def benchmark_against_faiss(workspace: Workspace) -> list[ResultRow]:
    vector_set = load_vector_set(workspace, "sift")
    queries, index = vector_set.queries, open_index(workspace, vector_set)
    ground_truth = compute_ground_truth(vector_set.vectors, queries)
    recall = tune_recall(index, queries, ground_truth)
    faiss_points = tune_faiss(workspace, vector_set, ground_truth)
    output_directory = workspace.directory / "hits"
    query_directory = write_dataset(workspace, "sift-queries", queries)
    locations = index.snapshot.directory.location, query_directory, output_directory
    del index
    run_batch = partial(cbir.batch, *locations, vectors=True, recall=recall)
    run_command = partial(
        run_cbir, "batch", *locations, "--vectors", "--recall", recall, *LOCAL_FLAGS
    )
    # On many threads and ten times the queries, the second fastest index may be the fastest.
    finalists = sorted(faiss_points.values(), key=lambda point: point.seconds)[:2]
    for point in finalists:
        point.search(queries[:1])  # loads the index
    faiss_point = min(finalists, key=lambda point: measure_seconds(partial(point.search, queries)))
    rows = []

    def compare_jobs(jobs: dict[str, Callable[[], object]]) -> None:
        time_interleaved(2, *jobs.values())
        faiss_seconds, *durations = time_interleaved(
            workspace.get_round_count(3), partial(faiss_point.search, queries), *jobs.values()
        )
        measured_recall = compute_recall(
            read_neighbour_ids(output_directory, len(queries)), ground_truth
        )
        rows.extend(
            ResultRow(
                name,
                f"{seconds:.1f} s (`recall={recall}`, which finds {measured_recall:.3f})",
                f"{faiss_seconds:.1f} s ({faiss_point.label})",
                f"{faiss_seconds / seconds:.2f}× as fast",
            )
            for name, seconds in zip(jobs, durations, strict=True)
        )

    compare_jobs(
        {
            "`cbir batch`, local, as a fresh process": run_command,
            "`cbir.batch`, local, warm": partial(run_batch, workers=CORE_COUNT),
        }
    )
    with open_session(SparkOptions(SPARK_MASTER)) as spark:
        compare_jobs({f"`cbir.batch`, on a warm `{SPARK_MASTER}`": partial(run_batch, spark=spark)})
    return rows


def benchmark_against_lsh(workspace: Workspace) -> list[ResultRow]:
    vectors = synthetic.generate_vectors(100_000)
    queries = synthetic.generate_vectors(10_000, seed=1)
    index_directory = workspace.get_index(workspace.get_vectors(len(vectors)), "--vectors")
    recall = tune_recall(
        cbir.Index(index_directory), queries, compute_ground_truth(vectors, queries)
    )
    locations = (
        index_directory,
        workspace.get_vectors(len(queries), seed=1),
        workspace.directory / "hits",
    )
    with open_session(SparkOptions(SPARK_MASTER)) as spark:
        run_job = partial(cbir.batch, *locations, vectors=True, recall=recall, spark=spark)
        time_interleaved(3, run_job)
        lsh_qps, lsh_setting = tune_lsh_join(workspace, spark, len(vectors))
        (cbir_seconds,) = time_interleaved(workspace.get_round_count(5), run_job)
    cbir_qps = len(queries) / cbir_seconds
    return [
        ResultRow(
            f"`cbir.batch`, on a warm `{SPARK_MASTER}`, 100,000 × 128 synthetic, 10,000 queries",
            f"{cbir_qps:,.0f}/s (`recall={recall}`)",
            f"Spark's LSH join: {lsh_qps:.0f}/s ({lsh_setting})",
            f"{cbir_qps / lsh_qps:.0f}× as fast",
        )
    ]


def tune_lsh_join(workspace: Workspace, spark: Any, row_count: int) -> tuple[float, str]:
    """Return the most queries per second at `LSH_TARGET_RECALL`, and the label of that setting."""
    vectors = synthetic.generate_vectors(row_count)
    queries = synthetic.generate_vectors(LSH_QUERY_COUNT, seed=1)
    ground_truth = compute_ground_truth(vectors, queries)
    max_distance = float(np.linalg.norm(vectors[ground_truth[:, -1]] - queries, axis=1).max())
    output_directory = workspace.directory / "lsh"
    run_join = partial(
        baselines.run_lsh_join,
        spark,
        workspace.get_vectors(row_count),
        workspace.get_vectors(LSH_QUERY_COUNT, seed=1),
        output_directory,
        max_distance,
    )
    results = []
    for table_count, bucket_length in ((1, 20), (2, 3.5), (3, 2), (5, 1.2)):
        qps = LSH_QUERY_COUNT / measure_seconds(partial(run_join, table_count, bucket_length))
        recall = compute_recall(read_neighbour_ids(output_directory, LSH_QUERY_COUNT), ground_truth)
        setting = f"{table_count} tables, recall {recall:.3f}"
        print(f"LSH with bucket length {bucket_length}: {qps:.0f}/s ({setting})")
        if recall >= LSH_TARGET_RECALL:
            results.append((qps, setting))
    return max(results)
