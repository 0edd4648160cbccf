"""The Arrow IPC files that hold the local executor's datasets and shuffles."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from cbir.arrays import Ints
from cbir.errors import CbirError
from cbir.executors.base import SortKeys, Tables, group_tables

SHUFFLE_BUFFER_BYTES = 64 << 20
BATCH_BYTES = 16 << 20

# The read ends when the driver dies. Its workers may write for another second.
_CLEANUP_SCRIPT = (
    "import os, shutil, sys, time; os.read(0, 1); time.sleep(2); shutil.rmtree(sys.argv[1], True)"
)


@contextmanager
def create_temporary_directory() -> Iterator[str]:
    """Yield a directory that is deleted even if this process, or its whole group, is killed."""
    parent = os.environ.get("TMPDIR") or tempfile.gettempdir()  # which skips an unusable TMPDIR
    with translate_write_errors(parent):
        directory = tempfile.mkdtemp(prefix="cbir-", dir=parent)
    with subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _CLEANUP_SCRIPT, directory],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as cleaner:
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)
            cleaner.kill()


@contextmanager
def translate_write_errors(directory: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise CbirError(
            f"cannot write temporary files in {directory}: {cause}; set TMPDIR to a writable "
            "directory with free space"
        ) from error


def write_partition(directory: str, tables: Tables) -> list[str]:
    """Write `tables` to new files in `directory`, and return their paths in order."""
    return [
        _write_file(directory, table.schema, table.to_batches()) for table in _merge_tables(tables)
    ]


def read_partition(paths: Iterable[str]) -> Tables:
    for path in paths:
        with pa.memory_map(path) as source:
            table = pa.ipc.open_file(source).read_all()
        yield from _split_table(table)


def write_shuffle(
    directory: str, tables: Tables, key: str | None, partition_count: int
) -> list[str]:
    """Write `tables` to new files, in each of which batch `i` holds the rows of partition `i`."""
    paths = []
    for table in _merge_tables(tables):
        indices = np.zeros(len(table), np.int64)
        if key and partition_count > 1:
            indices = _hash_keys(table[key]) % partition_count
        (batch,) = table.to_batches()
        order = np.argsort(indices, kind="stable")
        offsets = np.searchsorted(indices[order], np.arange(partition_count + 1))
        batches = (batch.take(order[start:stop]) for start, stop in pairwise(offsets))
        paths.append(_write_file(directory, table.schema, batches))
    return paths


def read_shuffle(paths: Iterable[str], partition_index: int, sort_keys: SortKeys) -> Tables:
    """Yield the rows of one partition. The files are memory-mapped, so only keys are sorted."""
    batches = []
    for path in paths:
        with pa.memory_map(path) as source:
            if batch := pa.ipc.open_file(source).get_batch(partition_index):
                batches.append(batch)
    if not batches:
        return
    table = pa.Table.from_batches(batches)
    if not sort_keys:
        yield from _split_table(table)
        return
    order = pc.sort_indices(table, sort_keys).to_numpy().astype(np.int64)
    offsets = np.cumsum([0, *map(len, batches)])
    for indices in np.array_split(order, _count_batches(table)):
        # `Table.take` would first copy the whole partition into one chunk.
        ascending = np.sort(indices)
        groups = np.split(ascending, np.searchsorted(ascending, offsets[1:-1]))
        rows = pa.concat_batches(
            batch.take(group - offset)
            for batch, group, offset in zip(batches, groups, offsets[:-1], strict=True)
            if len(group)
        )
        yield pa.Table.from_batches([rows.take(np.searchsorted(ascending, indices))])


def _hash_keys(keys: pa.ChunkedArray) -> Ints:
    if pa.types.is_integer(keys.type):
        return np.asarray(keys, np.int64)
    values = keys.cast(pa.binary()).fill_null(b"").to_pylist()
    return np.fromiter(map(xxh3_64_intdigest, values), np.uint64, len(values)).view(np.int64)


def _merge_tables(tables: Tables) -> Tables:
    """Merge `tables` into single-chunk tables of about `SHUFFLE_BUFFER_BYTES`."""
    return map(pa.Table.combine_chunks, group_tables(tables, SHUFFLE_BUFFER_BYTES))


def _count_batches(table: pa.Table) -> int:
    return min(int(table.nbytes) // BATCH_BYTES + 1, len(table))


def _split_table(table: pa.Table) -> Tables:
    row_count = -(-len(table) // _count_batches(table))
    return (table.slice(start, row_count) for start in range(0, len(table), row_count))


def _write_file(directory: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> str:
    with translate_write_errors(directory):
        descriptor, path = tempfile.mkstemp(".arrow", dir=directory)
        with open(descriptor, "wb") as file, pa.ipc.new_file(file, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
    return path
