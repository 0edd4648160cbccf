"""Read and cache whole columns of segments. From a bucket, segments are fetched concurrently."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa

from cbir.arrays import Floats, lists_to_matrix, to_contiguous
from cbir.filesystem.remote_file import TAIL_BYTES
from cbir.store.cache import Cache
from cbir.store.file_list import ListedFile
from cbir.store.inheritance import OUTDATED, OutdatedColumn, iterate_valid_entries
from cbir.store.read_ahead import read_ahead
from cbir.store.snapshot import Snapshot

_ROW_BYTES = 256  # an estimate for the columns other than `vector`


class SegmentReader:
    """Caches up to `cache_bytes` of columns. `vector` is a matrix, and the others are arrays."""

    def __init__(self, snapshot: Snapshot, cache_bytes: int) -> None:
        self.snapshot = snapshot
        self.cache = Cache(cache_bytes)
        self.is_remote = self._is_layout_pending = snapshot.directory.is_remote
        # A search needs these after the vectors, and the same request brings them from a bucket.
        self._hit_columns = ("path", "label", *(("part", "row") if snapshot.has_images else ()))

    def inherit_cache(self, previous: SegmentReader) -> None:
        """Take over what `previous` has cached of the files that this snapshot also has."""
        self.snapshot.inherit_models(previous.snapshot)
        for key, value in iterate_valid_entries(previous.cache, previous.snapshot, self.snapshot):
            self.cache.put(key, value)

    def prefetch_layout(self) -> None:
        """In a bucket, read the model and the list of segments concurrently, once."""
        if self._is_layout_pending:
            with ThreadPoolExecutor(1) as pool:
                segments = pool.submit(lambda: self.snapshot.segments)
                _ = self.snapshot.model
                segments.result()
            self._is_layout_pending = False

    def has_columns(self, segment_index: int, columns: Sequence[str]) -> bool:
        """Return whether all `columns` of a segment are cached."""
        return all((segment_index, column) in self.cache for column in columns)

    def read_column(self, segment_index: int, column: str) -> pa.Array:
        return self.read_columns(segment_index, (column,))[0]

    def read_matrix(self, segment_index: int) -> Floats:
        return self.read_columns(segment_index, ("vector",))[0]  # type: ignore[no-any-return]

    def read_columns(self, segment_index: int, columns: Sequence[str]) -> list[Any]:
        """Return `columns` of a segment. One read brings all those that are not cached."""
        values = [self.cache.find((segment_index, column)) for column in columns]
        for value in values:
            if value is None:
                return self._load_columns(segment_index, columns, values)
        return values

    def iterate_columns(
        self, segment_indices: Iterable[int], columns: Sequence[str]
    ) -> Iterator[list[Any]]:
        """Yield `read_columns` of each of `segment_indices`."""
        return self.map_segments(
            lambda segment_index: self.read_columns(segment_index, columns),
            segment_indices,
            lambda segment_index: self.has_columns(segment_index, columns),
            "vector" in columns,
        )

    def map_segments[Result](
        self,
        read: Callable[[int], Result],
        segment_indices: Iterable[int],
        is_cached: Callable[[int], bool],
        reads_vectors: bool,
    ) -> Iterator[Result]:
        """Like `map(read, segment_indices)`. In a bucket, read ahead those that are not cached."""
        if not self.is_remote:
            return map(read, segment_indices)
        segments = self.snapshot.segments
        row_bytes = _ROW_BYTES + reads_vectors * 4 * self.snapshot.manifest.dimension_count

        def estimate_bytes(segment_index: int) -> int:
            # The response and the decoded columns are in memory together.
            return TAIL_BYTES + 2 * row_bytes * segments[segment_index].row_count

        return read_ahead(read, segment_indices, is_cached, estimate_bytes, self.cache)

    def _load_columns(
        self, segment_index: int, columns: Sequence[str], cached_values: list[Any]
    ) -> list[Any]:
        values = dict(zip(columns, cached_values, strict=True))
        missing_columns = [column for column, value in values.items() if value is None]
        if self.is_remote and "vector" in missing_columns:
            missing_columns += [column for column in self._hit_columns if column not in values]
        table = self._read_segment(segment_index, missing_columns)
        for column in missing_columns:
            convert = lists_to_matrix if column == "vector" else to_contiguous
            values[column] = convert(table[column])
            self.cache.remove((segment_index, column, OUTDATED))
            self.cache.put((segment_index, column), values[column])
        return [values[column] for column in columns]

    def _read_segment(self, segment_index: int, columns: Sequence[str]) -> pa.Table:
        """Read from storage only the files and columns that no `OutdatedColumn` holds."""
        outdated: dict[str, OutdatedColumn] = {
            column: value
            for column in {*columns, "path"}
            if (value := self.cache.find((segment_index, column, OUTDATED)))
        }
        if not outdated:
            return self.snapshot.read_segment(segment_index, columns)

        def read_file(file: ListedFile, names: Sequence[str]) -> pa.Table:
            arrays = {
                name: outdated[name].restore_file(file) if name in outdated else None
                for name in names
            }
            if missing_names := [name for name, array in arrays.items() if array is None]:
                table = self.snapshot.read_file(file, missing_names)
                arrays |= {name: table[name] for name in missing_names}
            return pa.table(arrays)

        return self.snapshot.vector_table.read_segment(segment_index, columns, read_file)
