"""The task that scans one shard for every query that probes it."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbir.arrays import Ints, iterate_runs
from cbir.executors.base import Tables, group_tables
from cbir.pipelines.batch.blocks import decode_queries, decode_routes
from cbir.pipelines.batch.merging import encode_candidates
from cbir.pipelines.batch.messages import Message, encode_message
from cbir.pipelines.batch.prefetching import (
    NAME_BYTES,
    NAME_COLUMNS,
    PrefetchedRows,
    find_distinct,
    read_rows,
)
from cbir.pipelines.batch.scheduling import QueryGroups, expand_ranges
from cbir.pipelines.batch.searchers import create_shard_searcher
from cbir.search.searcher import Searcher

QUERY_BUFFER_BYTES = 64 << 20
MAX_BATCH_PROBES = 1_000_000

_ROW_OVERHEAD_BYTES = 40  # addresses, and the coefficients of the codes


def estimate_row_bytes(searcher: Searcher) -> int:
    """Return the memory for one row of a shard: its vector, its codes, and any modified copy."""
    snapshot = searcher.snapshot
    if searcher.reads_descriptors:
        vector_bytes = 5 * int(snapshot.extractor.non_negative_mask.sum())
    else:
        copy_bytes = 8 if searcher.metric.transform else 4 if searcher.conditions else 0
        vector_bytes = (5 + copy_bytes) * snapshot.manifest.dimension_count
    return vector_bytes + NAME_BYTES + _ROW_OVERHEAD_BYTES


def select_scan_columns(block: pa.Table) -> pa.Table:
    names = ("name", "key", "vector", "descriptors", "nearest_cluster", "clusters")
    return block.select([name for name in names if name in block.column_names])


def scan_shard(
    searcher: Searcher,
    segment_indices: Ints,
    groups: QueryGroups,
    blocks: Tables,
    count_probes: Callable[[int], None],
) -> Tables:
    """Yield `MESSAGE` rows with each group's candidates among the segments `segment_indices`.

    The candidates' paths and labels go with them, unless the re-ranker also needs their vectors.
    """
    sends_names = not searcher.reads_candidate_vectors
    shard_searcher = create_shard_searcher(
        searcher, segment_indices, NAME_COLUMNS if sends_names else ()
    )
    names = None
    for buffered in group_tables(blocks, QUERY_BUFFER_BYTES):
        if sends_names and names is None:
            offsets = searcher.snapshot.segment_offsets
            addresses = expand_ranges(offsets[segment_indices], np.diff(offsets)[segment_indices])
            rows = read_rows(shard_searcher.row_reader, addresses, with_vectors=False)
            names = PrefetchedRows([rows])
        # In this order, a batch probes few clusters and belongs to few groups.
        buffered = buffered.take(np.argsort(groups.get_positions(buffered)))
        for batch in _split_batches(buffered, searcher.query_batch_size):
            routes = decode_routes(batch)
            candidates = shard_searcher.scan(decode_queries(batch), routes)
            table = encode_candidates(batch["name"], candidates)
            group_indices = groups.get_group_indices(batch)
            for first, stop in iterate_runs(group_indices):
                message = Message(int(group_indices[first]), candidates=table[first:stop])
                if names:
                    span = slice(*candidates.offsets[[first, stop]])
                    rows = names.take_rows(find_distinct(candidates.addresses[span]))
                    message = message._replace(rows=rows)
                yield encode_message(message)
            count_probes(len(routes.clusters))


def _split_batches(block: pa.Table, max_query_count: int) -> Iterator[pa.Table]:
    """Yield slices of up to `max_query_count` queries, and about `MAX_BATCH_PROBES` probes."""
    probe_counts = pc.list_value_length(block["clusters"]).to_numpy()
    for start, stop in iterate_runs(probe_counts.cumsum(dtype=np.int64) // MAX_BATCH_PROBES):
        for first in range(start, stop, max_query_count):
            yield block[first : min(first + max_query_count, stop)]
