"""The `Searcher` of a task, and variants that read the index less often than the default."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from cbir.arrays import Floats, Ints
from cbir.config import SearchOptions
from cbir.executors.base import Executor, Tables
from cbir.pipelines.operations import choose_partition_count
from cbir.search.partitions import PartitionLoader
from cbir.search.searcher import Searcher
from cbir.store.rows import RowReader
from cbir.store.snapshot import Snapshot

TASK_CACHE_BYTES = 256 << 20

_UNLIMITED_BYTES = 1 << 40
_ROWS_PER_COUNTING_TASK = 5_000_000
# Fewer queries than one per this many clusters leave most of the clusters unvisited by routing.
_CLUSTERS_PER_QUERY = 100
_MATCHING_COUNT = pa.schema([("cluster", pa.int64()), ("count", pa.int64())])


def create_searcher(
    snapshot: Snapshot, options: SearchOptions, matching_counts: Ints | None = None
) -> Searcher:
    """With the `matching_counts` of `count_matching_rows`, routing reads no segment."""
    searcher = Searcher(RowReader(snapshot, TASK_CACHE_BYTES), options)
    if matching_counts is not None:
        searcher.partition_loader = _PrecountedLoader(searcher, matching_counts)
    return searcher


def create_shard_searcher(
    searcher: Searcher, segment_indices: Ints, columns: Sequence[str]
) -> Searcher:
    """Return a searcher that scans only `segment_indices`, and reads each once, with `columns`."""
    filter_columns = ["metadata" if c.is_metadata else c.column for c in searcher.conditions]
    filter_columns += ["hash"] * searcher.skips_copies
    metric_columns = ["part", "row"] if searcher.reads_descriptors else ["vector"]
    reader = ShardReader(searcher.snapshot, [*metric_columns, *filter_columns, *columns])
    shard = set(segment_indices.tolist())
    reader.snapshot.segment_indices_by_cluster = [
        [index for index in indices if index in shard]
        for indices in searcher.snapshot.segment_indices_by_cluster
    ]
    return Searcher(reader, searcher.options)


def count_matching_rows(executor: Executor, searcher: Searcher) -> Ints:
    """Return the number of rows of each cluster that match the filter of `searcher`."""
    snapshot, options = searcher.snapshot, searcher.options

    def count_clusters(clusters: Ints) -> Tables:
        counts = create_searcher(snapshot, options).partition_loader.count_matching(clusters)
        yield pa.table([clusters, counts], schema=_MATCHING_COUNT)

    task_count = choose_partition_count(
        executor, snapshot.manifest.image_count, _ROWS_PER_COUNTING_TASK
    )
    items = np.array_split(np.arange(snapshot.manifest.cluster_count), task_count)
    rows = executor.collect(executor.map_items(items, count_clusters, _MATCHING_COUNT))
    return np.asarray(rows.sort_by("cluster")["count"])


def precount_matching_rows(
    executor: Executor, searcher: Searcher, query_count: int | None
) -> Ints | None:
    """Evaluate the filter once for all routing tasks, unless they would read little of it."""
    cluster_count = searcher.snapshot.manifest.cluster_count
    has_few_queries = query_count is not None and query_count * _CLUSTERS_PER_QUERY < cluster_count
    if not searcher.conditions or has_few_queries:
        return None
    return count_matching_rows(executor, searcher)


class ShardReader(RowReader):
    """Reads `columns` of a segment together, and evicts nothing, so its caller bounds the segments.

    A least-recently-used cache that is smaller than a shard would miss on each batch of queries.
    """

    def __init__(self, snapshot: Snapshot, columns: Sequence[str]) -> None:
        super().__init__(_ResidentSnapshot(snapshot, columns), _UNLIMITED_BYTES)
        # A row group of the images table is mostly rows of other shards.
        self._evicting_reader = RowReader(self.snapshot, TASK_CACHE_BYTES)

    def read_descriptors(self, addresses: Ints) -> Floats:
        return self._evicting_reader.read_descriptors(addresses)


class _ResidentSnapshot(Snapshot):
    """Reads all of `columns` of a segment when the first is requested, and keeps them."""

    def __init__(self, snapshot: Snapshot, columns: Sequence[str]) -> None:
        super().__init__(snapshot.directory, snapshot.manifest)
        _ = snapshot.segments
        vars(self).update(vars(snapshot))  # shares the properties that it has loaded
        self._read_segment = snapshot.read_segment
        self._resident_columns = list(dict.fromkeys(columns))
        self._resident_tables: dict[int, pa.Table] = {}

    def read_segment(self, segment_index: int, columns: Sequence[str]) -> pa.Table:
        if not set(columns).issubset(self._resident_columns):
            return self._read_segment(segment_index, columns)
        if segment_index not in self._resident_tables:
            table = self._read_segment(segment_index, self._resident_columns)
            self._resident_tables[segment_index] = table
        return self._resident_tables[segment_index].select(columns)


class _PrecountedLoader(PartitionLoader):
    def __init__(self, searcher: Searcher, matching_counts: Ints) -> None:
        super().__init__(
            searcher.row_reader, searcher.metric, searcher.conditions, searcher.skips_copies
        )
        self._matching_counts = matching_counts

    def get_cluster_sizes(self) -> Ints:
        return super().get_cluster_sizes() if self._conditions else self._matching_counts

    def count_matching(
        self, clusters: Ints, list_later_clusters: Callable[[int], Ints] | None = None
    ) -> Ints:
        return self._matching_counts[clusters]
