"""The Parquet encoding of every file that cbir writes."""

import pyarrow as pa
import pyarrow.parquet as pq


def encode_parquet(table: pa.Table, row_group_size: int | None = None) -> pa.Buffer:
    """Encode `table` with page checksums. Only strings are compressed: other data gains little."""
    string_columns = [field.name for field in table.schema if pa.types.is_string(field.type)]
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        row_group_size=row_group_size,
        compression=dict.fromkeys(string_columns, "snappy"),
        use_dictionary=[name for name in string_columns if name not in ("path", "query")],
        write_statistics=False,
        write_page_checksum=True,
        store_schema=False,
    )
    return sink.getvalue()
