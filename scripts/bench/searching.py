"""In-process search against faiss and LanceDB, each at its fastest setting for a target recall."""

import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import baselines
import faiss
import numpy as np
from harness import ResultRow, time_interleaved
from real_vectors import VECTOR_SET_NAMES, VectorSet, load_vector_set
from threadpoolctl import threadpool_limits
from tuning import (
    Configuration,
    K,
    OperatingPoint,
    SearchFunction,
    compute_ground_truth,
    compute_recall,
    find_fastest_point,
    measure_point,
)
from workspace import Workspace

import cbir
from cbir.arrays import Floats, Ints

QUERY_COUNT = 10_000
LATENCY_QUERY_COUNT = 200
RECALL_QUERY_COUNT = 500

_RECALL_EFFORTS = (1 - np.geomspace(0.5, 0.001, 60)).round(4).tolist()
_CURVE_STEPS = (-24, -16, -8, 0, 8)  # positions in `efforts`, relative to the tuned one


def open_index(workspace: Workspace, vector_set: VectorSet) -> cbir.Index:
    """Return a warm, single-threaded index of `vector_set`."""
    index = cbir.Index(
        workspace.get_index(vector_set.get_source(workspace), "--vectors"), threads=1
    )
    index.search_vectors(vector_set.queries[:QUERY_COUNT])
    return index


def search_index(index: cbir.Index, queries: Floats, **options: object) -> Ints:
    hits = index.search_vectors(queries, K, **options)
    return hits["path"].cast("int64").to_numpy().reshape(len(queries), K)


def configure_recall(index: cbir.Index) -> Configuration:
    return Configuration(
        "`recall={}`",
        lambda effort, queries: search_index(index, queries, recall=effort),
        _RECALL_EFFORTS,
    )


def tune_methods(
    methods: dict[str, Iterable[Configuration]],
    queries: Floats,
    ground_truth: Ints,
    cache_file: Path | None = None,
) -> dict[str, OperatingPoint]:
    """Return the fastest point of each of `methods` that reaches the target recall."""
    return {
        name: point
        for name, configurations in methods.items()
        if (point := find_fastest_point(configurations, queries, ground_truth, cache_file))
    }


def tune_faiss(
    workspace: Workspace, vector_set: VectorSet, ground_truth: Ints
) -> dict[str, OperatingPoint]:
    """Tune each kind of index for throughput, except IVFFlat, which is far behind."""
    methods = baselines.list_faiss_methods(workspace, vector_set)
    del methods[baselines.IVF_FLAT]
    cache_file = workspace.directory / f"tuning-{vector_set.name}.json"
    return tune_methods(methods, vector_set.queries[:QUERY_COUNT], ground_truth, cache_file)


def benchmark_throughput(workspace: Workspace, set_name: str) -> list[ResultRow]:
    vector_set = load_vector_set(workspace, set_name)
    queries, index = vector_set.queries[:QUERY_COUNT], open_index(workspace, vector_set)
    ground_truth = compute_ground_truth(vector_set.vectors, queries)
    fixed_probes = Configuration(
        "`probes={}`", lambda effort, queries: search_index(index, queries, probes=effort)
    )
    cbir_methods = {"cbir": [configure_recall(index)], "cbir, fixed probes": [fixed_probes]}
    cbir_points = tune_methods(cbir_methods, queries, ground_truth)
    faiss_points = tune_faiss(workspace, vector_set, ground_truth)
    points = cbir_points | faiss_points
    with threadpool_limits(1):
        _write_curves(workspace, vector_set, points, ground_truth)
        durations = time_interleaved(
            workspace.get_round_count(5),
            *(partial(point.search, queries) for point in points.values()),
        )
    seconds = dict(zip(points, durations, strict=True))
    faiss_names = sorted(faiss_points, key=seconds.__getitem__)
    pairs = [("cbir", name) for name in faiss_names] + [("cbir, fixed probes", faiss_names[0])]

    def format_rate(name: str) -> str:
        return f"{len(queries) / seconds[name]:,.0f}/s ({points[name].label})"

    return [
        ResultRow(
            vector_set.title,
            format_rate(cbir_name),
            f"{name}: {format_rate(name)}",
            f"{seconds[name] / seconds[cbir_name]:.2f}× as fast",
        )
        for cbir_name, name in pairs
    ]


