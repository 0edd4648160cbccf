"""Read a Parquet file that has a column of images, as `datasets` and img2dataset write it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, groupby
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cbir.errors import UnreadableImageError
from cbir.filesystem import Directory
from cbir.images import file_types
from cbir.sources import datasets
from cbir.sources.containers.members import (
    MAX_EXPANSION_RATIO,
    DamagedContainerError,
    FormatErrorTranslator,
    Locator,
    Member,
    Split,
    check_expansion,
)
from cbir.sources.tables import cast_to_supported_type

MAX_UNCHECKED_ROW_GROUP_BYTES = 256 << 20

_IMAGE_COLUMN_NAMES = ("image", "img", "jpg", "jpeg", "png", "webp")
_BATCH_BYTES = 4 << 20
_MAX_BATCH_ROW_COUNT = 64
_BUFFER_BYTES = 1 << 20
_SAMPLE_ROW_COUNT = 32

_translated_errors = FormatErrorTranslator(
    "Parquet", DamagedContainerError, pa.ArrowException, ValueError
)


def has_image_column(directory: Directory, name: str) -> bool:
    """Raises `DamagedContainerError` or `OSError` if the footer cannot be read."""
    with _translated_errors, directory.open(name) as stream:
        return _find_image_column(_open_file(stream)) is not None


def read_split(directory: Directory, split: Split) -> Iterator[Member]:
    """Yield the rows of `split`, then raise if a row group could not be read."""
    name = split.container
    with _translated_errors, directory.open(name) as footer_stream:
        file = _open_file(footer_stream)
        column, metadata = _find_image_column(file), file.metadata
    if column is None:
        yield from [Member(name, "ignored")] * (split.split_index == 0)
        return
    fields = [field for field in file.schema_arrow if _is_scalar(field.type)]
    columns = [column, *(field.name for field in fields)]
    class_names = _get_class_names(file.schema_arrow)
    partition_values = datasets.parse_partitions([name], name)[name]
    row_ranges = _select_row_ranges(metadata, split, can_reread=not directory.is_remote)
    spans = [_get_byte_range(metadata.row_group(index)) for index in row_ranges] or [(0, 0)]
    span = min(start for start, _ in spans), max(stop for _, stop in spans)
    errors = []
    with directory.open_stream(name, span, split.size) as stream:
        file = _open_file(stream, metadata)
        for group_index, rows in row_ranges.items():
            try:
                for first_row, table in _iterate_tables(file, group_index, rows, columns):
                    table = datasets.append_partition_columns(table, partition_values)
                    with _translated_errors:
                        samples = _convert_values(table, column, class_names)
                    yield from _create_members(split, first_row, table[column], samples)
            except DamagedContainerError as error:
                errors.append(error)
    if errors:
        raise errors[0]


def read_contents(directory: Directory, locators: Sequence[Locator]) -> Iterator[bytes]:
    """Yield the content of `locators`, which are distinct and ascending rows of one file."""
    with _translated_errors, directory.open(locators[0].container) as stream:
        file = _open_file(stream)
        column, offsets = _find_image_column(file), _get_row_offsets(file.metadata)
        if column is None or locators[-1].offset >= offsets[-1]:
            raise UnreadableImageError(
                f"its container has {offsets[-1] if column else 0:,} rows of images"
            )
        for group_index, group in groupby(
            (locator.offset for locator in locators),
            lambda row: int(np.searchsorted(offsets, row, side="right")) - 1,
        ):
            rows = np.array(list(group))
            row_range = range(rows[0], rows[-1] + 1)
            for first_row, table in _iterate_tables(file, group_index, row_range, [column]):
                indices = rows[(rows >= first_row) & (rows < first_row + len(table))] - first_row
                values = _get_bytes(table[column]).take(indices)
                yield from (content or b"" for content in values.to_pylist())


def _open_file(stream: IO[bytes], metadata: pq.FileMetaData | None = None) -> pq.ParquetFile:
    return pq.ParquetFile(stream, metadata=metadata, buffer_size=_BUFFER_BYTES, pre_buffer=False)


def _is_binary(data_type: pa.DataType) -> bool:
    return data_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_scalar(data_type: pa.DataType) -> bool:
    is_opaque = isinstance(data_type, pa.BaseExtensionType | pa.FixedSizeBinaryType)
    return not (pa.types.is_nested(data_type) or _is_binary(data_type) or is_opaque)


def _holds_bytes(data_type: pa.DataType) -> bool:
    if pa.types.is_struct(data_type):
        return "bytes" in data_type.names and _is_binary(data_type.field("bytes").type)
    return _is_binary(data_type)


def _get_bytes(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.struct_field(column, "bytes") if pa.types.is_struct(column.type) else column


def _find_image_column(file: pq.ParquetFile) -> str | None:
    """Return the first column of bytes that its name, its declared type or its values identify."""
    features = _get_features(file.schema_arrow)
    names: list[str] = [field.name for field in file.schema_arrow if _holds_bytes(field.type)]
    for name in names:
        if name.lower() in _IMAGE_COLUMN_NAMES or features.get(name, {}).get("_type") == "Image":
            return name
    if names and file.metadata.num_rows:
        rows = range(min(_SAMPLE_ROW_COUNT, file.metadata.row_group(0).num_rows))
        for _, table in _iterate_tables(file, 0, rows, names):
            for name in names:
                contents = _get_bytes(table[name]).drop_null().to_pylist()
                if any(
                    file_types.has_image_signature(c[: file_types.HEADER_BYTES]) for c in contents
                ):
                    return name
    return None


def _get_features(schema: pa.Schema) -> dict[str, dict[str, Any]]:
    """Return the column types that `datasets` declares in the metadata of `schema`."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    return {}


