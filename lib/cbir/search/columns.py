"""`--columns`: stored values that are returned with each hit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cbir.arrays import Ints
from cbir.config import convert_to_texts
from cbir.errors import UsageError
from cbir.search.filters import BUILT_IN_COLUMN_TYPES
from cbir.store.manifest import Manifest
from cbir.store.rows import RowReader

_BUILT_IN_TYPES = BUILT_IN_COLUMN_TYPES | {"cluster": "int32"}


class Column(NamedTuple):
    name: str
    type_name: str
    is_metadata: bool  # a field of the `metadata` struct, not a built-in column


def list_columns(manifest: Manifest) -> dict[str, Column]:
    """Return the columns by name. One of the metadata shadows a built-in one."""
    built_in = {name: Column(name, type_name, False) for name, type_name in _BUILT_IN_TYPES.items()}
    return built_in | {c[0]: Column(c[0], c[1], True) for c in manifest.metadata_columns}


def parse_columns(
    names: str | Sequence[str] | None, manifest: Manifest, result_names: Sequence[str]
) -> list[Column]:
    """Resolve `names`, each a column or a comma-separated list, less those of `result_names`."""
    if not (texts := convert_to_texts("columns", names or (), "name")):
        return []
    available, selected = list_columns(manifest), dict[str, Column]()
    for text in (each.strip().lower() for each in texts):
        for name in [text] if text in available else filter(None, map(str.strip, text.split(","))):
            if name not in available and name not in result_names:
                raise UsageError(f"unknown column {name!r}; expected one of {', '.join(available)}")
            if name not in result_names:
                selected[name] = available[name]
            elif name in available and available[name].is_metadata:
                raise UsageError(
                    f"the metadata column {name!r} has the name of a column of the result; "
                    "rename it in the metadata file, and run `cbir index`"
                )
    return list(selected.values())


def create_column_fields(columns: Sequence[Column]) -> list[pa.Field]:
    return [pa.field(column.name, pa.type_for_alias(column.type_name)) for column in columns]


def read_columns(row_reader: RowReader, addresses: Ints, columns: Sequence[Column]) -> pa.Table:
    """Return `columns` of the rows at `addresses`."""
    if not len(addresses):
        return pa.schema(create_column_fields(columns)).empty_table()
    stored_names = {"metadata" if column.is_metadata else column.name for column in columns}
    names = sorted(stored_names - {"cluster"})
    arrays = dict(
        zip(names, row_reader.take_columns(addresses, *names) if names else (), strict=True)
    )
    if "cluster" in stored_names:
        arrays["cluster"] = pa.array(row_reader.snapshot.get_clusters(addresses).astype(np.int32))
    return pa.table(
        {
            c.name: arrays["metadata"].field(c.name) if c.is_metadata else arrays[c.name]
            for c in columns
        }
    )


def append_columns(table: pa.Table, values: pa.Table) -> pa.Table:
    return pa.table([*table.columns, *values.columns], table.column_names + values.column_names)
