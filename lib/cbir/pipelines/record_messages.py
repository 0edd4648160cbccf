"""Shuffle NumPy records as a binary value for each task. A row for each record is much slower."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cbir.arrays import iterate_runs

RECORDS = pa.schema([("task", pa.int32()), ("records", pa.binary())])


def encode_by_task(records: NDArray[Any], task_indices: NDArray[np.integer]) -> pa.Table:
    """Return `RECORDS` rows. The records of each task keep their order."""
    order = task_indices.argsort(kind="stable")
    records, task_indices = records.take(order), task_indices[order]
    runs = list(iterate_runs(task_indices))
    values = [records[start:stop].tobytes() for start, stop in runs]
    return pa.table([task_indices[[start for start, _ in runs]], values], schema=RECORDS)


def decode_records_column(column: pa.ChunkedArray, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.frombuffer(b"".join(value.as_buffer() for value in column), dtype)
