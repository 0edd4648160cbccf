"""K nearest neighbours for any number of routed queries, in a fixed number of distributed steps.

Each scanning task holds one shard of the index, and sends each group of queries its candidates.
Each ranking task merges those of one group. The queries reach both kinds of task by broadcast if
the driver holds them, and otherwise by shuffle.
"""

from functools import partial

import pyarrow as pa

from cbir.executors.base import Counter, Dataset, Executor, Handle
from cbir.pipelines.batch.messages import MESSAGE
from cbir.pipelines.batch.prefetching import (
    get_prefetched_row_bytes,
)
from cbir.pipelines.batch.routed import RoutedQueries
from cbir.pipelines.batch.row_requests import fetch_candidate_rows
from cbir.pipelines.batch.scanning import estimate_row_bytes
from cbir.pipelines.batch.scheduling import plan_tasks
from cbir.pipelines.batch.searchers import TASK_CACHE_BYTES
from cbir.pipelines.batch.tasks import HitConverter, SearchPlan, SearchTasks
from cbir.pipelines.operations import choose_partition_count
from cbir.search.searcher import Searcher

CANDIDATES_PER_GROUP = 500_000
# From an index of up to this size, each group reads the vectors of its candidates itself.
MAX_DIRECT_READ_BYTES = TASK_CACHE_BYTES

_MIN_QUERIES_PER_GROUP = 250


def search_routed(
    executor: Executor,
    searcher: Searcher,
    routed: RoutedQueries,
    convert_hits: HitConverter,
    schema: pa.Schema,
    counter: Counter | None = None,
) -> tuple[Dataset, Handle[SearchPlan]]:
    """Return the tables that `convert_hits` makes of each group's hits and block.

    Destroy the returned broadcast once the dataset will not be evaluated again.
    """
    snapshot, is_broadcast = searcher.snapshot, isinstance(routed.rows, pa.Table)
    loads = routed.count_loads(executor, snapshot.manifest.cluster_count)
    group_count = _choose_group_count(executor, searcher, routed)
    scans, groups = plan_tasks(
        snapshot, loads, estimate_row_bytes(searcher), executor.parallelism, group_count
    )
    plan = executor.broadcast(SearchPlan(scans, groups, [routed.rows] if is_broadcast else []))
    queries_per_probe = routed.query_count / max(int(loads.probe_counts @ scans.shard_counts), 1)
    tasks = SearchTasks(snapshot, searcher.options, plan, counter, queries_per_probe)

    if is_broadcast:
        messages = executor.map_items(range(scans.task_count), tasks.scan_broadcast, MESSAGE)
    else:
        messages = executor.map_partitions(routed.rows, tasks.send_to_shards, MESSAGE)
        messages = executor.repartition(messages, "task", max(scans.task_count, 1))
        messages = executor.map_partitions(messages, tasks.scan_shuffled, MESSAGE)
    index_bytes = snapshot.manifest.image_count * get_prefetched_row_bytes(searcher)
    if searcher.reads_candidate_vectors and index_bytes > MAX_DIRECT_READ_BYTES:
        messages = fetch_candidate_rows(executor, searcher, messages, group_count)
    if not is_broadcast:
        queries = executor.map_partitions(routed.rows, tasks.send_to_groups, MESSAGE)
        messages = executor.concatenate([messages, queries])
    messages = executor.repartition(messages, "task", group_count)
    return executor.map_partitions(messages, partial(tasks.rank_group, convert_hits), schema), plan


def _choose_group_count(executor: Executor, searcher: Searcher, routed: RoutedQueries) -> int:
    """Bound both the candidates of a group, and the bytes of their rows and of its queries."""
    query_count, candidate_count = max(routed.query_count, 1), searcher.candidate_count
    query_bytes = routed.byte_count // query_count
    query_bytes += candidate_count * get_prefetched_row_bytes(searcher)
    max_size = min(CANDIDATES_PER_GROUP // candidate_count, TASK_CACHE_BYTES // query_bytes)
    count = choose_partition_count(executor, query_count, max(max_size, 1), _MIN_QUERIES_PER_GROUP)
    return min(count, query_count)
