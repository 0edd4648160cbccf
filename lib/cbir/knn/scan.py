"""Exact k-nearest-neighbour search over the partitions that each query probes."""

from collections.abc import Iterable, Iterator
from itertools import repeat

import numpy as np

from cbir.arrays import Doubles, Floats, Ints
from cbir.errors import UsageError
from cbir.knn.candidates import Candidates, select_top_candidates
from cbir.knn.kernels.codes import encode_rows
from cbir.knn.kernels.scan_loop import PARTITION_RECORD, Results, pack_partition, scan_probes
from cbir.knn.kernels.selection import group_by_key, remove_stale_results
from cbir.knn.kernels.simd import QUERY_GROUP_SIZE
from cbir.knn.metrics import Metric, check_dimensions

DEFAULT_CHUNK_BYTES = 16 << 20

_RESULTS_PER_BATCH = 1 << 15  # in `find_nearest_rows`; this many fit in the CPU cache
_LOG_ENTRIES_PER_RESULT = 3
_INITIAL_ROWS_WITHIN_RADIUS = 64

type Probe = tuple[ScanPartition, Ints]


class ScanPartition:
    """Rows prepared for a scan. `vectors` must be finite, and `addresses` ascend in path order."""

    def __init__(self, vectors: Floats, addresses: Ints, metric: Metric) -> None:
        self.metric = metric
        self.rows = metric.prepare_rows(vectors)
        self.addresses = np.ascontiguousarray(addresses, np.int64)
        self.codes = encode_rows(self.rows, metric.family)
        self.record = pack_partition(self.rows, self.addresses, self.codes)
        self.row_type = self.rows.shape[1], self.rows.itemsize
        arrays = self.rows, self.addresses, *self.codes
        self.nbytes = sum(getattr(array, "nbytes", 0) for array in arrays)

    def __len__(self) -> int:
        return len(self.rows)

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("a `ScanPartition` cannot be pickled: its `record` has memory addresses")


def scan_partitions(
    queries: Floats,
    k: int,
    metric: Metric,
    probes: Iterable[Probe],
    chunk_bytes: int = DEFAULT_CHUNK_BYTES,
) -> Candidates:
    """Return each query's `k` nearest rows, and up to `k` ties of the k-th per partition.

    Each item of `probes` is a partition and the distinct indices of the queries that probe it.
    About `chunk_bytes` of partitions are held at a time.
    """
    scan = Scan.create_top_k(queries, k, metric)
    chunk, byte_count = [], 0
    for probe in probes:
        chunk.append(probe)
        if (byte_count := byte_count + probe[0].nbytes) >= chunk_bytes:
            scan.add_probes(chunk)
            chunk, byte_count = [], 0
    if chunk:
        scan.add_probes(chunk)
    return scan.select_candidates()


