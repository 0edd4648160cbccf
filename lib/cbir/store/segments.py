"""Read a clustered table, whose segments are each a base file and its deltas, less deleted rows."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cbir.arrays import lists_to_matrix, matrix_to_lists
from cbir.store.cache import Cache
from cbir.store.file_list import ListedFile

_ORDER_CACHE_BYTES = 16 << 20

type FileReader = Callable[[ListedFile, Sequence[str]], pa.Table]
type RowOrder = NDArray[np.int32]  # each live row's index in the concatenated files of a segment


class Segment(NamedTuple):
    """Live rows of one cluster, sorted by path: the unit that a search reads, caches and scans."""

    cluster: int
    row_count: int


class SegmentKey(NamedTuple):
    cluster: int
    number: int


def get_segment_key(file: ListedFile) -> SegmentKey:
    return SegmentKey(file.cluster or 0, file.segment or 0)


def group_by_segment(files: Iterable[ListedFile]) -> dict[SegmentKey, list[ListedFile]]:
    """Group `files`, which are in the order of a file list: each base file precedes its deltas."""
    return {key: list(group) for key, group in groupby(files, get_segment_key)}


class ClusteredTable:
    """A thread-safe reader of the table that `files` store.

    With `is_remote`, the files of a segment are fetched concurrently, so that its deltas add no
    round trip.
    """

    def __init__(self, files: list[ListedFile], read_file: FileReader, is_remote: bool) -> None:
        files_by_segment = group_by_segment(files)
        self.segments = [
            Segment(key.cluster, sum(file.live_count for file in segment_files))
            for key, segment_files in files_by_segment.items()
        ]
        self.segment_files = list(files_by_segment.values())
        self._read_file, self._is_remote = read_file, is_remote
        # With a segment's row order cached, its other columns are read without `path`.
        self._orders = Cache(_ORDER_CACHE_BYTES)

    def find_row_order(self, segment_index: int) -> RowOrder | None:
        """Return the order in which the segment was read, unless that is no longer cached."""
        files = self.segment_files[segment_index]
        if len(files) == 1:
            return np.flatnonzero(files[0].get_live_mask()).astype(np.int32)
        return self._orders.find(segment_index)  # type: ignore[no-any-return]

    def read_segment(
        self, segment_index: int, columns: Sequence[str], read_file: FileReader | None = None
    ) -> pa.Table:
        files, read_file = self.segment_files[segment_index], read_file or self._read_file
        if len(files) == 1:
            return drop_deleted_rows(files[0], read_file(files[0], columns))
        stored_rows = None

        def compute_order() -> RowOrder:
            nonlocal stored_rows
            stored_rows = self._read_files(
                files, list(dict.fromkeys([*columns, "path"])), read_file
            )
            is_live = np.concatenate([file.get_live_mask() for file in files])
            order = pc.sort_indices(stored_rows["path"].combine_chunks()).to_numpy()
            return np.asarray(order[is_live[order]], np.int32)

        order = self._orders.get(segment_index, compute_order)
        if stored_rows is None:
            stored_rows = self._read_files(files, columns, read_file)
        return _take_rows(stored_rows.select(columns), order)

    def _read_files(
        self, files: list[ListedFile], columns: Sequence[str], read_file: FileReader
    ) -> pa.Table:
        def read_columns(file: ListedFile) -> pa.Table:
            return read_file(file, columns)

        if not self._is_remote:
            return pa.concat_tables(map(read_columns, files))
        with ThreadPoolExecutor(len(files)) as pool:
            return pa.concat_tables(pool.map(read_columns, files))


def drop_deleted_rows(file: ListedFile, rows: pa.Table) -> pa.Table:
    """Return the live ones of `rows`, which are all the rows of `file`."""
    return _take_rows(rows, np.flatnonzero(file.get_live_mask())) if file.deletion_vector else rows


def _take_rows(rows: pa.Table, indices: NDArray[np.integer]) -> pa.Table:
    """`rows.take(indices)`. Arrow would copy `vector` float by float, several times slower."""
    arrow_indices = pa.array(indices)
    columns = [
        matrix_to_lists(lists_to_matrix(column).take(indices, axis=0))
        if name == "vector"
        else column.take(arrow_indices)
        for name, column in zip(rows.column_names, rows.columns, strict=True)
    ]
    return pa.Table.from_arrays(columns, rows.column_names)