def _get_class_names(schema: pa.Schema) -> dict[str, pa.Array]:
    return {
        name: pa.array(map(str, feature["names"]), pa.string())
        for name, feature in _get_features(schema).items()
        if feature.get("_type") == "ClassLabel"
        and isinstance(feature.get("names"), list)
        and name in schema.names
        and pa.types.is_integer(schema.field(name).type)
    }


def _get_row_offsets(metadata: pq.FileMetaData) -> list[int]:
    counts = (metadata.row_group(index).num_rows for index in range(metadata.num_row_groups))
    return list(accumulate(counts, initial=0))


def _get_byte_range(group: pq.RowGroupMetaData) -> tuple[int, int]:
    chunks = [group.column(index) for index in range(group.num_columns)]
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks)
    return start, start + sum(chunk.total_compressed_size for chunk in chunks)


def _select_row_ranges(
    metadata: pq.FileMetaData, split: Split, can_reread: bool
) -> dict[int, range]:
    """Return the rows of `split` by row group.

    A row group is read from its start, so splits share one only if `can_reread` and it is large.
    """
    offsets = np.array(_get_row_offsets(metadata))
    bounds = np.array([split.split_index, split.split_index + 1]) * offsets[-1] // split.split_count
    if not can_reread or metadata.num_row_groups >= split.split_count:
        bounds = offsets[offsets.searchsorted(bounds)]
    starts, stops = np.maximum(offsets[:-1], bounds[0]), np.minimum(offsets[1:], bounds[1])
    return {i: range(starts[i], stops[i]) for i in np.flatnonzero(starts < stops).tolist()}


def _iterate_tables(
    file: pq.ParquetFile, group_index: int, rows: range, columns: list[str]
) -> Iterator[tuple[int, pa.Table]]:
    """Yield `rows`, which lie in one row group, in small tables with their first row's number."""
    group = file.metadata.row_group(group_index)
    start, stop = _get_byte_range(group)
    size, stored_size = group.total_byte_size, stop - start
    if size > max(MAX_UNCHECKED_ROW_GROUP_BYTES, MAX_EXPANSION_RATIO * stored_size):
        raise DamagedContainerError(
            f"over the limit of expansion: row group {group_index} has {size:,} bytes from "
            f"{stored_size:,}"
        )
    # A dictionary stores equal values once, so the mean size can be far below that of each row.
    is_repetitive = size > MAX_EXPANSION_RATIO * stored_size
    batch_size = _BATCH_BYTES * group.num_rows // max(size, 1)
    batch_size = 1 if is_repetitive else min(max(batch_size, 1), _MAX_BATCH_ROW_COUNT)
    offset = sum(file.metadata.row_group(index).num_rows for index in range(group_index))
    with _translated_errors:
        for batch in file.iter_batches(batch_size, [group_index], columns, use_threads=False):
            first_row = max(offset, rows.start)
            if first_row < offset + len(batch):
                yield first_row, pa.table(batch[first_row - offset : rows.stop - offset])
            if (offset := offset + len(batch)) >= rows.stop:
                return
        raise ValueError(f"row group {group_index} has fewer rows than its footer states")


def _convert_values(
    table: pa.Table, image_column: str, class_names: dict[str, pa.Array]
) -> list[dict[str, Any]]:
    """Return each row's other columns. Without a `label`, the first column of classes is one."""
    columns = {}
    image_type = table[image_column].type
    if pa.types.is_struct(image_type) and "path" in image_type.names:
        columns["path"] = pc.struct_field(table[image_column], "path")
    for name, column in zip(table.column_names, table.columns, strict=True):
        if (names := class_names.get(name)) is not None:
            is_class = pc.and_(pc.greater_equal(column, 0), pc.less(column, len(names)))
            columns[name] = names.take(pc.if_else(is_class, column, None))  # -1 is unlabelled
        elif name != image_column:
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                columns[name] = column.cast(pa.string()) if column.type == pa.uint64() else column
                columns[name] = cast_to_supported_type(column)
    if class_names and "label" not in map(str.lower, columns):
        columns["label"] = columns[next(iter(class_names))]
    return pa.table(columns).to_pylist() or [{}] * len(table)


def _create_members(
    split: Split, first_row: int, images: pa.ChunkedArray, samples: list[dict[str, Any]]
) -> Iterator[Member]:
    contents = (value.as_py() for value in _get_bytes(images))
    for row, (content, values) in enumerate(zip(contents, samples, strict=True), first_row):
        size = len(content or b"")
        locator = Locator(split.container, "parquet", row, size, size)
        member = Member(f"{split.container}/{row}", "image", split.modified_time, locator)
        try:
            check_expansion(size, split.size)
            if content is None:
                raise UnreadableImageError("the row has no image bytes")
            member.content, member.values = content, values
        except UnreadableImageError as error:
            member.status, member.reason = "skipped", str(error)
        yield member
