"""Read and normalize the tables that users supply: metadata, a list of paths, or texts."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import reduce
from itertools import islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from cbir.errors import CbirError
from cbir.sources.column_types import AmbiguousCellError, infer_column_type
from cbir.sources.csv_rows import UNIT_SEPARATOR, QuoteError, get_line_index, parse_rows

_TEXT_COLUMNS = ("path", "label")
_KEY_CONTENTS = {"path": "image paths", "text": "queries"}
_DELIMITERS = UNIT_SEPARATOR + ",;\t|"  # the first reads a file of one column as whole lines
_HEADER_SEARCH_ROWS = 100
_BOM = "\ufeff"


class _Header(NamedTuple):
    line_count: int  # from the start of the file to the end of the header
    delimiter: str
    column_names: list[str]


def read_csv(data: bytes, name: str) -> pa.Table:
    """Parse the CSV file `data` into a normalized table. Error messages call the file `name`."""
    header, columns, format_location = _read_cells(data, name, "path")
    row_indices = _find_data_rows(columns[header.column_names.index("path")])
    typed_columns = []
    for column_name, column in zip(header.column_names, columns[:-1], strict=True):
        cells = column.take(row_indices)
        if column_name and column_name not in _TEXT_COLUMNS:
            try:
                # Spreadsheets use semicolons in locales whose decimal mark is the comma.
                cells = infer_column_type(cells, assume_decimal_point=header.delimiter != ";")
            except AmbiguousCellError as error:
                location = format_location(row_indices[cells.index(error.cell).as_py()].as_py())
                raise CbirError(f"{location}, column {column_name!r}: {error}") from None
        typed_columns.append(cells)
    return normalize_table(pa.table(typed_columns, names=header.column_names), name)


def read_text_csv(data: bytes, name: str) -> pa.Table:
    """Return the `text` column of the CSV file `data`, without the rows that have no value."""
    header, columns, _ = _read_cells(data, name, "text")
    has_value = reduce(pc.or_, (pc.not_equal(column, "") for column in columns))
    return select_texts(pa.table(columns[:-1], header.column_names).filter(has_value), name)


def select_texts(table: pa.Table, table_name: str) -> pa.Table:
    """Return the `text` column of `table` as strings, with "" for null."""
    names = list(map(normalize_column_name, table.column_names))
    if "text" not in names:
        raise _create_missing_column_error(table_name, "text", ", ".join(names))
    if names.count("text") > 1:
        raise CbirError(f"{table_name}: two columns are named 'text'; rename one")
    column = table[names.index("text")]
    try:
        return pa.table({"text": column.cast(pa.string()).fill_null("")})
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        raise CbirError(
            f"{table_name}: column 'text' holds {column.type} values, expected strings"
        ) from None


def normalize_table(table: pa.Table, name: str) -> pa.Table:
    """Normalize the column names of `table`, cast it to types that Spark accepts, drop empty rows.

    Idempotent. The output schema depends only on the input schema, so a large table can be
    normalized a batch at a time. Error messages call the table `name`.
    """
    columns: dict[str, pa.ChunkedArray] = {}
    column_names = map(normalize_column_name, table.column_names)
    for column_name, column in zip(column_names, table.columns, strict=True):
        if column_name in columns:
            raise CbirError(f"{name}: two columns are named {column_name!r}; rename one")
        if not column_name or column_name.startswith("__index_level_"):  # pandas' row index
            continue
        cast_column = cast_to_text if column_name in _TEXT_COLUMNS else cast_to_supported_type
        try:
            columns[column_name] = cast_column(column)
        except pa.ArrowInvalid, pa.ArrowNotImplementedError:
            raise CbirError(
                f"{name}: column {column_name!r} holds {column.type} values that cannot be "
                "stored; drop it, or make it text, numbers or dates"
            ) from None
    if "path" not in columns:
        raise _create_missing_column_error(name, "path", ", ".join(columns))
    table = pa.table(columns)
    rows_without_path = table.filter(table["path"].is_null())
    for column_name, column in zip(columns, rows_without_path.columns, strict=True):
        if values := column.drop_null()[:1].to_pylist():
            raise CbirError(
                f"{name}: the row whose {column_name} is {values[0]!r} has no path; "
                "fill it in or delete the row"
            )
    return table.filter(table["path"].is_valid()).replace_schema_metadata()


def _read_cells(
    data: bytes, name: str, key: str
) -> tuple[_Header, list[pa.Array], Callable[[int], str]]:
    """Parse a CSV file whose header has the column `key`.

    Return the header, the trimmed columns of `parse_rows`, and a function that names a row's line.
    """
    text = _decode_text(data, name)
    header = _find_header(text, name, key)
    body = text[sum(map(len, islice(_iterate_lines(text), header.line_count))) :]
    try:
        rows = parse_rows(body, header.delimiter, len(header.column_names))
    except QuoteError as error:
        line_number = header.line_count + error.line_index + 1
        raise CbirError(
            f"{name}, line {line_number}: {error}; check the quotes on that line"
        ) from None
    columns = [pc.utf8_trim_whitespace(column).combine_chunks() for column in rows.columns]

    def format_location(row_index: int) -> str:
        return f"{name}, line {header.line_count + get_line_index(rows, row_index) + 1}"

    if invalid_row := _find_invalid_row(columns, header, key):
        row_index, cause = invalid_row
        raise CbirError(f"{format_location(row_index)}: {cause}")
    return header, columns, format_location


def _decode_text(data: bytes, name: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise CbirError(
            f"{name}, line {line_number}: not UTF-8 text; save it as CSV UTF-8"
        ) from None


def _iterate_lines(text: str) -> Iterator[str]:
    """Yield the lines of `text` with their line endings, without copying all of it."""
    return (match[0] for match in re.finditer(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]+", text))


def normalize_column_name(cell: str) -> str:
    return " ".join(cell.replace(_BOM, "").split()).lower()


def _create_missing_column_error(name: str, key: str, header_text: str) -> CbirError:
    has_texts = key == "path" and re.search(r"(?i)\btext\b", header_text)
    hint = " (for a table of text queries, use `batch --text`)" if has_texts else ""
    return CbirError(
        f"{name}: no column is named {key!r} (found {header_text[:100]!r}); "
        f"give that name, in a header row, to the column of {_KEY_CONTENTS[key]}{hint}"
    )


def _find_header(text: str, name: str, key: str) -> _Header:
    """Return the first row of `text` that has the cell `key` under any candidate delimiter."""
    first_line = next((line.strip("\r\n") for line in _iterate_lines(text) if line.strip()), "")
    declared_delimiter = first_line[4:5] if first_line.lower().startswith("sep=") else ""
    headers = []
    for delimiter in _DELIMITERS + declared_delimiter:
        with suppress(csv.Error, ValueError):
            reader = csv.reader(_iterate_lines(text), delimiter=delimiter, skipinitialspace=True)
            for row in islice(reader, _HEADER_SEARCH_ROWS):
                if key in (column_names := [normalize_column_name(cell) for cell in row]):
                    while not column_names[-1]:
                        column_names.pop()
                    headers.append(_Header(reader.line_num, delimiter, column_names))
                    break
    if not headers:
        raise _create_missing_column_error(name, key, first_line)
    return min(headers, key=lambda header: header.line_count)


def _find_invalid_row(columns: list[pa.Array], header: _Header, key: str) -> tuple[int, str] | None:
    """Return the index and error of the first row with extra cells, or with values and no path."""
    has_value = [pc.not_equal(column, "") for column in columns]
    is_invalid = has_extra_cells = has_value[-1]
    if key == "path":
        has_path = has_value[header.column_names.index(key)]
        is_invalid = pc.or_(has_extra_cells, pc.and_not(reduce(pc.or_, has_value), has_path))
    if (row_index := is_invalid.index(True).as_py()) < 0:
        return None
    if not has_extra_cells[row_index].as_py():
        return row_index, "no path; fill it in or delete the row"
    return row_index, (
        f"more cells than the header's {len(header.column_names)}; name every column, and put "
        f"quotes around a value that contains {header.delimiter!r}"
    )


def _find_data_rows(paths: pa.Array) -> pa.Array:
    """Return the indices of rows that are neither empty nor the header of a concatenated file."""
    column_names = pc.ascii_lower(pc.utf8_trim_whitespace(pc.replace_substring(paths, _BOM, "")))
    return pc.indices_nonzero(pc.and_(pc.not_equal(paths, ""), pc.not_equal(column_names, "path")))


def cast_to_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    text = pc.utf8_trim_whitespace(cast_to_supported_type(column).cast(pa.string()))
    return pc.if_else(pc.equal(text, ""), None, text)


def cast_to_supported_type(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast to bool, int64, float64, string, date32 or timestamp[us]. NaN and "" become null."""
    data_type = column.type
    if pa.types.is_dictionary(data_type):
        return cast_to_supported_type(column.cast(data_type.value_type))
    if pa.types.is_boolean(data_type):
        return column
    if pa.types.is_integer(data_type):
        return column.cast(pa.int64())
    if pa.types.is_floating(data_type) or pa.types.is_decimal(data_type):
        if data_type != pa.float64():
            # Casting through text keeps a float32 0.1 equal to the 0.1 of a filter.
            column = column.cast(pa.string()).cast(pa.float64())
        return pc.if_else(pc.is_nan(column), None, column)
    if pa.types.is_date(data_type):
        return column.cast(pa.date32(), safe=False)
    if pa.types.is_timestamp(data_type):
        return column.cast(pa.timestamp("us"), safe=False)
    text = column.cast(pa.string())
    return pc.if_else(pc.equal(text, ""), None, text)
