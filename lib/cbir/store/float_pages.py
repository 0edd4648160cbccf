"""Read a Parquet column of equal-length float32 lists straight from its data pages.

pyarrow decodes a repetition level and a definition level for each float, which takes several times
as long as reading the bytes. The pages that cbir writes end with the floats as they are in memory.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from zlib_ng.zlib_ng import crc32

from cbir.arrays import Floats
from cbir.store.thrift import ColumnChunk, parse_struct

# From parquet.thrift: the field ids of `PageHeader` and `DataPageHeaderV2`, and `Encoding.PLAIN`.
_STORED_SIZE, _CRC, _DATA_PAGE_V2 = 3, 4, 8
_VALUE_COUNT, _NULL_COUNT, _ROW_COUNT, _ENCODING, _DEFINITION_SIZE, _REPETITION_SIZE = range(1, 7)
_PLAIN = 0
_MAX_HEADER_BYTES = 128


def read_float_matrix(
    stream: pa.NativeFile, chunks: Sequence[ColumnChunk], row_count: int
) -> Floats | None:
    """Return the `row_count` lists in `chunks` as a matrix, after verifying the page checksums.

    Returns None if a page is encoded differently or fails a check. pyarrow then reads the column,
    or reports the damage.
    """
    value_count = sum(chunk.value_count for chunk in chunks)
    if row_count <= 0 or value_count % row_count or not 0 < 4 * value_count < stream.size():
        return None
    # Unlike NumPy's, Arrow's allocator reuses large blocks, which avoids a fault per memory page.
    matrix = np.frombuffer(pa.allocate_buffer(4 * value_count), np.float32).reshape(row_count, -1)
    start_row = 0
    for chunk in chunks:
        if not chunk.is_uncompressed_float:
            return None
        offset = chunk.start
        while offset < chunk.end:
            if not (page_row_count := _read_page(stream, offset, matrix[start_row:])):
                return None
            offset, start_row = stream.tell(), start_row + page_row_count
    return matrix if start_row == row_count else None


def _read_page(stream: pa.NativeFile, offset: int, destination: Floats) -> int:
    """Read the page at `offset` into the first rows of `destination`. Return their count, or 0."""
    try:
        header, header_size = parse_struct(stream.read_at(_MAX_HEADER_BYTES, offset), 0)
        page, expected_crc = header[_DATA_PAGE_V2], header[_CRC] & 0xFFFFFFFF
        rows = destination[: page[_ROW_COUNT]]
        level_size = page[_DEFINITION_SIZE] + page[_REPETITION_SIZE]
        stored_size, expected_size = header[_STORED_SIZE], level_size + 4 * page[_VALUE_COUNT]
        is_plain = (page[_ENCODING], page[_NULL_COUNT]) == (_PLAIN, 0)
        fits_rows = len(rows) and (page[_ROW_COUNT], page[_VALUE_COUNT]) == (len(rows), rows.size)
    except LookupError, TypeError:
        return 0
    if is_plain and stored_size != expected_size:  # pyarrow would return misaligned floats
        raise ValueError(f"a page has {stored_size:,} bytes, expected {expected_size:,}")
    if not (is_plain and fits_rows and level_size >= 0 and offset + stored_size < stream.size()):
        return 0
    stream.seek(offset + header_size)
    level_crc = crc32(stream.read(level_size))
    content = rows.data.cast("B")
    stream.readinto(content)
    return len(rows) if crc32(content, level_crc) == expected_crc else 0
