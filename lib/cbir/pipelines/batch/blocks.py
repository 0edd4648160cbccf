"""Routed queries as Arrow tables, called blocks.

A block has a row per query, with these columns:

- those of `RECORD` that its source has, and always `name`, which is unique in a job;
- `key`, a hash of `name`;
- `vector`, and `descriptors` and `thumbnail` if they are needed, as bytes;
- `nearest_cluster`, and `clusters`, the list of those to probe, the nearest first.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbir.arrays import Pixels, bytes_to_matrix, matrix_to_bytes, to_contiguous
from cbir.executors.base import Tables, group_tables, pad_columns
from cbir.images.decode import THUMBNAIL_SIDE
from cbir.knn.routing import Routes
from cbir.pipelines.batch.messages import deserialize_tables, serialize_table
from cbir.pipelines.operations import Column, set_columns
from cbir.search.searcher import Queries, Searcher
from cbir.store import schema
from cbir.store.hashing import compute_ids

BLOCK_BYTES = 8 << 20

# What is known of a query besides its vector. One that could not be read has a `reason`.
RECORD = pa.schema(
    [
        ("name", pa.string()),
        ("reason", pa.string()),
        *map(schema.VECTOR_ROW.field, ("file_size", "hash", "width", "height", "camera")),
        ("thumbnail", pa.binary()),
        schema.MEMBERS.field("locator"),
    ]
)
# A row is a block with its size, or the `name` and `reason` of an unreadable query. A block is
# serialized in two parts, so that steps that need only `_HEADER_COLUMNS` read a fraction of it.
ROUTED = pa.schema(
    [
        ("header", pa.binary()),
        ("body", pa.binary()),
        ("query_count", pa.int64()),
        ("byte_count", pa.int64()),
        ("name", pa.string()),
        ("reason", pa.string()),
    ]
)

_HEADER_COLUMNS = ["name", "nearest_cluster", "clusters"]


def route_queries(searcher: Searcher, records: pa.Table, queries: Queries) -> Tables:
    """Yield `queries` as blocks that have the columns of `records`."""
    cluster_type = np.min_scalar_type(searcher.snapshot.manifest.cluster_count)
    for span, routes in searcher.iterate_routes(queries) if queries else ():
        batch = queries[span]
        offsets = np.searchsorted(routes.query_indices, np.arange(len(batch) + 1))
        clusters = routes.clusters.astype(cluster_type)
        nearest_clusters, has_probes = np.zeros(len(batch), np.int32), np.diff(offsets) > 0
        nearest_clusters[has_probes] = clusters[offsets[:-1][has_probes]]
        arrays = {
            "vector": batch.vectors,
            "descriptors": batch.descriptors,
            "thumbnail": batch.thumbnails,
        }
        yield set_columns(
            records[span],
            key=compute_ids(records["name"][span]),
            nearest_cluster=nearest_clusters,
            clusters=pa.ListArray.from_arrays(offsets, clusters),
            **{name: matrix_to_bytes(array) for name, array in arrays.items() if array is not None},
        )


def encode_blocks(blocks: Tables) -> Tables:
    """Merge `blocks` up to `BLOCK_BYTES`, and yield them as `ROUTED` rows."""
    for block in group_tables(blocks, BLOCK_BYTES):
        header = serialize_table(block.select(_HEADER_COLUMNS))
        body = serialize_table(block.drop_columns(_HEADER_COLUMNS))
        sizes = {"query_count": [len(block)], "byte_count": [header.nbytes + body.nbytes]}
        yield pad_columns(pa.table({"header": header, "body": body} | sizes), ROUTED)


def decode_blocks(tables: Iterable[pa.Table]) -> Tables:
    """Yield the blocks in `tables`, which have only `header`, or only `header` and `body`."""
    for table in tables:
        for parts in zip(*map(deserialize_tables, table.columns), strict=True):
            if columns := {n: part[n] for part in filter(None, parts) for n in part.column_names}:
                yield pa.table(columns)


def decode_queries(block: pa.Table) -> Queries:
    """Return the queries of `block`, without thumbnails."""
    has_descriptors = "descriptors" in block.column_names
    descriptors = bytes_to_matrix(block["descriptors"]) if has_descriptors else None
    return Queries(bytes_to_matrix(block["vector"]), descriptors)


def decode_thumbnails(column: Column) -> Pixels:
    pixels = np.asarray(bytes_to_matrix(column, np.uint8))
    return pixels.reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3)


def decode_routes(block: pa.Table) -> Routes:
    lists = to_contiguous(block["clusters"])
    query_indices = np.arange(len(block)).repeat(pc.list_value_length(lists).to_numpy())
    return Routes(query_indices, lists.flatten().to_numpy().astype(np.int64))


def select_probes(block: pa.Table, routes: Routes) -> pa.Table:
    """Return the queries of `block` that occur in `routes`, with only those probes."""
    starts = np.flatnonzero(np.diff(routes.query_indices, prepend=-1))
    offsets = np.append(starts, len(routes.clusters))
    clusters = pa.ListArray.from_arrays(offsets, routes.clusters).cast(block["clusters"].type)
    rows = block.drop_columns("clusters").take(routes.query_indices[starts])
    return rows.append_column("clusters", clusters)
