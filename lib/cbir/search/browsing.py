"""List the images, labels and clusters of a snapshot, a page at a time."""

from collections.abc import Iterator
from itertools import batched, count
from math import gcd, sqrt

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbir.arrays import Ints
from cbir.errors import UsageError
from cbir.search.searcher import Searcher
from cbir.store.rows import RowReader

MAX_LISTED_COUNT = 200_000  # of the images that match a filter, which are sorted by path

_GOLDEN_FRACTION = (sqrt(5) - 1) / 2
_SEGMENTS_PER_MERGE = 256
_LABEL_COUNT = pa.schema([("label", pa.string()), ("images", pa.int64()), ("address", pa.int64())])


def list_sample(image_count: int, offset: int, k: int) -> Ints:
    """Return a page of a fixed permutation of all addresses, in which any page spans the index."""
    stride = next(s for s in count(int(image_count * _GOLDEN_FRACTION)) if gcd(s, image_count) == 1)
    positions = range(offset, min(offset + k, image_count))
    return np.array([position * stride % image_count for position in positions], np.int64)


def list_matching(searcher: Searcher, cluster: int | None) -> Ints:
    """Return the addresses of up to `MAX_LISTED_COUNT` rows that meet the filter, by path."""
    row_reader, snapshot = searcher.row_reader, searcher.snapshot
    if cluster is not None and cluster >= (cluster_count := snapshot.manifest.cluster_count):
        raise UsageError(f"cluster is {cluster}; give a number from 0 to {cluster_count - 1}")
    segment_indices = (
        range(len(snapshot.segments))
        if cluster is None
        else snapshot.segment_indices_by_cluster[cluster]
    )

    def find_addresses() -> Ints:
        chunks, row_count = [np.empty(0, np.int64)], 0
        matching_rows = searcher.partition_loader.iterate_matching_rows(segment_indices)
        for segment_index, row_indices in zip(segment_indices, matching_rows, strict=True):
            chunks.append(snapshot.segment_offsets[segment_index] + row_indices)
            if (row_count := row_count + len(row_indices)) >= MAX_LISTED_COUNT:
                break
        addresses = np.concatenate(chunks)[:MAX_LISTED_COUNT]
        return np.asarray(addresses[pc.sort_indices(row_reader.read_paths(addresses)).to_numpy()])

    return row_reader.cache.get(f"matching {cluster} {searcher.options.where}", find_addresses)


def count_labels(row_reader: RowReader) -> pa.Table:
    """Return each `label` in order, with its number of `images` and a typical `address`."""

    def iterate_segment_counts() -> Iterator[pa.Table]:
        offsets = row_reader.snapshot.segment_offsets[:-1]
        segment_arrays = row_reader.iterate_columns(range(len(offsets)), ["label"])
        for offset, (labels,) in zip(offsets.tolist(), segment_arrays, strict=True):
            values, counts = pc.value_counts(labels.drop_null()).flatten()
            addresses = pc.index_in(values, labels).to_numpy().astype(np.int64) + offset
            yield pa.table([values, counts, addresses], schema=_LABEL_COUNT)

    def merge_counts() -> pa.Table:
        totals = _LABEL_COUNT.empty_table()
        for tables in batched(iterate_segment_counts(), _SEGMENTS_PER_MERGE):
            rows = pa.concat_tables([totals, *tables]).sort_by([("images", "descending")])
            groups = rows.group_by("label", use_threads=False)
            totals = groups.aggregate([("images", "sum"), ("address", "first")])
            totals = totals.rename_columns(_LABEL_COUNT.names)
        return totals.sort_by("label")

    return row_reader.cache.get("label counts", merge_counts)


def list_clusters(row_reader: RowReader, offset: int, k: int) -> tuple[Ints, Ints]:
    """Return a page of the non-empty clusters, largest first, and a central row of each."""
    snapshot = row_reader.snapshot
    sizes = snapshot.cluster_sizes
    clusters = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)][offset : offset + k]
    indices = [snapshot.segment_indices_by_cluster[cluster][0] for cluster in clusters]
    matrices = row_reader.iterate_columns(indices, ["vector"])
    row_indices = [
        np.square(matrix - snapshot.model.centroids[cluster]).sum(axis=1).argmin()
        for cluster, (matrix,) in zip(clusters, matrices, strict=True)
    ]
    return clusters, snapshot.segment_offsets[indices] + np.array(row_indices, np.int64)
