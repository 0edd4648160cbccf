"""NumPy array type aliases, and conversions between matrices and Arrow arrays."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

Pixels = NDArray[np.uint8]
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Ints = NDArray[np.int64]


def to_contiguous(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return `values` as one array. Unlike `combine_chunks`, this does not copy a single chunk."""
    if not isinstance(values, pa.ChunkedArray):
        return values
    return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()


def matrix_to_lists(matrix: Floats) -> pa.ListArray:
    """Return one list per row of `matrix`, sharing its memory."""
    row_count, column_count = matrix.shape
    offsets = np.arange(row_count + 1, dtype=np.int32) * column_count
    return pa.ListArray.from_arrays(offsets, matrix.ravel())


def lists_to_matrix(lists: pa.Array | pa.ChunkedArray) -> Floats:
    """Return one row per list. `lists` must contain one or more lists, all of the same length."""
    values = to_contiguous(lists).flatten().to_numpy(zero_copy_only=False)
    return np.asarray(values, np.float32).reshape(len(lists), -1)


def matrix_to_bytes(matrix: NDArray[Any]) -> pa.Array:
    """Return one binary value per row. Spark copies binary values in bulk, but lists by element."""
    rows = np.ascontiguousarray(matrix)
    offsets = np.arange(len(rows) + 1, dtype=np.int32) * (rows.nbytes // max(len(rows), 1))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(rows.reshape(-1))]
    return pa.Array.from_buffers(pa.binary(), len(rows), buffers)


def bytes_to_matrix(values: pa.Array | pa.ChunkedArray, dtype: DTypeLike = np.float32) -> Any:
    """Invert `matrix_to_bytes`. `values` must be non-empty and contain no nulls."""
    values = to_contiguous(values).cast(pa.binary())
    _, offsets, data = values.buffers()
    start, stop = np.frombuffer(offsets, np.int32)[[values.offset, values.offset + len(values)]]
    return np.frombuffer(data[start:stop], dtype).reshape(len(values), -1)


def iterate_runs(keys: NDArray[Any]) -> Iterator[tuple[int, int]]:
    """Yield the start and stop indices of each run of equal consecutive `keys`."""
    boundaries = (np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist()
    return pairwise([0, *boundaries, len(keys)] if len(keys) else [])
