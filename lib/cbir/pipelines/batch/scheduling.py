"""Divide the scan and the ranking of a job's queries among tasks.

A *shard* is a set of segments of neighbouring clusters, which one task holds in memory and scans.
A *group* is a set of queries with neighbouring nearest clusters, which one task ranks. Both depend
only on a query's own row, so a retried task agrees with the others in any order of its input.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cbir.arrays import Doubles, Ints, iterate_runs
from cbir.knn.routing import Routes
from cbir.pipelines.batch.blocks import decode_routes, select_probes
from cbir.pipelines.batch.locality import order_clusters
from cbir.store.snapshot import Snapshot

SHARD_BYTES = 384 << 20  # the limit on the mean of the shards

_MAX_SHARD_RATIO = 1.25  # of the largest shard's size to `SHARD_BYTES`
# In comparisons of one query with one row: reading a row, and starting one query on one segment.
_READ_COST = 2000
_PROBE_COST = 150


class ClusterLoads(NamedTuple):
    """The number of queries for each cluster."""

    probe_counts: Ints  # that probe it
    nearest_counts: Ints  # whose nearest cluster it is

    @classmethod
    def from_blocks(cls, blocks: Iterable[pa.Table], cluster_count: int) -> ClusterLoads:
        probe_counts, nearest_counts = np.zeros((2, cluster_count), np.int64)
        for block in blocks:
            for lists in block["clusters"].chunks:
                probe_counts += np.bincount(lists.flatten().to_numpy(), minlength=cluster_count)
            nearest_counts += np.bincount(block["nearest_cluster"], minlength=cluster_count)
        return cls(probe_counts, nearest_counts)


@dataclass(frozen=True)
class QueryGroups:
    """Cuts the queries, in the order of their nearest clusters, into groups of about equal size."""

    group_count: int
    query_count: int
    first_positions: Ints  # per cluster
    nearest_counts: Ints  # per cluster

    def get_positions(self, block: pa.Table) -> Ints:
        """Return each query's approximate position in that order."""
        clusters, keys = block["nearest_cluster"].to_numpy(), block["key"].to_numpy()
        offsets = keys % np.maximum(self.nearest_counts[clusters], 1)
        return np.asarray((self.first_positions[clusters] + offsets) % self.query_count)

    def get_group_indices(self, block: pa.Table) -> Ints:
        return self.get_positions(block) * self.group_count // self.query_count

    def split_block(self, block: pa.Table) -> Iterator[tuple[int, pa.Table]]:
        """Yield each group index of `block` with its queries."""
        group_indices = self.get_group_indices(block)
        block = block.combine_chunks()
        for group_index, indices in _group_indices_by_key(group_indices):
            yield group_index, block.take(indices)


@dataclass(frozen=True)
class ScanPlan:
    """Each shard has one task. A hot shard has several replicas, which share its queries by key."""

    shards: list[Ints]  # segment indices
    task_offsets: Ints  # the first task of each shard, then the number of tasks
    first_shards: Ints  # per cluster, the first of the consecutive shards that have its segments
    shard_counts: Ints  # per cluster

    @property
    def task_count(self) -> int:
        return int(self.task_offsets[-1])

    def get_shard_index(self, task_index: int) -> int:
        return int(np.searchsorted(self.task_offsets, task_index, side="right")) - 1

    def select_task(self, block: pa.Table, task_index: int) -> pa.Table:
        """Return the table that `split_block` yields for `task_index`, or an empty one."""
        shard_index = self.get_shard_index(task_index)
        first_task, stop_task = self.task_offsets[shard_index : shard_index + 2]
        if (replica_count := stop_task - first_task) > 1:
            block = block.filter(block["key"].to_numpy() % replica_count == task_index - first_task)
        is_in_shard = self.first_shards <= shard_index
        is_in_shard &= shard_index < self.first_shards + self.shard_counts
        query_indices, clusters = decode_routes(block)
        indices = np.flatnonzero(is_in_shard[clusters])
        return select_probes(block, Routes(query_indices[indices], clusters[indices]))

    def split_block(self, block: pa.Table) -> Iterator[tuple[int, pa.Table]]:
        """Yield each task that `block` needs, with the queries and the probes for that task."""
        block = block.combine_chunks()
        query_indices, clusters = decode_routes(block)
        shard_indices, counts = self.first_shards[clusters], self.shard_counts[clusters]
        if (counts != 1).any():
            query_indices, clusters = query_indices.repeat(counts), clusters.repeat(counts)
            shard_indices = expand_ranges(shard_indices, counts)
        task_indices = self.task_offsets[shard_indices]
        if self.task_count > len(self.shards):
            replica_counts = np.diff(self.task_offsets)[shard_indices]
            task_indices += block["key"].to_numpy()[query_indices] % replica_counts
        for task_index, indices in _group_indices_by_key(task_indices):
            routes = Routes(query_indices[indices], clusters[indices])
            yield task_index, select_probes(block, routes)


