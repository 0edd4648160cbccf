"""A job's queries with their keypoints, in blocks that stay together through the shuffles."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any

import numpy as np
import pyarrow as pa

from cbir.arrays import Ints
from cbir.config import SearchOptions
from cbir.executors.base import Dataset, Executor, Tables, pad_columns
from cbir.matching.keypoints.features import QUERY_DECODE_SIZE, ImageKeypoints, extract_keypoints
from cbir.pipelines.batch.messages import deserialize_tables, serialize_table
from cbir.pipelines.batch.queries import distribute_query_files, list_skipped_queries
from cbir.pipelines.batch.routed import SKIPPED_QUERY
from cbir.pipelines.batch.searchers import create_searcher
from cbir.pipelines.containers import iterate_query_records
from cbir.pipelines.decoding import decode_records
from cbir.pipelines.inputs import ImageSource
from cbir.pipelines.job import Job
from cbir.pipelines.listing import Listing
from cbir.pipelines.operations import set_columns
from cbir.pipelines.snapshot_tables import map_image_column
from cbir.search.matcher import QUERIES_PER_BLOCK, Matcher
from cbir.store import schema
from cbir.store.hashing import compute_ids

QUERY = pa.schema(
    [
        *map(schema.VECTOR_ROW.field, ("path", "file_size", "hash", "width", "height")),
        ("address", pa.int64()),  # of a query that is an indexed image
        schema.MEMBERS.field("locator"),
        ("keypoints", pa.binary()),
    ]
)
# A row is a block, with an IPC stream of `QUERY` rows, or else a query that could not be read.
BLOCK = pa.schema(
    [("queries", pa.binary()), ("block", pa.int64()), ("query_count", pa.int64()), *SKIPPED_QUERY]
)


@dataclass(frozen=True)
class QueryBlocks:
    rows: Dataset  # `BLOCK`
    block_ids: list[int]
    query_count: int
    skipped: pa.Table  # `SKIPPED_QUERY`

    @classmethod
    def from_dataset(cls, executor: Executor, rows: Dataset) -> QueryBlocks:
        rows = executor.materialize(rows)
        summary = executor.collect(executor.select_columns(rows, BLOCK.names[1:]))
        blocks = summary.filter(summary["block"].is_valid())
        skipped = summary.select(SKIPPED_QUERY.names).drop_null()
        return cls(
            rows, blocks["block"].to_pylist(), sum(blocks["query_count"].to_pylist()), skipped
        )


def extract_query_blocks(job: Job, source: ImageSource, listing: Listing) -> QueryBlocks:
    executor, directory = job.executor, source.directory
    with job.track_stage("describe", "Describing queries", listing.known_image_count) as counter:

        def extract_queries(
            tables: Tables, failures: list[dict[str, Any]]
        ) -> Iterator[dict[str, Any]]:
            for record, image in decode_records(
                directory, iterate_query_records(directory, tables), QUERY_DECODE_SIZE
            ):
                counter.add(1)
                if image:
                    record.keypoints = extract_keypoints(image, is_query=True).to_bytes()
                    yield record.to_dict()
                else:
                    failures.append(record.to_dict())

        def extract_partition(tables: Tables) -> Tables:
            failures: list[dict[str, Any]] = []
            yield from encode_blocks(extract_queries(tables, failures))
            yield pa.Table.from_pylist(failures, BLOCK)

        files = distribute_query_files(executor, source, listing)
        blocks = QueryBlocks.from_dataset(
            executor, executor.map_partitions(files, extract_partition, BLOCK)
        )
    return replace(blocks, skipped=list_skipped_queries(executor, listing, blocks.skipped))


def read_stored_blocks(executor: Executor, matcher: Matcher, task_count: int) -> QueryBlocks:
    """Return the indexed images that meet the conditions of `matcher` as queries."""
    snapshot, where = matcher.snapshot, matcher.where
    columns = pa.schema(map(schema.VECTOR_ROW.field, ("path", "hash", "part", "row")))

    def read_segments(segment_indices: Ints) -> Tables:
        searcher = create_searcher(snapshot, SearchOptions(where=where))
        for index in segment_indices.tolist():
            row_indices = searcher.partition_loader.get_matching_rows(index)
            rows = snapshot.read_segment(index, columns.names).take(row_indices)
            yield set_columns(rows, address=snapshot.segment_offsets[index] + row_indices)

    def encode_batch(rows: pa.Table, keypoints: pa.Array) -> Tables:
        return encode_blocks(set_columns(rows, keypoints=keypoints).to_pylist())

    items = np.array_split(np.arange(len(snapshot.segments)), task_count)
    rows = executor.map_items(items, read_segments, columns.append(QUERY.field("address")))
    blocks = map_image_column(
        executor, snapshot.directory, rows, task_count, "keypoints", encode_batch, BLOCK
    )
    return QueryBlocks.from_dataset(executor, blocks)


def encode_blocks(queries: Iterable[dict[str, Any]]) -> Tables:
    """Group `QUERY` rows, whose paths are distinct. A block's id is the hash of its first path."""
    for rows in batched(queries, QUERIES_PER_BLOCK):
        table = pa.Table.from_pylist(list(rows), QUERY)
        columns = [serialize_table(table), compute_ids(table["path"][:1]), [len(table)]]
        yield pad_columns(pa.table(columns, BLOCK.names[:3]), BLOCK)


def decode_blocks(rows: pa.Table) -> Iterator[tuple[int, pa.Table, list[ImageKeypoints]]]:
    """Yield the id, the `QUERY` rows and the keypoints of each block in `rows`."""
    for block_id, table in zip(
        rows["block"].to_pylist(), deserialize_tables(rows["queries"]), strict=True
    ):
        if table is not None:
            yield (
                block_id,
                table,
                list(map(ImageKeypoints.from_bytes, table["keypoints"].to_pylist())),
            )
