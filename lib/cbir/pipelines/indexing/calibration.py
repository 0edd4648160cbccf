"""Search a new snapshot exactly for sample queries, to measure how far a query must probe."""

import numpy as np
import pyarrow as pa

from cbir.arrays import Floats, Ints, matrix_to_bytes
from cbir.executors.base import Executor, Tables
from cbir.knn.calibration import (
    CALIBRATED_K_VALUES,
    INDEXED_KIND_COUNT,
    Calibration,
    calibrate_routing,
    calibrate_text_routing,
    generate_queries,
    generate_text_queries,
)
from cbir.knn.candidates import Candidates, merge_candidates
from cbir.knn.metrics import create_metric
from cbir.knn.routing import ROUTED_METRIC_NAMES, TEXT_ROUTING_NAME
from cbir.knn.scan import Scan, ScanPartition
from cbir.pipelines.indexing import training
from cbir.pipelines.operations import choose_partition_count
from cbir.store.rows import RowReader
from cbir.store.snapshot import Snapshot

# Some queries are indexed rows, which do not count as their own neighbours.
_NEIGHBOUR_COUNT = max(CALIBRATED_K_VALUES) + 1
_ROWS_PER_TASK = 2_000_000
_MIN_ROWS_PER_TASK = 20_000
_READ_AHEAD_BYTES = 64 << 20
_SAMPLE = pa.schema([("id", pa.int64()), ("path", pa.string()), ("vector", pa.binary())])
# One row per task and metric. Each binary value is an array of `Candidates`.
_NEIGHBOURS = pa.schema(
    [("metric", pa.string())]
    + [(name, pa.binary()) for name in ("offsets", "addresses", "distances")]
)


def calibrate_snapshot(executor: Executor, snapshot: Snapshot, sample: Floats) -> Calibration:
    """Return the calibration of `snapshot`, given a random `sample` of its vectors."""
    centroids, cluster_sizes = snapshot.model.centroids, snapshot.cluster_sizes
    queries = generate_queries(sample, centroids)
    kind_count = len(queries)
    if snapshot.manifest.settings.is_joint:
        queries = np.concatenate([queries, generate_text_queries(sample, centroids)])
    handle = executor.broadcast(queries.reshape(-1, queries.shape[-1]))
    results = executor.map_items(
        _split_segments(executor, snapshot),
        lambda indices: _scan_segments(snapshot, handle.value, indices),
        _NEIGHBOURS,
    )
    neighbours: dict[str, Candidates] = {}
    for table in executor.iterate(results):
        for row in table.to_pylist():
            candidates = Candidates(
                np.frombuffer(row["offsets"], np.int64),
                np.frombuffer(row["addresses"], np.int64),
                np.frombuffer(row["distances"]),
            )
            parts = [candidates, *filter(None, [neighbours.get(row["metric"])])]
            neighbours[row["metric"]] = merge_candidates(parts, _NEIGHBOUR_COUNT)
    handle.destroy()

    def get_clusters(candidates: Candidates) -> Ints:
        addresses = candidates.take_first(_NEIGHBOUR_COUNT).addresses
        clusters = snapshot.get_clusters(addresses).reshape(*queries.shape[:2], -1)
        return np.concatenate(
            [clusters[:INDEXED_KIND_COUNT, :, 1:], clusters[INDEXED_KIND_COUNT:, :, :-1]]
        )

    clusters = {
        name: get_clusters(neighbours.get(name, neighbours["euclidean"]))
        for name in ROUTED_METRIC_NAMES
    }
    image_clusters = {name: each[:kind_count] for name, each in clusters.items()}
    calibration = calibrate_routing(centroids, cluster_sizes, queries[:kind_count], image_clusters)
    if len(queries) > kind_count:
        calibration.margins[TEXT_ROUTING_NAME] = calibrate_text_routing(
            centroids, cluster_sizes, queries[kind_count:], clusters["euclidean"][kind_count:]
        )
    return calibration


def sample_stored_vectors(executor: Executor, snapshot: Snapshot) -> Floats:
    """Return the sample of `snapshot` that a training would draw."""
    id_limit = training.get_id_limit(snapshot.manifest.image_count, training.SAMPLE_SIZE)

    def sample_segments(segment_indices: range) -> Tables:
        reader = RowReader(snapshot, _READ_AHEAD_BYTES)
        for ids, paths, vectors in reader.iterate_columns(segment_indices, _SAMPLE.names):
            rows = np.flatnonzero(ids.to_numpy() < id_limit)
            if len(rows):
                columns = ids.take(rows), paths.take(rows), matrix_to_bytes(vectors[rows])
                yield pa.table(columns, schema=_SAMPLE)

    rows = executor.map_items(_split_segments(executor, snapshot), sample_segments, _SAMPLE)
    return training.collect_vectors(executor, rows)


def _split_segments(executor: Executor, snapshot: Snapshot) -> list[range]:
    row_count, segment_count = snapshot.manifest.image_count, len(snapshot.segments)
    task_count = choose_partition_count(executor, row_count, _ROWS_PER_TASK, _MIN_ROWS_PER_TASK)
    return [
        range(start, segment_count, task_count) for start in range(min(task_count, segment_count))
    ]


def _scan_segments(snapshot: Snapshot, queries: Floats, segment_indices: range) -> Tables:
    """Yield `_NEIGHBOURS` rows. Each segment is read once, for all the metrics."""
    # The vectors of images have unit length, so every routed metric finds the same neighbours.
    metric_names = ["euclidean"] if snapshot.has_images else ROUTED_METRIC_NAMES
    scans = [
        Scan.create_top_k(queries, _NEIGHBOUR_COUNT, create_metric(name)) for name in metric_names
    ]
    query_indices, offsets = np.arange(len(queries)), snapshot.segment_offsets
    matrices = RowReader(snapshot, _READ_AHEAD_BYTES).iterate_columns(segment_indices, ["vector"])
    for index, (vectors,) in zip(segment_indices, matrices, strict=True):
        addresses = np.arange(offsets[index], offsets[index + 1])
        for scan in scans:
            scan.add_probes([(ScanPartition(vectors, addresses, scan.metric), query_indices)])
    for scan in scans:
        candidates = scan.select_candidates()
        arrays = candidates.offsets, candidates.addresses, candidates.distances
        yield pa.table([[scan.metric.name], *([a.tobytes()] for a in arrays)], schema=_NEIGHBOURS)
