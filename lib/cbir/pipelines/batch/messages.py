"""What the tasks of a batch send each other. A row holds whole tables: a row per hit is slower."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cbir.arrays import bytes_to_matrix, matrix_to_bytes
from cbir.executors.base import Tables, pad_columns


class Message(NamedTuple):
    """Tables that concern the group of queries `group_index`."""

    group_index: int = 0
    queries: pa.Table | None = None  # see `blocks`
    candidates: pa.Table | None = None  # see `merging`
    request: pa.Table | None = None  # `address`, of rows to prefetch
    rows: pa.Table | None = None  # see `prefetching`


_TABLE_NAMES = Message._fields[1:]

# Each binary value is an Arrow IPC stream.
MESSAGE = pa.schema(
    [("task", pa.int32()), ("group", pa.int32()), *((name, pa.binary()) for name in _TABLE_NAMES)]
)


def encode_message(message: Message, task_index: int | None = None) -> pa.Table:
    """Return the `MESSAGE` row for the task `task_index`, by default that of the group."""
    group_index, *tables = message
    columns = {"task": [group_index if task_index is None else task_index], "group": [group_index]}
    for name, table in zip(_TABLE_NAMES, tables, strict=True):
        if table is not None:
            columns[name] = serialize_table(table)
    return pad_columns(pa.table(columns), MESSAGE)


def decode_messages(tables: Tables) -> Iterator[Message]:
    for table in tables:
        bodies = (deserialize_tables(table[name]) for name in _TABLE_NAMES)
        yield from map(Message, table["group"].to_pylist(), *bodies, strict=True)


def serialize_table(table: pa.Table) -> pa.Array:
    """Return a binary array whose only value is `table`."""

    def write_stream(sink: pa.NativeFile) -> None:
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)

    write_stream(byte_counter := pa.MockOutputStream())
    buffer = pa.allocate_buffer(byte_counter.size())
    write_stream(pa.FixedSizeBufferWriter(buffer))
    return matrix_to_bytes(np.frombuffer(buffer, np.uint8)[None])


def deserialize_tables(column: pa.ChunkedArray) -> Iterator[pa.Table | None]:
    """Yield the table in each value of `column` without copying it, or None for a null."""
    for chunk in column.chunks:
        for index in range(len(chunk)):
            if (value := chunk.slice(index, 1)).null_count:
                yield None
            else:
                buffer = pa.py_buffer(bytes_to_matrix(value, np.uint8)[0])
                yield pa.ipc.open_stream(buffer).read_all()
