"""Parse the parts of Parquet's Thrift metadata that pyarrow does not expose safely.

It has no API for page headers, and `RowGroupMetaData.column` aborts the process on some damaged
footers. The field ids are those of parquet.thrift, and the encoding is Thrift's compact protocol.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

_TRUE, _FALSE, _INT16, _INT64, _BINARY, _LIST, _STRUCT = 1, 2, 4, 6, 8, 9, 12
_FILE_ROW_GROUPS, _CHUNK_METADATA = 4, 3
_TYPE, _CODEC, _VALUE_COUNT, _STORED_SIZE, _DATA_OFFSET, _DICTIONARY_OFFSET = 1, 4, 5, 7, 9, 11
_FLOAT, _UNCOMPRESSED = 4, 0


class ColumnChunk(NamedTuple):
    start: int
    end: int
    value_count: int
    is_uncompressed_float: bool


def locate_chunks(
    stream: pa.NativeFile, footer_size: int, group_indices: Sequence[int], leaf_indices: list[int]
) -> list[ColumnChunk]:
    """Return the chunks of the leaf columns `leaf_indices`, for each of `group_indices`.

    The result is empty if the footer is not as expected. Parsing stops after the last such chunk.
    """
    try:
        footer = stream.read_at(footer_size, max(stream.size() - 8 - footer_size, 0))
        groups = _parse_row_groups(
            footer, max(group_indices, default=0), max(leaf_indices, default=0)
        )
        chunks = [
            _to_column_chunk(groups[group_index][leaf_index][_CHUNK_METADATA])
            for group_index in group_indices
            for leaf_index in leaf_indices
        ]
        return chunks if all(0 < c.start < c.end <= stream.size() for c in chunks) else []
    except LookupError, TypeError:
        return []


def parse_struct(data: bytes, position: int, stop_id: int = 0) -> tuple[dict[int, Any], int]:
    """Return the fields by id from `position`, and the end of the struct or the value of `stop_id`.

    Invalid data raises `IndexError` or `TypeError`.
    """
    fields: dict[int, Any] = {}
    field_id = 0
    while header := data[position]:
        field_id += header >> 4
        position += 1
        if field_id == stop_id:
            return fields, position
        if _INT16 <= header & 15 <= _INT64 and (byte := data[position]) < 128:  # the usual case
            fields[field_id], position = (byte >> 1) ^ -(byte & 1), position + 1
        elif header & 15 > _FALSE:
            fields[field_id], position = _parse_value(data, position, header & 15)
        else:
            fields[field_id] = header & 15 == _TRUE
    return fields, position + 1


def _parse_row_groups(footer: bytes, last_group: int, last_leaf: int) -> list[list[Any]]:
    """Return each row group's `ColumnChunk` structs, up to `last_leaf` of `last_group`."""
    _, position = parse_struct(footer, 0, stop_id=_FILE_ROW_GROUPS)
    _, _, position = _parse_list_header(footer, position)
    groups = []
    for _ in range(last_group):
        group, position = parse_struct(footer, position)
        groups.append(group[1])
    _, position = parse_struct(footer, position, stop_id=1)
    _, _, position = _parse_list_header(footer, position)
    return [*groups, _parse_elements(footer, position, _STRUCT, last_leaf + 1)[0]]


def _to_column_chunk(metadata: dict[int, Any]) -> ColumnChunk:
    start = metadata.get(_DICTIONARY_OFFSET) or metadata[_DATA_OFFSET]
    is_uncompressed_float = (metadata[_TYPE], metadata[_CODEC]) == (_FLOAT, _UNCOMPRESSED)
    end = start + metadata[_STORED_SIZE]
    return ColumnChunk(start, end, metadata[_VALUE_COUNT], is_uncompressed_float)


def _parse_value(data: bytes, position: int, value_type: int) -> tuple[Any, int]:
    if _INT16 <= value_type <= _INT64:
        value, position = _parse_varint(data, position)
        return (value >> 1) ^ -(value & 1), position
    if value_type == _STRUCT:
        return parse_struct(data, position)
    if value_type == _BINARY:
        size, position = _parse_varint(data, position)
        return data[position : position + size], position + size
    if value_type == _LIST:
        element_type, count, position = _parse_list_header(data, position)
        return _parse_elements(data, position, element_type, count)
    raise TypeError(f"unsupported Thrift type {value_type}")


def _parse_list_header(data: bytes, position: int) -> tuple[int, int, int]:
    """Return the element type, the element count and the position of the first element."""
    count, element_type = divmod(data[position], 16)
    if count == 15:
        return element_type, *_parse_varint(data, position + 1)
    return element_type, count, position + 1


def _parse_elements(
    data: bytes, position: int, element_type: int, count: int
) -> tuple[list[Any], int]:
    elements = []
    for _ in range(count):
        element, position = _parse_value(data, position, element_type)
        elements.append(element)
    return elements, position


def _parse_varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[position]) > 127:
        value |= (byte & 127) << shift
        position, shift = position + 1, shift + 7
    return value | byte << shift, position + 1
