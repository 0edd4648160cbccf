"""The functions that the tasks of a search run, and what they share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from cbir.config import SearchOptions
from cbir.executors.base import Counter, Handle, Tables
from cbir.pipelines.batch.blocks import (
    decode_blocks,
    decode_queries,
    decode_thumbnails,
)
from cbir.pipelines.batch.merging import GroupInputs
from cbir.pipelines.batch.messages import Message, decode_messages, encode_message
from cbir.pipelines.batch.prefetching import (
    PrefetchedRowReader,
    PrefetchedRows,
)
from cbir.pipelines.batch.scanning import scan_shard, select_scan_columns
from cbir.pipelines.batch.scheduling import QueryGroups, ScanPlan
from cbir.pipelines.batch.searchers import TASK_CACHE_BYTES, create_searcher
from cbir.search.hits import Hits
from cbir.search.searcher import Searcher
from cbir.store.snapshot import Snapshot

type HitConverter = Callable[[Searcher, Hits, pa.Table], pa.Table]


class SearchPlan(NamedTuple):
    scans: ScanPlan
    groups: QueryGroups
    rows: list[pa.Table]  # the routed queries, unless they are shuffled


@dataclass(frozen=True)
class SearchTasks:
    """`counter` receives half of each query during its scan, and the rest once it is ranked."""

    snapshot: Snapshot
    options: SearchOptions
    plan: Handle[SearchPlan]
    counter: Counter | None
    queries_per_probe: float

    def send_to_shards(self, routed: Tables) -> Tables:
        for block in map(select_scan_columns, decode_blocks(routed)):
            for task_index, queries in self.plan.value.scans.split_block(block):
                yield encode_message(Message(queries=queries), task_index)

    def send_to_groups(self, routed: Tables) -> Tables:
        for block in map(_select_rank_columns, decode_blocks(routed)):
            for group_index, queries in self.plan.value.groups.split_block(block):
                yield encode_message(Message(group_index, queries))

    def scan_broadcast(self, task_index: int) -> Tables:
        scans, _, rows = self.plan.value
        blocks = map(select_scan_columns, decode_blocks(rows))
        selected = (scans.select_task(block, task_index) for block in blocks)
        return self._scan_blocks(task_index, filter(len, selected))

    def scan_shuffled(self, messages: Tables) -> Tables:
        if first := next(messages, None):
            blocks = (message.queries for message in decode_messages(chain([first], messages)))
            yield from self._scan_blocks(first["task"][0].as_py(), blocks)

    def rank_group(self, convert_hits: HitConverter, messages: Tables) -> Tables:
        searcher = create_searcher(self.snapshot, self.options)
        inputs = GroupInputs.receive(decode_messages(messages), searcher.candidate_count)
        if not inputs.candidates:
            return
        _, groups, rows = self.plan.value
        for block in map(_select_rank_columns, decode_blocks(rows)):
            inputs.queries.append(
                block.filter(groups.get_group_indices(block) == inputs.group_index)
            )
        searcher, hits, block = _rank_candidates(searcher, inputs)
        yield convert_hits(searcher, hits, block)
        self._report_progress(len(block))

    def _scan_blocks(self, task_index: int, blocks: Tables) -> Tables:
        scans, groups, _ = self.plan.value
        return scan_shard(
            create_searcher(self.snapshot, self.options),
            scans.shards[scans.get_shard_index(task_index)],
            groups,
            blocks,
            lambda probe_count: self._report_progress(probe_count * self.queries_per_probe),
        )

    def _report_progress(self, query_count: float) -> None:
        if self.counter:
            self.counter.add(round(query_count / 2))


def _select_rank_columns(block: pa.Table) -> pa.Table:
    return block.drop_columns([n for n in ("clusters", "descriptors") if n in block.column_names])


def _rank_candidates(searcher: Searcher, inputs: GroupInputs) -> tuple[Searcher, Hits, pa.Table]:
    """Return a searcher that has the prefetched rows, the hits, and the queries that they index."""
    if inputs.rows and not searcher.head_searcher:  # which finds rows beyond the candidates
        reader = PrefetchedRowReader(
            searcher.snapshot, TASK_CACHE_BYTES, PrefetchedRows(inputs.rows)
        )
        searcher = Searcher(reader, searcher.options)
    names, candidates = inputs.merge_candidates(searcher.candidate_count)
    block = pa.concat_tables(inputs.queries)
    block = block.take(pc.index_in(names, block["name"]))
    queries = decode_queries(block)
    if searcher.reads_thumbnails:
        queries = replace(queries, thumbnails=decode_thumbnails(block["thumbnail"]))
    return searcher, searcher.rank(queries, candidates), block
