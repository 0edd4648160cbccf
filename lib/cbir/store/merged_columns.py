"""Columns of many segments as single arrays, so that one `take` gathers scattered rows."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from cbir.arrays import Ints

_ABSENT_SHIFT = -(1 << 62)
_INDEX_TYPE = pa.int64()


class MergedColumns:
    """The concatenation of `arrays_by_segment`, which has the same columns for each segment."""

    def __init__(
        self, segment_offsets: Ints, arrays_by_segment: Mapping[int, Sequence[pa.Array]]
    ) -> None:
        import pyarrow.compute as pc

        self._take = pc.get_function("array_take")
        self.segment_indices = sorted(arrays_by_segment)
        chunks = zip(*map(arrays_by_segment.__getitem__, self.segment_indices), strict=True)
        self._arrays = [pa.concat_arrays(column_chunks) for column_chunks in chunks]
        self._is_all_null = [array.null_count == len(array) for array in self._arrays]
        self._segment_offsets, self._segment_ends = segment_offsets, segment_offsets[1:]
        self._is_complete = len(self.segment_indices) == len(self._segment_ends)
        # An address plus its segment's shift is an index into `_arrays`, or negative if absent.
        merged_ends = np.diff(segment_offsets)[self.segment_indices].cumsum()
        self._shifts = np.full(len(self._segment_ends), _ABSENT_SHIFT)
        self._shifts[self.segment_indices] = merged_ends - self._segment_ends[self.segment_indices]
        self.nbytes = self._shifts.nbytes + sum(array.nbytes for array in self._arrays)

    def take_rows(self, addresses: Ints) -> list[pa.Array] | None:
        """Return the values at `addresses`, or None if one is in a segment that is absent."""
        if not self._is_complete:
            addresses = (
                addresses + self._shifts[self._segment_ends.searchsorted(addresses, "right")]
            )
            if addresses.min() < 0:
                return None
        # For a few rows, `pa.array` and the Python wrapper of `take` cost as much as the kernel.
        buffer = pa.py_buffer(np.ascontiguousarray(addresses, np.int64))
        indices = pa.Array.from_buffers(_INDEX_TYPE, len(addresses), [None, buffer])
        return [
            pa.nulls(len(indices), array.type) if is_null else self._take.call([array, indices])
            for array, is_null in zip(self._arrays, self._is_all_null, strict=True)
        ]

    def slice_segment(self, segment_index: int) -> list[pa.Array]:
        """Return the columns of a segment in `segment_indices`."""
        start, stop = self._segment_offsets[segment_index : segment_index + 2].tolist()
        offset = start + int(self._shifts[segment_index])
        return [array.slice(offset, stop - start) for array in self._arrays]
