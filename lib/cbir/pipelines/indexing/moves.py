"""Recognize by its hash a file that was only touched, moved or copied, to avoid decoding it."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbir.arrays import Ints
from cbir.errors import UnreadableImageError
from cbir.executors.base import Dataset, Executor, Tables
from cbir.executors.task_context import isolate_decoder
from cbir.filesystem import Directory
from cbir.pipelines.decoding import iterate_records, prefetch_contents, read_content
from cbir.pipelines.indexing.extraction import PendingFiles
from cbir.pipelines.indexing.file_states import FILE_STATE
from cbir.pipelines.operations import aggregate_rows, map_tables, set_columns
from cbir.sources.records import ImageRecord
from cbir.store import schema
from cbir.store.hashing import hash_content

_SIZE_MODULUS = 1 << 22  # bounds the set of sizes that the driver holds
_KEYED_FILES = FILE_STATE.append(pa.field("key", pa.binary()))

type ContentPredicate = Callable[[bytes], bool]


def match_moved_files(
    executor: Executor,
    files: PendingFiles,
    superseded: Dataset,
    partition_count: int,
    needs_decoding: ContentPredicate | None,
) -> PendingFiles:
    """Copy `schema.CONTENT` to each file whose hash is that of a `superseded` row.

    Only a file with the size of such a row is hashed, and none for which `needs_decoding` holds.
    A file that has a `part` already only lacks keypoints, and its hash is known.
    """
    directory = files.source.directory
    sizes = executor.broadcast(_collect_sizes(executor, superseded, partition_count > 1))

    def hash_partition(tables: Tables) -> Tables:
        with isolate_decoder(needs_decoding) if needs_decoding else nullcontext() as predicate:
            for table in tables:
                table = _set_member_hashes(table)
                may_match = np.isin(_reduce_sizes(table)["file_size"], sizes.value)
                may_match &= np.asarray(table["hash"].is_null(), bool)
                candidates, others = table.filter(may_match), table.filter(~may_match)
                records = prefetch_contents(directory, iterate_records(iter([candidates])))
                hashes = pa.array(
                    (_hash_file(directory, r, predicate) for r in records), pa.binary()
                )
                yield set_columns(
                    candidates,
                    key=pc.coalesce(hashes, candidates["path"].cast(pa.binary())),
                    hash=hashes,
                )
                yield set_columns(
                    others, key=pc.coalesce(others["hash"], others["path"].cast(pa.binary()))
                )

    hashed = executor.map_partitions(files.distribute_rows(executor), hash_partition, _KEYED_FILES)
    rows = executor.cogroup(
        [hashed, superseded], ["key", "hash"], partition_count, _copy_contents, FILE_STATE
    )
    return replace(files, rows=rows)


def _set_member_hashes(files: pa.Table) -> pa.Table:
    """The `stamp` of a member of a container is its hash."""
    stamps = pc.if_else(files["locator"].is_valid(), files["stamp"], None).to_pylist()
    hashes = pa.array([stamp and bytes.fromhex(stamp) for stamp in stamps], pa.binary())
    return set_columns(files, hash=pc.coalesce(hashes, files["hash"]))


def _collect_sizes(executor: Executor, rows: Dataset, merge_in_task: bool) -> Ints:
    sizes = map_tables(executor, rows, _reduce_sizes, pa.schema([("file_size", pa.int64())]))
    groups = aggregate_rows(executor, sizes, ["file_size"], merge_in_task=merge_in_task)
    return np.asarray(groups["file_size"])


def _reduce_sizes(rows: pa.Table) -> pa.Table:
    return pa.table({"file_size": rows["file_size"].to_numpy() % _SIZE_MODULUS})


def _hash_file(
    directory: Directory, record: ImageRecord, needs_decoding: ContentPredicate | None
) -> bytes | None:
    try:
        data = read_content(directory, record)
        return None if needs_decoding and needs_decoding(data) else hash_content(data)
    except OSError, UnreadableImageError:
        return None  # decoding tries again, and reports the error


def _copy_contents(files: pa.Table, superseded: pa.Table) -> Tables:
    indices = pc.index_in(files["hash"], superseded["hash"], skip_nulls=True)
    yield set_columns(
        files, **{name: superseded[name].take(indices) for name in schema.CONTENT.names}
    )
