"""Merge the candidates that the scanning tasks found for one group of queries.

In a message, candidates are a table of the query's `name`, and lists of `addresses` and
`distances`. A query has a row from each shard that it probes.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbir.arrays import to_contiguous
from cbir.knn.candidates import Candidates, select_top_candidates
from cbir.pipelines.batch.messages import Message
from cbir.pipelines.batch.prefetching import PrefetchedRows, find_distinct
from cbir.pipelines.operations import Column

MAX_BUFFERED_CANDIDATES = 2_000_000


def encode_candidates(names: Column, candidates: Candidates) -> pa.Table:
    arrays = candidates.addresses, candidates.distances
    lists = (pa.ListArray.from_arrays(candidates.offsets, array) for array in arrays)
    return pa.table([names, *lists], ["name", "addresses", "distances"])


def decode_candidates(table: pa.Table) -> Candidates:
    counts = pc.list_value_length(table["addresses"]).to_numpy()
    arrays = (pc.list_flatten(table[name]).to_numpy() for name in ("addresses", "distances"))
    return Candidates(np.append(0, counts.cumsum(dtype=np.int64)), *arrays)


@dataclass
class GroupInputs:
    """The tables of the messages to one group."""

    group_index: int = 0
    queries: list[pa.Table] = field(default_factory=list)
    candidates: list[pa.Table] = field(default_factory=list)
    rows: list[pa.Table] = field(default_factory=list)

    @classmethod
    def receive(cls, messages: Iterable[Message], candidate_count: int) -> GroupInputs:
        """Collect `messages`, and discard the worse candidates whenever too many are buffered.

        Rows arrive with their candidates, unless those are merged already and in one message.
        """
        inputs, buffered_count = cls(), 0
        for message in messages:
            inputs.group_index = message.group_index
            if message.queries:
                inputs.queries.append(message.queries)
            if message.rows:
                inputs.rows.append(message.rows)
            if message.candidates:
                inputs.candidates.append(message.candidates)
                buffered_count += len(pc.list_flatten(message.candidates["addresses"]))
            if buffered_count > MAX_BUFFERED_CANDIDATES and len(inputs.candidates) > 1:
                inputs._compact_candidates(candidate_count)
                buffered_count = 0
        return inputs

    def merge_candidates(self, candidate_count: int) -> tuple[pa.Array, Candidates]:
        """Return the distinct names of the queries, and the best candidates of each."""
        table = pa.concat_tables(self.candidates)
        names, unmerged = to_contiguous(table["name"]).dictionary_encode(), decode_candidates(table)
        query_indices = names.indices.to_numpy().astype(np.int64).repeat(np.diff(unmerged.offsets))
        return names.dictionary, select_top_candidates(
            query_indices,
            unmerged.addresses,
            unmerged.distances,
            len(names.dictionary),
            candidate_count,
        )

    def _compact_candidates(self, candidate_count: int) -> None:
        names, candidates = self.merge_candidates(candidate_count)
        self.candidates = [encode_candidates(names, candidates)]
        if self.rows:
            self.rows = [PrefetchedRows(self.rows).take_rows(find_distinct(candidates.addresses))]
