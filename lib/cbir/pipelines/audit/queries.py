"""The rows of an index as queries against that index."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa

from cbir.arrays import Ints, bytes_to_matrix, matrix_to_bytes
from cbir.config import SearchOptions
from cbir.executors.base import Dataset, Executor, Tables, group_tables
from cbir.pipelines.batch.blocks import BLOCK_BYTES, ROUTED, encode_blocks, route_queries
from cbir.pipelines.batch.routed import RoutedQueries
from cbir.pipelines.batch.searchers import count_matching_rows, create_searcher
from cbir.pipelines.operations import choose_partition_count, set_columns
from cbir.search.searcher import Queries, Searcher
from cbir.store.snapshot import Snapshot

RECORD_COLUMNS = ("label", "hash", "file_size", "part", "row")  # of a query, besides its `name`

_MAX_ROWS_PER_TASK = 200_000
_MIN_ROWS_PER_TASK = 2000


def map_matching_rows(
    executor: Executor,
    snapshot: Snapshot,
    options: SearchOptions,
    columns: Sequence[str],
    function: Callable[[Tables], Iterable[pa.Table]],
    schema: pa.Schema,
) -> Dataset:
    """Call `function` once per task, on `columns` of the rows that a search with `options` scans.

    `vector` is passed as bytes.
    """

    def read_segments(segment_indices: Ints) -> Tables:
        searcher, indices = create_searcher(snapshot, options), segment_indices.tolist()
        segment_arrays = searcher.row_reader.iterate_columns(indices, columns)
        for segment_index, arrays in zip(indices, segment_arrays, strict=True):
            arrays = [matrix_to_bytes(a) if isinstance(a, np.ndarray) else a for a in arrays]
            row_indices = searcher.partition_loader.get_matching_rows(segment_index)
            if len(row_indices):
                yield pa.table(arrays, columns).take(row_indices)

    task_count = choose_partition_count(
        executor, snapshot.manifest.image_count, _MAX_ROWS_PER_TASK, _MIN_ROWS_PER_TASK
    )
    items = np.array_split(np.arange(len(snapshot.segments)), task_count)
    return executor.map_items(items, lambda item: function(read_segments(item)), schema)


def route_indexed_rows(executor: Executor, searcher: Searcher) -> RoutedQueries:
    """Route every row that meets the conditions of `searcher`, including the copies."""
    snapshot, options = searcher.snapshot, searcher.options
    # A cluster of copies has few candidates, so a query near it has to probe more clusters.
    candidate_counts = count_matching_rows(executor, searcher)

    def route_rows(tables: Tables) -> Tables:
        searcher = create_searcher(snapshot, options, candidate_counts)
        for rows in group_tables(tables, BLOCK_BYTES):
            records = set_columns(rows.select(RECORD_COLUMNS), name=rows["path"])
            yield from route_queries(searcher, records, Queries(bytes_to_matrix(rows["vector"])))

    blocks = map_matching_rows(
        executor,
        snapshot,
        SearchOptions(where=options.where),
        ["path", "vector", *RECORD_COLUMNS],
        lambda tables: encode_blocks(route_rows(tables)),
        ROUTED,
    )
    return RoutedQueries.compute(executor, blocks)
