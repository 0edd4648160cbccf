"""Read single rows of a snapshot by address."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import isqrt
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cbir.arrays import (
    Floats,
    Ints,
    Pixels,
    bytes_to_matrix,
    iterate_runs,
    lists_to_matrix,
)
from cbir.filesystem import Directory
from cbir.store import parquet, schema
from cbir.store.merged_columns import MergedColumns
from cbir.store.path_index import BYTES_PER_ROW, PathIndex
from cbir.store.read_ahead import read_ahead
from cbir.store.segment_reader import SegmentReader
from cbir.store.snapshot import Snapshot

type _RowGroupKey = tuple[str, int, str]  # a file of the images table, a row group and a column

_MAX_SLICED_ROWS = 40  # up to this count, slicing each row is faster than grouping by file
_MAX_MERGED_BYTES = (1 << 31) - 1  # a string array has 32-bit offsets
_THUMBNAIL_BYTES = 32 * 32 * 3
_PATH_INDEX_KEY = "path index"
_SCANS_PER_PATH_INDEX = 3  # hashing the paths of a segment costs about this many scans


def _group_positions(keys: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each distinct value of `keys`, ascending, with its positions in `keys`."""
    order = np.argsort(keys, kind="stable")
    for start, stop in iterate_runs(keys[order]):
        yield int(keys[order[start]]), order[start:stop]


def _scatter_chunks(chunks: Sequence[pa.Array], positions: Sequence[Ints]) -> pa.Array:
    """Return one array that has the values of `chunks[i]` at `positions[i]`."""
    permutation = np.concatenate(positions)
    inverse = np.empty_like(permutation)
    inverse[permutation] = np.arange(len(permutation))
    return _take_rows(pa.concat_arrays(chunks), inverse)


def _take_rows(values: pa.Table | pa.Array, indices: Ints) -> Any:
    """`values.take(indices)`, with no copy if that selects every row in order."""
    is_identity = len(indices) == len(values) and (np.diff(indices) == 1).all()
    return values if is_identity else values.take(indices)


