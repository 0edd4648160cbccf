"""Gathered rows equal the stored ones, whichever segments are cached or merged."""

import numpy as np
import pyarrow as pa
import pytest

import cbir
from cbir.arrays import lists_to_matrix


@pytest.mark.parametrize("cache_bytes", [0, 10_000, 1 << 20])
def test_gathered_rows_equal_stored_rows(small_collection, cache_bytes):
    reader = cbir.Index(small_collection[1], cache_bytes=cache_bytes).row_reader
    columns, snapshot = ["path", "label", "date_taken", "row"], reader.snapshot
    table = pa.concat_tables(
        snapshot.read_segment(index, [*columns, "vector"])
        for index in range(len(snapshot.segments))
    )
    rng = np.random.default_rng(0)
    for start in range(len(table) - 1, -1, -3):  # each range adds rows, and later segments
        for count in (50, 2):
            addresses = rng.integers(start, len(table), count)
            expected = table.take(addresses)
            assert pa.table(reader.take_columns(addresses, *columns), columns) == expected.select(
                columns
            )
            assert (reader.read_vectors(addresses) == lists_to_matrix(expected["vector"])).all()