def find_nearest_rows(queries: Floats, partition: ScanPartition, k: int) -> tuple[Ints, Doubles]:
    """Return the addresses and distances of each query's `k` nearest rows, as two matrices."""
    k = min(k, len(partition))
    addresses, distances = np.empty((len(queries), k), np.int64), np.empty((len(queries), k))
    batch_size = max(_RESULTS_PER_BATCH // (k + 8), 1)
    for start in range(0, len(queries) if k else 0, batch_size):
        batch = queries[start : start + batch_size]
        probes = [(partition, np.arange(len(batch)))]
        candidates = scan_partitions(batch, k, partition.metric, probes).take_first(k)
        addresses[start : start + batch_size] = candidates.addresses.reshape(-1, k)
        distances[start : start + batch_size] = candidates.distances.reshape(-1, k)
    return addresses, distances


def find_rows_within(queries: Floats, partition: ScanPartition, radii: Doubles) -> Candidates:
    """Return all the rows of `partition` within each query's entry in `radii`."""
    capacity = len(queries) * _INITIAL_ROWS_WITHIN_RADIUS
    scan = Scan(queries, len(partition) + 1, partition.metric, radii.reshape(-1, 1), capacity)
    scan.add_probes([(partition, np.arange(len(queries)))])
    return scan.select_candidates()


def group_probes_by_cluster(
    query_indices: Ints, clusters: Ints, *, nearest_first: bool = False
) -> Iterator[tuple[int, Ints]]:
    """Return each cluster once, with the indices of the queries that probe it.

    With `nearest_first`, an initial pass yields only the first cluster of each query, so a cluster
    can occur twice. That pass tightens the distance bounds, and far fewer exact distances are
    computed, which is faster if the partitions are in memory.
    """
    if not len(clusters) or query_indices[0] == query_indices[-1]:  # at most one query
        return zip(clusters.tolist(), repeat(query_indices[:1]))
    keys, cluster_count = clusters.astype(np.int64), int(clusters.max()) + 1
    if nearest_first:
        keys[1:] += cluster_count * (query_indices[1:] == query_indices[:-1])
    offsets, order = np.zeros(2 * cluster_count + 2, np.int64), np.empty_like(keys)
    group_by_key(keys, offsets, order)
    grouped_indices = query_indices[order]
    return (
        (key % cluster_count, grouped_indices[offsets[key] : offsets[key + 1]])
        for key in np.flatnonzero(np.diff(offsets)).tolist()
    )


class Scan:
    """The nearest rows so far to each of `queries`. `Results` describes `k` and `heaps`."""

    def __init__(
        self, queries: Floats, k: int, metric: Metric, heaps: Doubles, capacity: int
    ) -> None:
        self._query_rows, self._k, self.metric = metric.prepare_rows(queries), k, metric
        capacity += 2 * k * QUERY_GROUP_SIZE
        self._results = Results(heaps, np.empty((2, capacity), np.int64), np.empty(capacity))
        self._result_count = 0

    @classmethod
    def create_top_k(cls, queries: Floats, k: int, metric: Metric) -> Scan:
        if k < 1:
            raise UsageError(f"`k` is {k}, expected at least 1")
        heaps = np.empty((len(queries), k))
        heaps.fill(np.inf)
        return cls(queries, k, metric, heaps, _LOG_ENTRIES_PER_RESULT * heaps.size)

    def add_probes(self, probes: list[Probe]) -> None:
        query_rows, metric = self._query_rows, self.metric
        row_type = query_rows.shape[1], query_rows.itemsize
        records, index_arrays, offsets = [], [], [0]
        for partition, query_indices in probes:
            if partition.row_type != row_type:  # the kernel has no bounds checks
                check_dimensions(query_rows, partition.rows)
                raise TypeError(f"a partition for {partition.metric.name} was given {metric.name}")
            records.append(partition.record)
            index_arrays.append(query_indices)
            offsets.append(offsets[-1] + len(query_indices))
        arguments = (
            np.frombuffer(b"".join(records), PARTITION_RECORD),
            np.array(offsets, np.int64),
            np.concatenate(index_arrays, dtype=np.int64),
        )
        next_probe = 0
        while True:
            next_probe, self._result_count = scan_probes(
                metric.family,
                metric.p,
                self._k,
                query_rows,
                *arguments,
                next_probe,
                *self._results,
                self._result_count,
            )
            if next_probe == offsets[-1]:
                return
            self._compact_log()

    def select_candidates(self) -> Candidates:
        heaps, pairs, distances = self._results
        count = remove_stale_results(heaps, pairs, distances, self._result_count)
        return select_top_candidates(
            pairs[0, :count], pairs[1, :count], distances[:count], len(heaps), self._k
        )

    def _compact_log(self) -> None:
        """Remove the stale results, and double the log if ties keep half of it full."""
        heaps, pairs, distances = self._results
        self._result_count = remove_stale_results(heaps, pairs, distances, self._result_count)
        if 2 * self._result_count > len(distances) - 2 * self._k * QUERY_GROUP_SIZE:
            self._results = Results(heaps, np.tile(pairs, 2), np.tile(distances, 2))
