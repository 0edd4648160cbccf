"""Match blocks of queries in two shuffles, so that each posting is read by one task only.

A block's probes go to the tasks that hold their clusters. The votes come back to the task that
holds the block, which verifies the candidates.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cbir.executors.base import Dataset, Executor, Tables
from cbir.matching.keypoints.features import ImageKeypoints
from cbir.matching.keypoints.postings import PROBE, VOTE
from cbir.pipelines.batch.searchers import TASK_CACHE_BYTES
from cbir.pipelines.match.blocks import QueryBlocks, decode_blocks
from cbir.pipelines.operations import choose_partition_count, map_tables, set_columns
from cbir.pipelines.record_messages import RECORDS, decode_records_column, encode_by_task
from cbir.search.matcher import Matcher
from cbir.store.rows import RowReader
from cbir.store.snapshot import Snapshot

MAX_SHARD_BYTES = TASK_CACHE_BYTES // 2
QUERIES_PER_GROUP = 1500  # whose keypoints and votes one task holds

_MESSAGE = pa.schema([*RECORDS, ("block", pa.int64()), ("group", pa.int32())])

# Receives a block's `QUERY` rows, their keypoints and their votes.
type BlockVerifier = Callable[[Matcher, pa.Table, list[ImageKeypoints], NDArray[Any]], pa.Table]


def create_matcher(snapshot: Snapshot, k: int, where: str | tuple[str, ...]) -> Matcher:
    return Matcher(RowReader(snapshot, TASK_CACHE_BYTES), k, where)


def match_blocks(
    executor: Executor,
    matcher: Matcher,
    blocks: QueryBlocks,
    verify: BlockVerifier,
    schema: pa.Schema,
) -> Dataset:
    """Return the tables that `verify` gives for `blocks`."""
    arguments = matcher.snapshot, matcher.k, matcher.where
    shards = assign_shards(
        matcher.reader.cluster_bytes, len(matcher.centroids), executor.parallelism
    )
    group_count = choose_partition_count(executor, blocks.query_count, QUERIES_PER_GROUP, 100)
    handle = executor.broadcast((shards, np.sort(np.array(blocks.block_ids, np.int64))))

    def assign_groups(rows: pa.Table) -> pa.Table:
        rows = rows.filter(rows["block"].is_valid())
        return set_columns(
            rows, group=np.searchsorted(handle.value[1], rows["block"]) % group_count
        )

    def send_probes(tables: Tables) -> Tables:
        matcher = create_matcher(*arguments)
        for table in tables:
            for block_id, _, queries in decode_blocks(table):
                probes = matcher.route_block(queries)
                messages = encode_by_task(probes, handle.value[0][probes["cluster"]])
                yield assign_groups(set_columns(messages, block=pa.repeat(block_id, len(messages))))

    def scan_shard(tables: Tables) -> Tables:
        matcher = create_matcher(*arguments)
        matcher.reader.reads_whole_clusters = len(handle.value[1]) > 1
        for table in tables:
            for index in range(len(table)):
                message = table[index : index + 1]
                votes = matcher.scan_clusters(decode_records_column(message["records"], PROBE))
                yield set_columns(message, records=[votes.tobytes()])

    def verify_group(rows: pa.Table, messages: pa.Table) -> Tables:
        matcher = create_matcher(*arguments)
        for block_id, table, queries in decode_blocks(rows):
            # In the order of the shards, the votes are as one process would have them.
            block_messages = messages.filter(pc.equal(messages["block"], block_id)).sort_by("task")
            yield verify(
                matcher, table, queries, decode_records_column(block_messages["records"], VOTE)
            )

    row_schema = pa.schema(
        [*map(blocks.rows.schema.field, ("queries", "block")), _MESSAGE.field("group")]
    )
    rows = map_tables(executor, blocks.rows, assign_groups, row_schema)
    probes = executor.map_partitions(blocks.rows, send_probes, _MESSAGE)
    probes = executor.repartition(probes, "task", int(shards.max(initial=0)) + 1)
    votes = executor.map_partitions(probes, scan_shard, _MESSAGE)
    return executor.cogroup([rows, votes], "group", group_count, verify_group, schema)


def assign_shards(
    cluster_bytes: dict[int, int], cluster_count: int, parallelism: int
) -> NDArray[np.int32]:
    """Return each cluster's shard. Shards are runs of clusters, of about equal size."""
    sizes = np.array([cluster_bytes.get(cluster, 0) for cluster in range(cluster_count)], np.int64)
    total = max(int(sizes.sum()), 1)
    shard_count = -(-total // (MAX_SHARD_BYTES * parallelism)) * parallelism
    shards = np.minimum((sizes.cumsum() - sizes) * shard_count // total, shard_count - 1)
    return np.asarray(np.unique(shards, return_inverse=True)[1], np.int32)
