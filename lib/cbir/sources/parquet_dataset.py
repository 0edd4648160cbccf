"""A user's Parquet file, or directory of them, split into slices that tasks read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from cbir.errors import CbirError, get_remedy
from cbir.filesystem import Directory, open_directory, open_parent_directory
from cbir.sources import datasets

_BATCH_ROW_COUNT = 8192
_MIN_SLICE_BYTES = 8 << 20


class RowGroup(NamedTuple):
    file_name: str
    group_index: int
    row_count: int
    byte_count: int
    partition_values: dict[str, pa.Scalar]  # from the Hive directories of the file


class RowGroupSlice(NamedTuple):
    """Every `step`-th batch of a row group, so that tasks can share one large group."""

    row_group: RowGroup
    start: int
    step: int


@dataclass(frozen=True)
class ParquetDataset:
    """What the footers say. `first_rows` holds one row, or none if the files are empty."""

    directory: Directory
    row_groups: Sequence[RowGroup]
    first_rows: pa.Table

    @classmethod
    def open(cls, location: str) -> ParquetDataset:
        if is_file(location):
            directory, name = open_parent_directory(location)
            names = [name]
        else:
            directory = open_directory(location)
            names = datasets.list_parquet_files(directory)
        partitions = datasets.parse_partitions(names, location)
        row_groups, first_rows = [], None
        for name in names:
            with translate_table_errors(directory, name), directory.open(name) as stream:
                file = pq.ParquetFile(stream)
                for index in range(file.num_row_groups):
                    if (group := file.metadata.row_group(index)).num_rows:
                        sizes = group.num_rows, group.total_byte_size
                        row_groups.append(RowGroup(name, index, *sizes, partitions[name]))
                if not first_rows:
                    batches = list(islice(_iterate_batches(stream, None, 1), 1))
                    table = pa.Table.from_batches(batches, file.schema_arrow)
                    first_rows = datasets.append_partition_columns(table, partitions[name])
        return cls(directory, row_groups, first_rows)

    @property
    def byte_count(self) -> int:
        return sum(group.byte_count for group in self.row_groups)

    def split_row_groups(self, task_count: int) -> list[RowGroupSlice]:
        """Return slices that cover all rows: at least `task_count`, if the data is large."""
        slice_count = min(task_count, self.byte_count // _MIN_SLICE_BYTES)
        step = max(slice_count // max(len(self.row_groups), 1), 1)
        return [
            RowGroupSlice(group, start, step) for group in self.row_groups for start in range(step)
        ]


def read_slice(directory: Directory, group_slice: RowGroupSlice) -> Iterator[pa.Table]:
    group, start, step = group_slice
    with directory.open(group.file_name) as stream:
        batches = _iterate_batches(stream, [group.group_index], _BATCH_ROW_COUNT)
        for batch in islice(batches, start, None, step):
            table = pa.Table.from_batches([batch])
            yield datasets.append_partition_columns(table, group.partition_values)


def is_file(location: str) -> bool:
    directory, name = open_parent_directory(location)
    try:
        return bool(name) and directory.stat(name) is not None
    except FileNotFoundError, IsADirectoryError, NotADirectoryError:
        return False


@contextmanager
def translate_table_errors(directory: Directory, name: str) -> Iterator[None]:
    """Turn an error of the storage or of pyarrow into a `CbirError` that names the file."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        cause = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
        has_errno = isinstance(error, OSError) and error.errno
        remedy = get_remedy(error) if has_errno else "check the file"
        raise CbirError(f"cannot read {directory.locate(name)}: {cause}; {remedy}") from None


def _iterate_batches(
    stream: pa.NativeFile, group_indices: list[int] | None, row_count: int
) -> Iterator[pa.RecordBatch]:
    file = pq.ParquetFile(stream, buffer_size=4 << 20, pre_buffer=False)
    return file.iter_batches(row_count, group_indices, use_threads=False)  # type: ignore[no-any-return]
