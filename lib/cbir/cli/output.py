"""Print results on stdout and messages on stderr. A file's name is data in every format."""

import csv
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from math import isfinite
from typing import Any

from cbir.cli.options import OutputFormat
from cbir.formatting import escape_unprintable

Row = Mapping[str, Any]

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def print_message(message: str) -> None:
    print(escape_unprintable(message), file=sys.stderr, flush=True)


def print_rows(rows: Iterable[Row], columns: Sequence[str], output_format: OutputFormat) -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    if output_format is OutputFormat.json:
        for row in rows:
            print(json.dumps({name: _convert_to_json(value) for name, value in row.items()}))
    elif output_format is OutputFormat.csv:
        writer = csv.writer(sys.stdout)
        writer.writerow(map(_escape_formula, columns))
        writer.writerows([_escape_formula(row[column]) for column in columns] for row in rows)
    else:
        _print_table(list(rows), columns)


def print_record(row: Row, output_format: OutputFormat) -> None:
    """Print one `row`. As a table, it has a line for each field."""
    if output_format is OutputFormat.table:
        width = max(map(len, row))
        for key, value in row.items():
            print(f"{key:{width}}  {_format_cell(value)}")
    else:
        print_rows([row], list(row), output_format)


def _convert_to_json(value: Any) -> Any:
    """JSON has no date and no infinity."""
    if isinstance(value, float):
        return value if isfinite(value) else None
    return value.isoformat() if isinstance(value, date) else value


def _escape_formula(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe leads it."""
    if isinstance(value, dict | list):
        return json.dumps(value)
    return (
        f"'{value}"
        if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_PREFIXES)
        else value
    )


def _format_cell(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {seconds:.2f}" for key, seconds in value.items())
    if isinstance(value, list):  # a box, as --crop takes it
        return ",".join(map(str, value))
    if isinstance(value, float):
        return f"{value:.4f}"
    return "" if value is None else escape_unprintable(str(value))


def _print_table(rows: Sequence[Row], columns: Sequence[str]) -> None:
    """Print aligned columns that are never wrapped or cut, so a path can be copied whole."""
    from rich.cells import cell_len

    lines = [list(columns), *([_format_cell(row[column]) for column in columns] for row in rows)]
    widths = [max(map(cell_len, cells)) for cells in zip(*lines, strict=True)]
    numeric_flags = [
        any(isinstance(row[column], int | float) for row in rows) for column in columns
    ]
    for line_index, line in enumerate(lines):
        paddings = [
            " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)
        ]
        cells = zip(line, paddings, numeric_flags, strict=True)
        text = "  ".join(
            padding + cell if is_numeric else cell + padding for cell, padding, is_numeric in cells
        ).rstrip()
        print(f"\x1b[1m{text}\x1b[0m" if line_index == 0 and sys.stdout.isatty() else text)