def plan_tasks(
    snapshot: Snapshot, loads: ClusterLoads, row_bytes: int, core_count: int, group_count: int
) -> tuple[ScanPlan, QueryGroups]:
    """Plan scans of about equal cost. `row_bytes` is the memory that a row of a shard takes."""
    cluster_count = snapshot.manifest.cluster_count
    clusters, row_counts = np.array(snapshot.segments, np.int64).reshape(-1, 2).T
    query_counts = loads.probe_counts[clusters]
    scan_costs = np.multiply(row_counts + _PROBE_COST, query_counts, dtype=np.float64)
    costs = scan_costs + _READ_COST * row_counts * (query_counts > 0)
    cluster_costs = np.bincount(clusters, costs, cluster_count).astype(np.float64)
    cluster_order = order_clusters(snapshot.model.centroids, cluster_costs + 1)
    cluster_ranks = np.argsort(cluster_order)

    order = np.argsort(cluster_ranks[clusters], kind="stable")
    order = order[query_counts[order] > 0]
    shards: list[Ints] = []
    replica_counts = []
    first_shards, shard_counts = np.zeros((2, cluster_count), np.int64)
    for positions, replica_count in _cut_shards(
        costs[order], scan_costs[order], row_counts[order] * row_bytes, core_count
    ):
        shard_clusters = np.unique(clusters[order[positions]])
        first_shards[shard_clusters[shard_counts[shard_clusters] == 0]] = len(shards)
        shard_counts[shard_clusters] += 1
        shards.append(np.sort(order[positions]))
        replica_counts.append(replica_count)

    counts = loads.nearest_counts
    first_positions = counts[cluster_order].cumsum()[cluster_ranks] - counts
    return (
        ScanPlan(shards, np.cumsum([0, *replica_counts]), first_shards, shard_counts),
        QueryGroups(group_count, int(counts.sum()), first_positions, counts),
    )


def _cut_shards(
    costs: Doubles, scan_costs: Doubles, byte_counts: Ints, core_count: int
) -> Iterator[tuple[Ints, int]]:
    """Cut a sequence of segments. Yield the positions of each shard, and its replica count."""
    if not len(costs):
        return
    mean_cost = costs.sum() / (core_count * -(-byte_counts.sum() // (core_count * SHARD_BYTES)))
    keys = (costs.cumsum() - costs / 2) // mean_cost
    is_hot = scan_costs > mean_cost
    keys[is_hot] = -1 - np.flatnonzero(is_hot)  # a shard of its own
    for start, stop in iterate_runs(keys):
        sizes = byte_counts[start:stop]
        part_count = np.ceil(sizes.sum() / (_MAX_SHARD_RATIO * SHARD_BYTES))
        parts = (sizes.cumsum() - sizes / 2) * part_count // sizes.sum()
        replica_count = int(np.ceil(scan_costs[start] / mean_cost))
        for part_start, part_stop in iterate_runs(parts):
            yield np.arange(start + part_start, start + part_stop), replica_count


def expand_ranges(starts: Ints, counts: Ints) -> Ints:
    """Return the concatenation of `range(start, start + count)` for each start and count."""
    return np.arange(counts.sum()) + (starts - counts.cumsum() + counts).repeat(counts)


def _group_indices_by_key(keys: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each distinct value of `keys`, which are not negative, with its ascending indices."""
    # NumPy radix-sorts types of up to 16 bits.
    order = np.argsort(keys.astype(np.min_scalar_type(keys.max(initial=0))), kind="stable")
    for start, stop in iterate_runs(keys[order]):
        yield int(keys[order[start]]), order[start:stop]
