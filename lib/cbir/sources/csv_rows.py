"""Split the body of a CSV file into text cells with `pyarrow.csv`.

pyarrow needs rows of one length, treats a quote after a space as text, accepts unbalanced quotes
and reports no line numbers. This module covers those four cases.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

UNIT_SEPARATOR = "\x1f"  # a delimiter that does not occur in typed text

_LINE_BREAK_PATTERN = r"\r\n|\r|\n"
_MAX_BLOCK_BYTES = 1 << 30


class QuoteError(Exception):
    """A quoted cell is malformed. It starts on line `line_index` of the text, counting from 0."""

    def __init__(self, cause: str, line_index: int) -> None:
        super().__init__(cause)
        self.line_index = line_index


def parse_rows(text: str, delimiter: str, column_count: int) -> pa.Table:
    """Return every row of `text`, empty ones included, as `column_count` + 1 string columns.

    Short rows are padded with "". The last column concatenates the cells beyond `column_count`.
    """
    text = _remove_initial_spaces(text, delimiter)
    _check_quotes(text, delimiter)
    if delimiter.isascii():
        return _parse_ragged_rows(text, delimiter, column_count)
    # pyarrow's delimiter is one byte.
    rows = _parse_ragged_rows(text.replace(delimiter, UNIT_SEPARATOR), UNIT_SEPARATOR, column_count)
    columns = [pc.replace_substring(column, UNIT_SEPARATOR, delimiter) for column in rows.columns]
    return pa.table(columns, names=rows.column_names)


def get_line_index(rows: pa.Table, row_index: int) -> int:
    """Return the line, counting from 0, on which row `row_index` of `parse_rows` starts."""
    return row_index + sum(
        pc.sum(pc.count_substring_regex(column, _LINE_BREAK_PATTERN), min_count=0).as_py()
        for column in rows[:row_index].columns
    )


def _remove_initial_spaces(text: str, delimiter: str) -> str:
    """Remove the spaces that start a cell, where they would change how `text` is split."""
    if ' "' not in text and delimiter != " ":
        return text
    cell_start = rf"(?<![^{re.escape(delimiter)}\r\n])"
    return re.sub(rf'{cell_start}(?: *+("(?:[^"]++|"")*+"?)| ++)', r"\1", text)


def _check_quotes(text: str, delimiter: str) -> None:
    """Raise `QuoteError` for a quoted cell that is not closed, or has text after its end."""
    if '"' not in text:
        return
    content = rf"[^{re.escape(delimiter)}\r\n]"
    quoted_cell = r'"(?:[^"]++|"")*+"'
    # A quote that does not start a cell is literal, as in `5" disk`.
    valid_prefix = re.match(rf'(?:[^"]++|(?<={content})"|{quoted_cell}(?!{content}))*+', text)
    assert valid_prefix is not None
    if (offset := valid_prefix.end()) == len(text):
        return
    cause = "unexpected end of data"
    if re.compile(quoted_cell).match(text, offset):
        expected = "end of line" if delimiter == UNIT_SEPARATOR else f"'{delimiter}'"
        cause = f"{expected} expected after '\"'"
    raise QuoteError(cause, len(re.findall(_LINE_BREAK_PATTERN, text[:offset])))


def _parse_ragged_rows(text: str, delimiter: str, column_count: int) -> pa.Table:
    """Parse the rows of each length separately, and merge them in their original order."""
    deferred_indices: dict[int, list[int]] = defaultdict(list)
    deferred_texts: dict[int, list[str]] = defaultdict(list)

    def defer_row(row: pyarrow.csv.InvalidRow) -> str:
        deferred_indices[row.actual_columns].append(row.number - 2)  # see `_parse_uniform_rows`
        deferred_texts[row.actual_columns].append(row.text)
        return "skip"

    resize_rows = partial(_resize_rows, column_count=column_count)
    tables = [resize_rows(_parse_uniform_rows(text, delimiter, column_count, defer_row))]
    if not deferred_texts:
        return tables[0]
    for cell_count, row_texts in deferred_texts.items():
        tables.append(resize_rows(_parse_uniform_rows("\n".join(row_texts), delimiter, cell_count)))
    rows = pa.concat_tables(tables)
    indices = np.concatenate(list(deferred_indices.values()))
    indices = np.concatenate([np.delete(np.arange(len(rows)), indices), indices])
    return rows.take(np.argsort(indices))


def _parse_uniform_rows(
    text: str,
    delimiter: str,
    cell_count: int,
    invalid_row_handler: Callable[[pyarrow.csv.InvalidRow], str] | None = None,
) -> pa.Table:
    """Parse the rows of `cell_count` cells, and pass the others to `invalid_row_handler`."""
    # pyarrow rejects empty input and strips a leading BOM, so row number 1 is an added empty row.
    data = b"\n" + text.encode()
    names = [str(index) for index in range(cell_count)]
    rows = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(
            column_names=names,
            use_threads=False,  # with threads, invalid rows have no number
            block_size=min(len(data), _MAX_BLOCK_BYTES),  # a row must fit in a block
        ),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=invalid_row_handler,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    return rows[1:]


def _resize_rows(rows: pa.Table, column_count: int) -> pa.Table:
    columns, extra_columns = rows.columns[:column_count], rows.columns[column_count:]
    if extra_columns:
        columns.append(pc.binary_join_element_wise(*extra_columns, " "))
    columns += [pa.repeat("", len(rows))] * (column_count + 1 - len(columns))
    return pa.table(columns, names=[str(index) for index in range(len(columns))])
