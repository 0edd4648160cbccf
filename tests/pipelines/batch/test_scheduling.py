from collections import Counter
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from cbir.pipelines.batch import scheduling
from cbir.pipelines.batch.locality import order_clusters
from cbir.pipelines.batch.scheduling import ClusterLoads, plan_tasks
from cbir.store.snapshot import Segment

ROW_BYTES = 1000


def create_plan(segments, cluster_lists, core_count, group_count=1):
    """Return a block that probes `cluster_lists`, its scan plan and its groups."""
    rng, cluster_count = np.random.default_rng(0), segments[-1].cluster + 1
    snapshot = SimpleNamespace(
        segments=segments,
        manifest=SimpleNamespace(cluster_count=cluster_count),
        model=SimpleNamespace(centroids=rng.random((cluster_count, 3), np.float32)),
    )
    block = pa.table(
        {
            "name": range(len(cluster_lists)),
            "key": rng.integers(0, 2**63, len(cluster_lists)),
            "nearest_cluster": [clusters[0] if clusters else 0 for clusters in cluster_lists],
            "clusters": pa.array(cluster_lists, pa.list_(pa.int32())),
        }
    )
    loads = ClusterLoads.from_blocks([block], cluster_count)
    return block, *plan_tasks(snapshot, loads, ROW_BYTES, core_count, group_count)


@pytest.mark.parametrize("seed", range(8))
def test_each_probed_segment_is_scanned_once_for_each_query_within_the_size_limit(seed):
    rng = np.random.default_rng(seed)
    segments = [
        Segment(cluster, int(rng.integers(1, 100_000)))
        for cluster in range(30)
        for _ in range(rng.choice([1, 1, 2, 12]))
    ]
    cluster_lists = [rng.permutation(25)[: rng.integers(0, 6)].tolist() for _ in range(300)]
    cluster_lists += [[3]] * (seed % 2 * 20_000)
    block, plan, _ = create_plan(segments, cluster_lists, core_count=1 + 3 * seed)
    scans = Counter()
    for task_index, queries in plan.split_block(block):
        assert queries == plan.select_task(block, task_index)
        shard = plan.shards[plan.get_shard_index(task_index)].tolist()
        assert sum(segments[i].row_count for i in shard) * ROW_BYTES < 1.6 * scheduling.SHARD_BYTES
        for name, clusters in zip(
            *queries.select(["name", "clusters"]).to_pydict().values(), strict=True
        ):
            scans.update((name, i) for i in shard if segments[i].cluster in clusters)
    expected = [
        (name, index)
        for index, segment in enumerate(segments)
        for name, clusters in enumerate(cluster_lists)
        if segment.cluster in clusters
    ]
    assert scans == Counter(expected)


def test_hot_cluster_is_split_by_queries_and_every_other_is_read_once():
    segments = [Segment(cluster, 100) for cluster in range(32)]
    cluster_lists = [[3]] * 100_000 + [[cluster] for cluster in range(32)]
    block, plan, groups = create_plan(segments, cluster_lists, core_count=4, group_count=10)
    shards = [plan.shards[plan.get_shard_index(index)] for index in range(plan.task_count)]
    assert Counter(np.concatenate(shards).tolist()) == dict.fromkeys(range(32), 1) | {3: 4}
    assert max(len(queries) for _, queries in plan.split_block(block)) < 26_000
    assert [round(len(queries), -3) for _, queries in groups.split_block(block)] == [10_000] * 10


def test_clusters_of_one_blob_are_adjacent():
    rng = np.random.default_rng(0)
    blob_indices = rng.permutation(np.arange(64) % 4)
    centres = np.array([[0, 0], [0, 30], [100, 0], [100, 30]])
    centroids = rng.normal(centres[blob_indices]).astype(np.float32)
    order = order_clusters(centroids, np.ones(64))
    assert sorted(order) == list(range(64))
    assert np.count_nonzero(np.diff(blob_indices[order])) == 3