def benchmark_latency(workspace: Workspace) -> list[ResultRow]:
    rows = []
    for set_name in VECTOR_SET_NAMES:
        vector_set = load_vector_set(workspace, set_name)
        queries = vector_set.queries[:LATENCY_QUERY_COUNT]
        ground_truth = compute_ground_truth(vector_set.vectors, queries)
        faiss_methods = baselines.list_faiss_methods(workspace, vector_set)
        methods = {
            "cbir": [configure_recall(open_index(workspace, vector_set))],
            **{name: faiss_methods[name] for name in (baselines.IVF_FLAT, "faiss HNSW")},
        }
        if set_name == "dinov2":
            methods |= baselines.list_lancedb_methods(workspace, vector_set)
        points = tune_methods(methods, queries, ground_truth)
        cbir_seconds, *peer_seconds = time_interleaved(
            workspace.get_round_count(7),
            *(partial(_search_singly, point.search, queries) for point in points.values()),
        )
        cbir_label = points.pop("cbir").label
        rows += [
            ResultRow(
                vector_set.title,
                f"{1000 * cbir_seconds / len(queries):.2f} ms ({cbir_label})",
                f"{name}: {1000 * seconds / len(queries):.2f} ms ({point.label})",
                f"{cbir_seconds / seconds:.2f}× the latency",
            )
            for (name, point), seconds in zip(points.items(), peer_seconds, strict=True)
        ]
    return rows


def benchmark_default_recall(workspace: Workspace) -> list[list[str]]:
    """Return, per set and metric, the default recall for four kinds of query."""
    rows, rng = [], np.random.default_rng(1)
    for set_name in VECTOR_SET_NAMES:
        vector_set = load_vector_set(workspace, set_name)
        vectors, queries = vector_set.vectors, vector_set.queries[:RECALL_QUERY_COUNT]
        index = open_index(workspace, vector_set)
        direction = rng.normal(size=vectors.shape[1])
        shift = 2 * np.linalg.norm(vectors.std(0)) * direction / np.linalg.norm(direction)
        query_kinds = [
            queries,
            queries + shift,
            rng.permuted(queries, axis=0),  # every column from another query
            rng.uniform(vectors.min(), vectors.max(), queries.shape),
        ]
        unit_vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        for metric, reference_rows, faiss_metric in (
            ("euclidean", vectors, faiss.METRIC_L2),
            ("cosine", unit_vectors, faiss.METRIC_INNER_PRODUCT),
            ("inner_product", vectors, faiss.METRIC_INNER_PRODUCT),
        ):
            recalls = [
                compute_recall(
                    search_index(index, kind, metric=metric),
                    faiss.knn(kind, reference_rows, K, faiss_metric)[1],
                )
                for kind in np.float32(query_kinds)
            ]
            rows.append([vector_set.title, f"`{metric}`", *(f"{r:.3f}" for r in recalls)])
    return rows


def _search_singly(search: SearchFunction, queries: Floats) -> Ints:
    return np.concatenate([search(query[None]) for query in queries])


def _write_curves(
    workspace: Workspace,
    vector_set: VectorSet,
    points: dict[str, OperatingPoint],
    ground_truth: Ints,
) -> None:
    """Write (recall, queries per second) around each of `points`, for the plot in the docs."""
    queries, curves = vector_set.queries[:QUERY_COUNT], {}
    for name, (configuration, effort, *_) in points.items():
        positions = np.add(configuration.efforts.index(effort), _CURVE_STEPS)
        curve = [
            measure_point(configuration, configuration.efforts[position], queries, ground_truth)
            for position in positions.clip(0, len(configuration.efforts) - 1)
        ]
        curves[name] = [(point.recall, len(queries) / point.seconds) for point in curve]
    curve_file = workspace.directory / f"curves-{vector_set.name}.json"
    curve_file.write_text(json.dumps([vector_set.title, curves]))