def read_image_rows(
    directory: Directory, file_name: str, row_indices: Ints, columns: Sequence[str]
) -> pa.Table:
    """Return rows `row_indices` of a file of the images table. Only their row groups are read."""
    group_size = schema.IMAGE_ROW_GROUP_SIZE
    row_groups, inverse = np.unique(row_indices // group_size, return_inverse=True)
    table = parquet.read_table(directory, file_name, columns, row_groups=row_groups.tolist())
    return _take_rows(table, inverse * group_size + row_indices % group_size)


def read_image_column(
    directory: Directory, file_names: pa.Array, row_indices: Ints, column: str
) -> pa.Array:
    """Return `column` of the images table for each pair of `file_names` and `row_indices`."""
    encoded_names = file_names.dictionary_encode()
    chunks, chunk_positions = [], []
    for name_index, positions in _group_positions(encoded_names.indices.to_numpy()):
        file_name = encoded_names.dictionary[name_index].as_py()
        table = read_image_rows(directory, file_name, row_indices[positions], [column])
        chunks.append(table[0].combine_chunks())
        chunk_positions.append(positions)
    return _scatter_chunks(chunks, chunk_positions)


class RowReader(SegmentReader):
    """Gathers rows from the cached columns of their segments."""

    def __init__(self, snapshot: Snapshot, cache_bytes: int) -> None:
        super().__init__(snapshot, cache_bytes)
        # For each tuple of columns, the segments that were gathered singly since the last merge.
        self._gather_counts: Counter[tuple[str, ...]] = Counter()
        self._path_scan_count = 0  # segments, since the path index was last built

    def take_columns(self, addresses: Ints, *columns: str) -> list[pa.Array]:
        """Return the values at `addresses`, as one array for each of `columns`."""
        if not len(addresses):
            return [pa.array([], schema.VECTOR_ROW.field(column).type) for column in columns]
        merged: MergedColumns | None = self.cache.find(columns)
        if merged and (arrays := merged.take_rows(addresses)):
            return arrays
        segment_indices = self.snapshot.get_segment_indices(addresses)
        distinct_indices = np.flatnonzero(np.bincount(segment_indices)).tolist()
        merged = self._merge_if_due(columns, distinct_indices, merged)
        if merged and (arrays := merged.take_rows(addresses)):
            return arrays
        row_indices = addresses - self.snapshot.segment_offsets[segment_indices]
        segment_arrays = self.iterate_columns(distinct_indices, columns)
        if len(addresses) <= _MAX_SLICED_ROWS:
            arrays_by_segment = dict(zip(distinct_indices, segment_arrays, strict=True))
            locations = list(zip(segment_indices.tolist(), row_indices.tolist(), strict=True))
            return [
                pa.concat_arrays([arrays_by_segment[s][i].slice(row, 1) for s, row in locations])
                for i in range(len(columns))
            ]
        positions_by_segment = [positions for _, positions in _group_positions(segment_indices)]
        chunks_by_segment = []
        for positions, arrays in zip(positions_by_segment, segment_arrays, strict=True):
            indices = pa.array(row_indices[positions])
            chunks_by_segment.append([array.take(indices) for array in arrays])
        chunks_by_column = zip(*chunks_by_segment, strict=True)
        return [_scatter_chunks(chunks, positions_by_segment) for chunks in chunks_by_column]

    def _merge_if_due(
        self, columns: tuple[str, ...], required_indices: list[int], merged: MergedColumns | None
    ) -> MergedColumns | None:
        """Extend `merged` by the cached segments and `required_indices`, if that is due and fits.

        Copying a segment costs about as much as gathering from it once. So a merge is due when the
        gathers since the last one have cost as much as it would, which at most doubles the work.
        """
        segments = self.snapshot.segments
        merged_indices = set(merged.segment_indices if merged else ())
        self._gather_counts[columns] += len(required_indices)
        if self._gather_counts[columns] <= len(merged_indices) + len(segments) // 8:
            return None
        self._gather_counts[columns] = 0
        segment_indices = merged_indices.union(
            required_indices, (i for i in range(len(segments)) if self.has_columns(i, columns))
        )
        if not self.is_remote and 4 * len(segment_indices) >= 3 * len(segments):
            segment_indices = set(range(len(segments)))  # then an address needs no translation
        new_indices = sorted(segment_indices - merged_indices)
        max_bytes = min(self.cache.max_bytes // 4, _MAX_MERGED_BYTES)
        if 32 * sum(segments[index].row_count for index in segment_indices) > max_bytes:
            return None
        arrays_by_segment = {i: merged.slice_segment(i) for i in merged_indices} if merged else {}
        byte_count = merged.nbytes if merged else 0
        for index, arrays in zip(
            new_indices, self.iterate_columns(new_indices, columns), strict=True
        ):
            arrays_by_segment[index] = arrays
            byte_count += sum(array.nbytes for array in arrays)
            if byte_count > max_bytes:
                return None
        merged = MergedColumns(self.snapshot.segment_offsets, arrays_by_segment)
        self.cache.put(columns, merged)
        return merged

    def read_paths(self, addresses: Ints) -> pa.Array:
        return self.take_columns(addresses, "path")[0]

    def find_addresses(self, paths: Sequence[str]) -> Ints:
        """Return the address of each of `paths`, or -1 for one that is not indexed."""
        path_index: PathIndex = self.cache.find(_PATH_INDEX_KEY) or PathIndex((), ())
        candidates = path_index.find_candidates(paths)
        addresses = dict(
            zip(self.read_paths(candidates).to_pylist(), candidates.tolist(), strict=True)
        )
        missing_paths = set(paths).difference(addresses)
        if missing_paths and len(path_index.segment_indices) < len(self.snapshot.segments):
            addresses |= self._scan_paths(missing_paths, path_index)
        return np.array([addresses.get(path, -1) for path in paths], np.int64)

    def _scan_paths(self, paths: set[str], path_index: PathIndex) -> dict[str, int]:
        """Look for `paths` in the segments that `path_index` lacks, and extend it if that is due.

        Cached segments are scanned first, so the path of a recent hit needs no read. The index is
        rebuilt once the scans since the last time have cost as much as that will.
        """
        offsets, addresses = self.snapshot.segment_offsets, dict[str, int]()
        # A stored path has no surrogate, which Arrow rejects.
        values = pa.array([path.encode(errors="surrogatepass") for path in paths], pa.binary())
        options = pc.SetLookupOptions(values)
        other_indices = set(range(len(offsets) - 1)) - path_index.segment_indices
        cached_indices = [index for index in other_indices if self.has_columns(index, ["path"])]
        order = [*cached_indices, *other_indices.difference(cached_indices)]
        scanned_count = 0
        for index, (segment_paths,) in zip(
            order, self.iterate_columns(order, ["path"]), strict=True
        ):
            scanned_count += 1
            for row_index in np.flatnonzero(pc.is_in(segment_paths, options=options)).tolist():
                addresses[segment_paths[row_index].as_py()] = int(offsets[index]) + row_index
            if len(addresses) == len(paths):
                break
        indices = sorted(path_index.segment_indices.union(cached_indices, order[:scanned_count]))
        self._path_scan_count += scanned_count
        fits = BYTES_PER_ROW * np.diff(offsets)[indices].sum() <= self.cache.max_bytes // 4
        if fits and self._path_scan_count >= _SCANS_PER_PATH_INDEX * len(indices):
            self._path_scan_count = 0
            columns = (paths for (paths,) in self.iterate_columns(indices, ["path"]))
            self.cache.put(
                _PATH_INDEX_KEY, PathIndex(indices, zip(offsets[indices], columns, strict=True))
            )
        return addresses

    def read_vectors(self, addresses: Ints) -> Floats:
        order = addresses.argsort()
        sorted_addresses = addresses[order]
        segment_indices = self.snapshot.get_segment_indices(sorted_addresses)
        row_indices = sorted_addresses - self.snapshot.segment_offsets[segment_indices]
        runs = list(iterate_runs(segment_indices))
        distinct_indices = segment_indices[[start for start, _ in runs]].tolist()
        vectors = np.empty((len(addresses), self.snapshot.manifest.dimension_count), np.float32)
        matrices = self.iterate_columns(distinct_indices, ["vector"])
        for (start, stop), (matrix,) in zip(runs, matrices, strict=True):
            vectors[order[start:stop]] = matrix.take(row_indices[start:stop], axis=0)
        return vectors

    def read_descriptors(self, addresses: Ints) -> Floats:
        """Return the raw descriptors at `addresses`, which must not be empty."""
        return self._read_image_matrix(addresses, "descriptors")

    def read_thumbnails(self, addresses: Ints) -> Pixels:
        """Return the thumbnails at `addresses`, which must not be empty."""
        matrix = self._read_image_matrix(addresses, "thumbnail")
        side = isqrt(matrix.shape[1] // 3)
        return matrix.reshape(-1, side, side, 3)

    def get_storage_order(self, addresses: Ints) -> Ints:
        """Return the order of `addresses` that reads each row group of the images table once."""
        file_names, row_indices = self.take_columns(addresses, "part", "row")
        name_indices = file_names.dictionary_encode().indices
        return np.lexsort((row_indices.to_numpy(), name_indices.to_numpy()))

    def _read_image_matrix(self, addresses: Ints, column: str) -> NDArray[Any]:
        """Return `column` of the images table, with one matrix row for each of `addresses`."""
        file_names, rows = self.take_columns(addresses, "part", "row")
        group_size = schema.IMAGE_ROW_GROUP_SIZE
        group_indices, row_indices = np.divmod(rows.to_numpy(), group_size)
        positions_by_key: dict[_RowGroupKey, list[int]] = {}
        locations = zip(file_names.to_pylist(), group_indices.tolist(), strict=True)
        for position, (file_name, group_index) in enumerate(locations):
            positions_by_key.setdefault((file_name, group_index, column), []).append(position)
        row_groups: Iterator[NDArray[Any]] = map(self._read_row_group, positions_by_key)
        if self.is_remote:
            descriptors = self.snapshot.manifest.settings.descriptors
            descriptor_bytes = 4 * sum(descriptor["size"] for descriptor in descriptors)
            row_bytes = descriptor_bytes if column == "descriptors" else _THUMBNAIL_BYTES
            row_groups = read_ahead(
                self._read_row_group,
                positions_by_key,
                self.cache.__contains__,
                lambda _: 3 * group_size * row_bytes,  # the response, its copy and the matrix
                self.cache,
            )
        # The rows are copied immediately, since a view would keep an evicted row group in memory.
        matrix = np.empty(0)
        for positions, row_group in zip(positions_by_key.values(), row_groups, strict=True):
            if not len(matrix):
                matrix = np.empty((len(addresses), row_group.shape[1]), row_group.dtype)
            for position in positions:
                matrix[position] = row_group[row_indices[position]]
        return matrix

    def _read_row_group(self, key: _RowGroupKey) -> NDArray[Any]:
        def load_row_group() -> NDArray[Any]:
            file_name, group_index, column = key
            directory = self.snapshot.directory
            values = parquet.read_table(directory, file_name, [column], row_groups=[group_index])[0]
            is_list_column = column == "descriptors"
            return lists_to_matrix(values) if is_list_column else bytes_to_matrix(values, np.uint8)

        return self.cache.get(key, load_row_group)
