"""Load segments as scan partitions, for one metric and one filter."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, tee

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbir.arrays import Floats, Ints
from cbir.errors import UsageError
from cbir.knn.metrics import Metric
from cbir.knn.scan import ScanPartition
from cbir.search.filters import Condition
from cbir.store.read_ahead import MAX_CONCURRENT_READS
from cbir.store.rows import RowReader

# A segment's matching rows, and all its vectors if the partition is made of them.
type _PartitionInputs = tuple[Ints, Floats | None]

_ABSENT = object()


class PartitionLoader:
    """With `skips_copies`, the filter also drops a row if an earlier match has the same `hash`."""

    def __init__(
        self,
        row_reader: RowReader,
        metric: Metric,
        conditions: tuple[Condition, ...],
        skips_copies: bool = False,
    ) -> None:
        self._row_reader, self._snapshot = row_reader, row_reader.snapshot
        self._metric, self._conditions = metric, conditions
        self._skips_copies = skips_copies
        self._cache = row_reader.cache
        # Parts of cache keys. Unlike a tuple of conditions, a string stores its hash.
        self._filter_key = repr([(c.column, c.operator, c.intervals) for c in conditions])
        self._filter_key += " distinct" * skips_copies
        self._partition_key = f"{metric.name} {metric.p} {self._filter_key}"
        self._filter_columns = [_get_stored_column(condition) for condition in conditions]
        self.reads_descriptors = metric.name == "jaccard" and self._snapshot.has_images
        if self.reads_descriptors and not self._snapshot.extractor.non_negative_mask.any():
            raise UsageError(
                f"jaccard needs non-negative descriptors, and {self._snapshot.extractor.name} "
                "has none; choose another metric"
            )

    def check_conditions(self) -> None:
        """Raise `UsageError` for an unquoted value that is ambiguous and that no row has."""
        segment_indices = range(len(self._snapshot.segments))
        for condition in self._conditions:
            columns = [_get_stored_column(condition)]
            condition.check_ambiguous_values(
                _select_values(condition, array)
                for (array,) in self._row_reader.iterate_columns(segment_indices, columns)
            )

    def iterate_partitions(
        self, probes: Iterable[tuple[int, Ints]]
    ) -> Iterator[tuple[ScanPartition, Ints]]:
        """Replace each segment index of `probes` with its partition. Omit empty partitions."""
        find, key = self._cache.find, self._partition_key
        probes = iter(probes)
        for segment_index, query_indices in probes:
            partition = find((segment_index, key), _ABSENT)
            if partition is _ABSENT:
                yield from self._load_partitions(chain([(segment_index, query_indices)], probes))
            elif partition is not None:
                yield partition, query_indices

    def get_matching_rows(self, segment_index: int) -> Ints:
        """Return the indices of the rows of segment `segment_index` that match the filter."""
        if not self._conditions and not self._skips_copies:
            return np.arange(self._snapshot.segments[segment_index].row_count)
        key = segment_index, self._filter_key
        return self._cache.get(key, lambda: self._filter_rows(segment_index))

    def iterate_matching_rows(self, segment_indices: Iterable[int]) -> Iterator[Ints]:
        return self._row_reader.map_segments(
            self.get_matching_rows, segment_indices, self._has_matching_rows, reads_vectors=False
        )

    def get_cluster_sizes(self) -> Ints:
        """Return the row count of each cluster, as routing assumes it before any condition."""
        return self._snapshot.cluster_sizes

    def count_matching(
        self, clusters: Ints, list_later_clusters: Callable[[int], Ints] | None = None
    ) -> Ints:
        """Return the number of rows that match the filter in each of `clusters`.

        A router widens its search in rounds. So on a cache miss in a bucket, the up to `count`
        clusters of `list_later_clusters(count)` are read together with these.
        """
        segment_indices = self._list_segments(clusters)
        if (
            list_later_clusters
            and self._row_reader.is_remote
            and clusters.size < MAX_CONCURRENT_READS
            and not all(map(self._has_matching_rows, segment_indices))
        ):
            segment_indices = self._list_segments(
                np.append(clusters, list_later_clusters(MAX_CONCURRENT_READS))
            )
        matching_rows = self.iterate_matching_rows(segment_indices)
        row_counts = np.zeros(self._snapshot.manifest.cluster_count, np.int64)
        for segment_index, row_indices in zip(segment_indices, matching_rows, strict=True):
            row_counts[self._snapshot.segments[segment_index].cluster] += len(row_indices)
        return row_counts[clusters]

    def select_metric_columns(self, matrix: Floats) -> Floats:
        """Return `matrix`, or for jaccard on descriptors only its non-negative columns."""
        if self.reads_descriptors:
            matrix = matrix.compress(self._snapshot.extractor.non_negative_mask, axis=1)
        if self._metric.name == "jaccard" and (matrix < 0).any():
            raise UsageError("jaccard is not defined for negative numbers; choose another metric")
        return matrix

    def _list_segments(self, clusters: Ints) -> list[int]:
        """Return the index of each segment of `clusters`, once."""
        segment_indices = self._snapshot.segment_indices_by_cluster
        distinct_clusters = np.flatnonzero(np.bincount(clusters.ravel())).tolist()
        return [index for cluster in distinct_clusters for index in segment_indices[cluster]]

    def _has_matching_rows(self, segment_index: int) -> bool:
        return (segment_index, self._filter_key) in self._cache

    def _filter_rows(self, segment_index: int) -> Ints:
        is_match = np.ones(self._snapshot.segments[segment_index].row_count, bool)
        arrays = self._row_reader.read_columns(segment_index, self._filter_columns)
        for condition, array in zip(self._conditions, arrays, strict=True):
            is_match &= condition.match_values(_select_values(condition, array))
        row_indices = np.flatnonzero(is_match)
        if self._skips_copies:
            hashes = self._row_reader.read_column(segment_index, "hash").take(row_indices)
            row_indices = row_indices[pc.index_in(pc.unique(hashes), hashes).to_numpy()]
        return row_indices

    def _load_partitions(
        self, probes: Iterable[tuple[int, Ints]]
    ) -> Iterator[tuple[ScanPartition, Ints]]:
        """Like `iterate_partitions`, with the segments of a bucket read ahead on threads."""

        def is_cached(segment_index: int) -> bool:
            return (segment_index, self._partition_key) in self._cache

        def read_inputs(segment_index: int) -> _PartitionInputs | None:
            return None if is_cached(segment_index) else self._read_inputs(segment_index)

        probes, upcoming_probes = tee(probes)
        segment_indices = (segment_index for segment_index, _ in upcoming_probes)
        all_inputs = self._row_reader.map_segments(
            read_inputs, segment_indices, is_cached, reads_vectors=not self.reads_descriptors
        )
        for (segment_index, query_indices), inputs in zip(probes, all_inputs, strict=True):
            load = partial(self._load_partition, segment_index, inputs)
            if partition := self._cache.get((segment_index, self._partition_key), load):
                yield partition, query_indices

    def _read_inputs(self, segment_index: int) -> _PartitionInputs:
        row_indices = self.get_matching_rows(segment_index)
        if not len(row_indices):
            return row_indices, None
        if self.reads_descriptors:
            self._row_reader.read_columns(segment_index, ["part", "row"])  # locates the descriptors
            return row_indices, None
        return row_indices, self._row_reader.read_matrix(segment_index)

    def _load_partition(
        self, segment_index: int, inputs: _PartitionInputs | None
    ) -> ScanPartition | None:
        row_indices, matrix = inputs or self._read_inputs(segment_index)
        if not len(row_indices):
            return None
        addresses = self._snapshot.segment_offsets[segment_index] + row_indices
        if matrix is None:
            matrix = self._row_reader.read_descriptors(addresses)
        elif len(row_indices) < len(matrix):
            matrix = matrix[row_indices]
        return ScanPartition(self.select_metric_columns(matrix), addresses, self._metric)


def _get_stored_column(condition: Condition) -> str:
    return "metadata" if condition.is_metadata else condition.column


def _select_values(condition: Condition, stored_values: pa.Array) -> pa.Array:
    return stored_values.field(condition.column) if condition.is_metadata else stored_values
