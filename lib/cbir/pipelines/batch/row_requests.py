"""The two steps that fetch the vectors for diffusion from a large index.

Otherwise every group of queries would read most of its segments.
"""

import pyarrow as pa

from cbir.arrays import iterate_runs
from cbir.executors.base import Dataset, Executor, Tables
from cbir.pipelines.batch import scheduling
from cbir.pipelines.batch.blocks import (
    BLOCK_BYTES,
)
from cbir.pipelines.batch.merging import GroupInputs, encode_candidates
from cbir.pipelines.batch.messages import MESSAGE, Message, decode_messages, encode_message
from cbir.pipelines.batch.prefetching import (
    NAME_COLUMNS,
    find_distinct,
    get_prefetched_row_bytes,
    read_rows,
)
from cbir.pipelines.batch.searchers import ShardReader
from cbir.pipelines.operations import choose_partition_count
from cbir.search.searcher import Searcher


def fetch_candidate_rows(
    executor: Executor, searcher: Searcher, messages: Dataset, group_count: int
) -> Dataset:
    """Merge the candidates of each group, and add their rows, reading each segment once."""
    snapshot, candidate_count = searcher.snapshot, searcher.candidate_count
    image_count, row_bytes = snapshot.manifest.image_count, get_prefetched_row_bytes(searcher)
    rows_per_reader = max(scheduling.SHARD_BYTES // row_bytes, 1)
    reader_count = choose_partition_count(executor, image_count, rows_per_reader)

    def request_rows(tables: Tables) -> Tables:
        inputs = GroupInputs.receive(decode_messages(tables), candidate_count)
        if not inputs.candidates:
            return
        names, candidates = inputs.merge_candidates(candidate_count)
        table = encode_candidates(names, candidates)
        yield encode_message(Message(inputs.group_index, candidates=table))
        addresses = find_distinct(candidates.addresses)
        segment_offsets = snapshot.segment_offsets[snapshot.get_segment_indices(addresses)]
        readers = segment_offsets * reader_count // image_count
        for start, stop in iterate_runs(readers):
            request = pa.table({"address": addresses[start:stop]})
            yield encode_message(Message(inputs.group_index, request=request), int(readers[start]))

    def answer_requests(tables: Tables) -> Tables:
        reader = ShardReader(snapshot, [*NAME_COLUMNS, "vector"])
        for message in decode_messages(tables):
            if message.request is None:
                yield encode_message(message)
                continue
            for batch in message.request.to_batches(BLOCK_BYTES // row_bytes):
                rows = read_rows(reader, batch["address"].to_numpy(), with_vectors=True)
                yield encode_message(Message(message.group_index, rows=rows))

    for task_count, function in ((group_count, request_rows), (reader_count, answer_requests)):
        messages = executor.repartition(messages, "task", task_count)
        messages = executor.map_partitions(messages, function, MESSAGE)
    return messages
