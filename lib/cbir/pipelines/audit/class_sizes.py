"""The number of distinct images that have each label, in bounded memory.

Labels are counted by hash bucket, because every image may have a label of its own. A collision
makes a class seem larger than it is.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cbir.arrays import Ints, to_contiguous
from cbir.executors.base import Executor, Tables, group_tables
from cbir.pipelines.audit.queries import map_matching_rows
from cbir.pipelines.batch.blocks import BLOCK_BYTES
from cbir.pipelines.operations import aggregate_rows
from cbir.search.searcher import Searcher
from cbir.store.hashing import compute_ids

BUCKET_COUNT = 1 << 22

_BUCKET = pa.schema([("bucket", pa.int32())])


class ClassSizes(NamedTuple):
    buckets: Ints  # ascending; the last is `BUCKET_COUNT`, so that every search ends at an entry
    counts: Ints

    def get_sizes(self, labels: pa.Array) -> Ints:
        """Return the number of images for each of `labels`, none of which is null."""
        buckets = _compute_buckets(labels)
        indices = np.searchsorted(self.buckets, buckets)
        return np.where(self.buckets[indices] == buckets, self.counts[indices], 0)


def count_class_sizes(executor: Executor, searcher: Searcher) -> ClassSizes:
    """Count the rows that `searcher` can return."""

    def hash_labels(tables: Tables) -> Tables:
        for table in group_tables(tables, BLOCK_BYTES):
            labels = to_contiguous(table["label"].drop_null()).dictionary_encode()
            buckets = _compute_buckets(labels.dictionary)[labels.indices.to_numpy()]
            yield pa.table({"bucket": buckets})

    rows = map_matching_rows(
        executor, searcher.snapshot, searcher.options, ["label"], hash_labels, _BUCKET
    )
    is_large = searcher.snapshot.manifest.image_count > BUCKET_COUNT
    totals = aggregate_rows(executor, rows, ["bucket"], merge_in_task=is_large).sort_by("bucket")
    return ClassSizes(
        np.append(totals["bucket"].to_numpy(), BUCKET_COUNT),
        np.append(totals["count"].to_numpy(), 0),
    )


def _compute_buckets(labels: pa.Array) -> Ints:
    return compute_ids(labels) % BUCKET_COUNT
