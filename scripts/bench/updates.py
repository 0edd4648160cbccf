"""Successive 1% changes to real vectors: the bytes written, and search against a fresh build."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import CORE_COUNT, ResultRow, time_interleaved
from real_vectors import load_vector_set, write_dataset
from tuning import K
from workspace import Workspace

import cbir
from cbir.arrays import Floats, Ints, matrix_to_lists
from jobs import clear_directory

RUN_COUNT = 30
CHANGED_FRACTION = 0.01  # in equal parts removed, replaced and added
QUERY_COUNT = 10_000
_EXACT_QUERY_COUNT = 500
_ROWS_PER_GROUP = 50_000


def benchmark_updates(workspace: Workspace, row_count: int = 10**6) -> list[ResultRow]:
    vector_set = load_vector_set(workspace, "sift")
    source_file = workspace.directory / "updated-source.parquet"
    updated_directory, fresh_directory = (
        clear_directory(workspace.directory / f"{name}-index") for name in ("updated", "fresh")
    )
    build_index = partial(cbir.build, source_file, vectors=True, workers=CORE_COUNT)
    rng = np.random.default_rng(0)
    ids, vectors = np.arange(row_count), vector_set.vectors[:row_count].copy()
    write_source(source_file, ids, vectors)
    build_index(updated_directory)
    table_bytes = sum(
        file.byte_count for file in cbir.Index(updated_directory).snapshot.vector_files
    )

    fractions = []
    for _ in range(RUN_COUNT):
        change_rows(rng, ids, vectors, vector_set.vectors)
        write_source(source_file, ids, vectors)
        old_files = set(updated_directory.rglob("*"))
        summary = build_index(updated_directory)
        new_files = filter(Path.is_file, set(updated_directory.rglob("*")) - old_files)
        fractions.append(sum(file.stat().st_size for file in new_files) / table_bytes)
        print(f"{summary.action}: {fractions[-1]:.2%} {summary.stage_seconds}", file=sys.stderr)
    build_index(fresh_directory)

    size = f"{row_count:,} × {vectors.shape[1]} SIFT"
    bytes_row = ResultRow(
        f"bytes written by each of {RUN_COUNT} successive 1% changes to {size}",
        f"at most {max(fractions) * table_bytes / 1e6:.1f} MB",
        f"the vectors table: {table_bytes / 1e6:.0f} MB",
        f"at most {max(fractions):.2%}, mean {np.mean(fractions):.2%}",
    )
    directories = updated_directory, fresh_directory
    return [bytes_row, *compare_searches(workspace, directories, vector_set.queries)]


def change_rows(rng: np.random.Generator, ids: Ints, vectors: Floats, originals: Floats) -> None:
    """Change the rows in place. A new vector is one of `originals`, with noise."""
    count = round(CHANGED_FRACTION * len(ids) / 3)
    row_indices = rng.choice(len(ids), 2 * count, replace=False)
    noise = rng.integers(0, 8, (2 * count, vectors.shape[1]))
    vectors[row_indices] = originals[rng.integers(len(originals), size=2 * count)] + noise
    ids[row_indices[:count]] = ids.max() + 1 + np.arange(count)  # a removal and an addition


def write_source(source_file: Path, ids: Ints, vectors: Floats) -> None:
    table = pa.table({"id": ids, "vector": matrix_to_lists(vectors)})
    pq.write_table(table, source_file, _ROWS_PER_GROUP, use_dictionary=False, compression="none")


def compare_searches(
    workspace: Workspace, directories: tuple[Path, Path], queries: Floats
) -> list[ResultRow]:
    """Time the updated and the fresh index, with the fresh one's default probe count."""
    indexes = [cbir.Index(directory, threads=1) for directory in directories]
    updated_hits, fresh_hits = (
        index.search_vectors(queries[:_EXACT_QUERY_COUNT], K, probes="all") for index in indexes
    )
    if updated_hits != fresh_hits:
        sys.exit("the exact hits of the updated index differ from those of a fresh build")
    probes = indexes[1].info()["probes"]
    query_directory = write_dataset(workspace, "update-queries", queries)

    def search_warm(index: cbir.Index) -> None:
        index.search_vectors(queries[:QUERY_COUNT], K, probes=probes)

    def search_cold(index: cbir.Index) -> None:
        cbir.Index(index.snapshot.directory.location).search_vectors(queries[:1], K, probes=probes)

    def run_batch(index: cbir.Index) -> None:
        locations = index.snapshot.directory.location, query_directory, workspace.directory / "hits"
        cbir.batch(*locations, vectors=True, probes=probes, workers=CORE_COUNT)

    workloads: list[tuple[str, Callable[[cbir.Index], None], int]] = [
        (f"warm `search_vectors`, {QUERY_COUNT:,} queries, 1 thread", search_warm, 7),
        ("opening the index, and one query", search_cold, 15),
        (f"`batch --vectors`, local, {len(queries):,} queries", run_batch, 3),
    ]
    rows = []
    for workload, search, round_count in workloads:
        functions = [partial(search, index) for index in indexes]
        time_interleaved(1, *functions)
        updated, fresh = time_interleaved(workspace.get_round_count(round_count), *functions)
        rows.append(
            ResultRow(
                f"after those changes: {workload}",
                f"{updated:.2f} s ({probes} probes)",
                f"a fresh build, with the same exact hits: {fresh:.2f} s",
                f"{updated / fresh:.2f}× the time",
            )
        )
    return rows
