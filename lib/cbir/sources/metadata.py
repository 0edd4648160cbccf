"""An image's `label` and `metadata` columns."""

import pyarrow as pa
import pyarrow.compute as pc

from cbir.sources.tables import normalize_table


def nest_metadata(table: pa.Table, table_name: str) -> pa.Table:
    """Normalize a user's `table`, and move all columns but `path` and `label` into a struct.

    Inside `metadata`, a user's column cannot collide with a stored one.
    """
    table = normalize_table(table, table_name)
    top_level_names = [name for name in ("path", "label") if name in table.column_names]
    metadata, rows = table.drop_columns(top_level_names), table.select(top_level_names)
    return rows.append_column("metadata", metadata.to_struct_array()) if metadata.schema else rows


def get_default_labels(rows: pa.Table, container_paths: pa.Array | None = None) -> pa.ChunkedArray:
    """Return the name of the parent directory of each `path`. A container is not a directory.

    `container_paths` are by default those in the `locator` column.
    """
    if container_paths is None:
        container_paths = pc.struct_field(rows["locator"], "container").drop_null()
    parts = pc.extract_regex(rows["path"], r"(?s)^(?P<parent>(?:.*/)?(?P<label>[^/]+))/[^/]*$")
    is_in_root = pc.is_in(pc.struct_field(parts, "parent"), container_paths)
    return pc.if_else(is_in_root, None, pc.struct_field(parts, "label"))
