"""Carry cached data over to a newer snapshot. A data file's name identifies its content."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cache
from operator import eq
from typing import Any

import numpy as np
import pyarrow as pa

from cbir.arrays import Floats, matrix_to_lists
from cbir.store import schema
from cbir.store.cache import Cache
from cbir.store.file_list import ListedFile, read_table_files
from cbir.store.segments import RowOrder
from cbir.store.snapshot import Snapshot

OUTDATED = "outdated"  # the last item of the cache key of an `OutdatedColumn`
_STORED_COLUMNS = {*schema.VECTOR_ROW.names, "vector", "metadata"}


@dataclass(frozen=True)
class OutdatedColumn:
    """A column of a segment that has since gained deltas or deletions. It was read from `files`."""

    files: list[ListedFile]
    order: RowOrder
    values: pa.Array | Floats

    @property
    def nbytes(self) -> int:
        return int(self.values.nbytes + self.order.nbytes)

    def restore_file(self, file: ListedFile) -> pa.Array | None:
        """Return the column of `file`, with any value in a deleted row. None if a row is absent."""
        names = [each.name for each in self.files]
        if file.name not in names:
            return None
        offsets = np.cumsum([0, *(each.row_count for each in self.files)])
        positions = np.full(offsets[-1], -1)
        positions[self.order] = np.arange(len(self.order))
        positions = positions[offsets[names.index(file.name)] :][: file.row_count]
        if (positions[file.get_live_mask()] < 0).any():  # a rollback restored a row
            return None
        if isinstance(self.values, np.ndarray):
            return matrix_to_lists(self.values[positions.clip(0)])
        return self.values.take(positions.clip(0))


def iterate_valid_entries(
    old_cache: Cache, old: Snapshot, new: Snapshot
) -> Iterator[tuple[Hashable, Any]]:
    """Yield the entries of `old_cache` that hold data of files of `new`, with their keys for it."""
    if not (entries := old_cache.list_entries()):
        return
    old_table, new_table = old.vector_table, new.vector_table
    new_indices = {files[0].name: index for index, files in enumerate(new_table.segment_files)}

    @cache
    def list_image_parts() -> set[str]:
        return {file.name for file in read_table_files(new.directory, new.manifest, "images")}

    for key, value in entries:
        match key:
            case (int(index), str(column), *_) if column in _STORED_COLUMNS:
                files = old_table.segment_files[index]
                if (new_index := new_indices.get(files[0].name)) is None:
                    continue
                if isinstance(value, OutdatedColumn):
                    yield (new_index, column, OUTDATED), value
                elif files == new_table.segment_files[new_index]:
                    yield (new_index, column), value
                elif (order := old_table.find_row_order(index)) is not None:
                    yield (new_index, column, OUTDATED), OutdatedColumn(files, order, value)
            case ("postings" | "words", int(cluster)):
                base_files = (
                    each.keypoint_files_by_cluster.get(cluster, [])[:1] for each in (old, new)
                )
                if eq(*base_files):  # `KeypointReader` adds any new deltas
                    yield key, value
            case (str(part), int(), *_) if part in list_image_parts():
                yield key, value
