"""Validate and convert tables of a user's own vectors."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbir.arrays import lists_to_matrix, matrix_to_bytes
from cbir.errors import CbirError
from cbir.sources.metadata import nest_metadata

MAX_DIMENSION_COUNT = 16_384


def get_dimension_count(table: pa.Table, table_name: str) -> int:
    """Return the length of the first vector, or 0 if there is none."""
    vectors = _normalize_columns(table, table_name)["vector"]
    return len(vectors[0].as_py() or ()) if len(vectors) else 0


def list_unsupported_columns(table: pa.Table, table_name: str) -> list[str]:
    """Return the columns of lists, structs or bytes, which no filter can compare."""
    predicates = (pa.types.is_nested, pa.types.is_binary, pa.types.is_large_binary)
    fields = _normalize_columns(table, table_name).drop_columns(["id", "vector"]).schema
    return [field.name for field in fields if any(each(field.type) for each in predicates)]


def convert_vectors(
    table: pa.Table, table_name: str, dimension_count: int, with_metadata: bool
) -> pa.Table:
    """Return `path` (the id as text), `vector` as bytes, and optionally `label` and `metadata`."""
    table = _normalize_columns(table, table_name)
    ids, vectors = table["id"].cast(pa.string()), table["vector"]
    if ids.null_count:
        raise CbirError(f"a row of {table_name} has no id; give every row one")
    lengths = pc.list_value_length(vectors).fill_null(0).to_numpy()
    if (is_invalid := (lengths != dimension_count) | (lengths == 0)).any():
        index = is_invalid.argmax()
        detail = f"where the first has {dimension_count}" if lengths[index] else "so it is empty"
        raise CbirError(
            f"in {table_name}, the vector of id {ids[index]} has length {lengths[index]}, "
            f"{detail}; give every row a vector of the same length"
        )
    if dimension_count > MAX_DIMENSION_COUNT:
        raise CbirError(
            f"the vectors of {table_name} are longer than {MAX_DIMENSION_COUNT:,}; reduce them"
        )
    with np.errstate(over="ignore"):
        matrix = lists_to_matrix(vectors) if len(table) else np.empty((0, 0), np.float32)
    if not (is_finite := np.isfinite(matrix).all(axis=1)).all():
        raise CbirError(
            f"in {table_name}, the vector of id {ids[is_finite.argmin()]} holds NaN, null or "
            "infinity; drop or repair that row"
        )
    rows = pa.table({"path": ids})
    metadata = table.drop_columns(["id", "vector", *list_unsupported_columns(table, table_name)])
    if with_metadata and metadata.schema:
        # `path` holds the id, so a column of that name is renamed.
        names = ["source_path" if name == "path" else name for name in metadata.column_names]
        placeholders = pa.array(np.arange(len(ids))).cast(pa.string())  # an id may be blank
        metadata = metadata.rename_columns(names).append_column("path", placeholders)
        rows = nest_metadata(metadata, table_name).set_column(0, "path", ids)
    return rows.append_column("vector", matrix_to_bytes(matrix))


def _normalize_columns(table: pa.Table, table_name: str) -> pa.Table:
    """Lower-case the column names, and require one `id` and one `vector` of numbers."""
    table = table.rename_columns([name.strip().lower() for name in table.column_names])
    if table.column_names.count("id") != 1 or table.column_names.count("vector") != 1:
        raise CbirError(
            f"{table_name} needs one id column and one vector column, and has "
            f"{', '.join(table.column_names)}; rename its columns"
        )
    vector_type = table["vector"].type
    value_type = getattr(vector_type, "value_type", pa.null())
    is_numeric = pa.types.is_floating(value_type) or pa.types.is_integer(value_type)
    if not pa.types.is_nested(vector_type) or not is_numeric:
        raise CbirError(
            f"the vector column of {table_name} holds {vector_type}; store lists of numbers"
        )
    return table
