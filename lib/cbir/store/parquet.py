"""Write a Parquet data file, and read it with integrity checks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from cbir.arrays import matrix_to_lists
from cbir.filesystem import Directory
from cbir.filesystem.parquet import encode_parquet
from cbir.filesystem.remote_file import TAIL_BYTES, RemoteFile
from cbir.store import schema
from cbir.store.float_pages import read_float_matrix
from cbir.store.read_errors import translate_parse_errors, translate_storage_errors
from cbir.store.thrift import locate_chunks

_VECTOR_LEAF_PATH = ["vector", "list", "element"]


class DataFile(NamedTuple):
    """A row of a snapshot's file list."""

    name: str
    table: str
    cluster: int | None
    row_count: int
    byte_count: int

    def to_dict(self) -> dict[str, str | int | None]:
        """Return the row under the column names of `schema.FILES`."""
        return {
            "name": self.name,
            "table": self.table,
            "cluster": self.cluster,
            "rows": self.row_count,
            "bytes": self.byte_count,
        }


def write_table(
    directory: Directory,
    name: str,
    table: pa.Table,
    cluster: int | None = None,
    row_group_size: int | None = None,
) -> DataFile:
    data = encode_parquet(table, row_group_size)
    directory.write(name, data)
    return DataFile(name, name.partition("/")[0], cluster, len(table), len(data))


@contextmanager
def _open_file(
    directory: Directory, name: str, reads_most_bytes: bool = False
) -> Iterator[tuple[pq.ParquetFile, pa.NativeFile]]:
    """Yield the Parquet file and its stream. An error in the block is classified by its cause."""
    is_read_whole = reads_most_bytes and directory.is_remote  # one request instead of two
    with (
        translate_storage_errors(directory, name),
        pa.BufferReader(directory.read(name)) if is_read_whole else directory.open(name) as stream,
        translate_parse_errors(directory, name),
    ):
        # `pre_buffer` would queue the reads of all threads for Arrow's eight I/O threads.
        yield pq.ParquetFile(stream, pre_buffer=False, page_checksum_verification=True), stream


def stat_data_file(directory: Directory, name: str) -> DataFile:
    """Return the file list row of `name`, which an earlier attempt or a task wrote."""
    with _open_file(directory, name) as (file, stream):
        return DataFile(name, name.partition("/")[0], None, file.metadata.num_rows, stream.size())


def read_table(
    directory: Directory,
    name: str,
    columns: Sequence[str] | None = None,
    row_count: int | None = None,
    row_groups: Sequence[int] | None = None,
) -> pa.Table:
    """Read `columns` of `row_groups`, by default all. The file must have `row_count` rows."""
    reads_most_bytes = row_groups is None and (columns is None or "vector" in columns)
    with _open_file(directory, name, reads_most_bytes) as (file, stream):
        group_indices = range(file.num_row_groups) if row_groups is None else row_groups
        table = _read_row_groups(file, stream, group_indices, columns)
        if row_groups is None:
            _check_row_count(len(table), file.metadata.num_rows)
        if row_count is not None:
            _check_row_count(file.metadata.num_rows, row_count)
        for field in table.schema:
            if field.type != (expected := schema.COLUMN_TYPES.get(field.name, field.type)):
                raise ValueError(
                    f"column `{field.name}` has type {field.type}, expected {expected}"
                )
        for column in schema.OPTIONAL_COLUMNS.intersection(columns or ()):
            if column not in table.column_names:
                nulls = pa.nulls(len(table), schema.COLUMN_TYPES[column])
                table = table.append_column(column, nulls)
        return table.select(columns) if columns else table


def _read_row_groups(
    file: pq.ParquetFile,
    stream: pa.NativeFile,
    group_indices: Sequence[int],
    columns: Sequence[str] | None,
) -> pa.Table:
    metadata, leaf_paths = file.metadata, file.reader.column_paths
    if not all(0 <= index < metadata.num_row_groups for index in group_indices):
        return file.read_row_groups(group_indices, columns)  # raises
    row_count = sum(metadata.row_group(index).num_rows for index in group_indices)
    find_chunks = partial(locate_chunks, stream, metadata.serialized_size, group_indices)
    if isinstance(stream, RemoteFile) and stream.size() > TAIL_BYTES:
        leaf_indices = [i for i, path in enumerate(leaf_paths) if not columns or path[0] in columns]
        if len(leaf_indices) * len(group_indices) > 1:
            stream.prefetch_ranges([chunk[:2] for chunk in find_chunks(leaf_indices)])
    vectors = None
    is_whole_file = len(group_indices) == metadata.num_row_groups  # else the footer may be long
    if columns and "vector" in columns and is_whole_file and _VECTOR_LEAF_PATH in leaf_paths:
        chunks = find_chunks([leaf_paths.index(_VECTOR_LEAF_PATH)])
        if (matrix := read_float_matrix(stream, chunks, row_count)) is not None:
            vectors = matrix_to_lists(matrix)
            if not (columns := [column for column in columns if column != "vector"]):
                return pa.Table.from_arrays([vectors], ["vector"])
    table = file.read_row_groups(group_indices, columns, use_threads=False)
    # Checksums cover the pages but not the footer, so check the footer's row counts too.
    _check_row_count(len(table), row_count)
    return table if vectors is None else table.append_column("vector", vectors)


def _check_row_count(row_count: int, expected: int) -> None:
    if row_count != expected:
        raise ValueError(f"it has {row_count:,} rows, expected {expected:,}")
