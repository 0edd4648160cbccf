"""Rows that one task reads for another, so that the other need not open their files.

They are tables of `address`, `path`, `label`, and `vector` as bytes if the re-ranker uses it.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from cbir.arrays import Floats, Ints, bytes_to_matrix, matrix_to_bytes, to_contiguous
from cbir.search.searcher import Searcher
from cbir.store.rows import RowReader
from cbir.store.snapshot import Snapshot

NAME_COLUMNS = ("path", "label")
NAME_BYTES = 60  # of a typical row's path and label


def get_prefetched_row_bytes(searcher: Searcher) -> int:
    return (
        NAME_BYTES
        + 4 * searcher.snapshot.manifest.dimension_count * searcher.reads_candidate_vectors
    )


def read_rows(reader: RowReader, addresses: Ints, with_vectors: bool) -> pa.Table:
    columns = [addresses, *reader.take_columns(addresses, *NAME_COLUMNS)]
    rows = pa.table(columns, ["address", *NAME_COLUMNS])
    if with_vectors:
        return rows.append_column("vector", matrix_to_bytes(reader.read_vectors(addresses)))
    return rows


def find_distinct(addresses: Ints) -> Ints:
    """Return the distinct `addresses`, ascending. `np.unique` hashes, which is slower here."""
    addresses = np.sort(addresses)
    return addresses.compress(np.diff(addresses, prepend=-1) != 0)


class PrefetchedRows:
    """The rows of `tables`, by address. An address may occur in several of them."""

    def __init__(self, tables: Sequence[pa.Table]) -> None:
        self._table = pa.concat_tables(tables).combine_chunks()
        addresses = self._table["address"].to_numpy()
        self._order = np.argsort(addresses, kind="stable")  # which merges ascending runs
        self._sorted_addresses = addresses[self._order]
        self.column_names = self._table.column_names

    def take_rows(self, addresses: Ints, columns: Sequence[str] = ()) -> pa.Table:
        """Return `columns`, by default all, for each of `addresses`, which must be present."""
        indices = self._order[np.searchsorted(self._sorted_addresses, addresses)]
        return self._table.select(columns or self.column_names).take(indices)


class PrefetchedRowReader(RowReader):
    """Serves the columns that `rows` has, and reads the others."""

    def __init__(self, snapshot: Snapshot, cache_bytes: int, rows: PrefetchedRows) -> None:
        super().__init__(snapshot, cache_bytes)
        self._prefetched_rows = rows

    def take_columns(self, addresses: Ints, *columns: str) -> list[pa.Array]:
        if not set(columns).issubset(NAME_COLUMNS):
            return super().take_columns(addresses, *columns)
        return list(map(to_contiguous, self._prefetched_rows.take_rows(addresses, columns).columns))

    def read_vectors(self, addresses: Ints) -> Floats:
        if "vector" not in self._prefetched_rows.column_names:
            return super().read_vectors(addresses)
        return np.asarray(
            bytes_to_matrix(self._prefetched_rows.take_rows(addresses, ["vector"])[0])
        )
