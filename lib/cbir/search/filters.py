"""`--where 'COLUMN OP VALUE'`. A value is parsed as its column's type, and is never executed."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import partial
from math import isfinite
from typing import Any
from unicodedata import normalize

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cbir.errors import UsageError
from cbir.search.filter_syntax import SYNTAX_HINT, Comparison, split_condition

BUILT_IN_COLUMN_TYPES = {
    "path": "string",
    "label": "string",
    "width": "int32",
    "height": "int32",
    "file_size": "int64",
    "date_taken": "timestamp[us]",
    "format": "string",
}
_ARROW_FUNCTIONS = {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
_BYTES_PER_UNIT = {
    "b": 1,
    "kb": 10**3,
    "mb": 10**6,
    "gb": 10**9,
    "kib": 2**10,
    "mib": 2**20,
    "gib": 2**30,
}
_BOOLEAN_LITERALS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class Condition:
    column: str
    is_metadata: bool  # a field of the `metadata` struct, not a built-in column
    operator: str
    intervals: tuple[tuple[Any, Any], ...]  # each value's bounds; a date is a whole period
    comparison: Comparison = field(compare=False)

    def match_values(self, values: pa.Array) -> NDArray[np.bool_]:
        """Return a mask of the `values` that satisfy the condition. As in SQL, no null does."""
        import pyarrow.compute as pc

        values = self._cast_column(values)
        start, end = self.intervals[0]
        if self.operator == "~":
            result = pc.match_substring(values, start, ignore_case=True)
        elif self.operator in _ARROW_FUNCTIONS:
            bound = start if self.operator in ("<", ">=") else end
            result = pc.call_function(_ARROW_FUNCTIONS[self.operator], [values, pa.scalar(bound)])
        else:
            is_member = self._match_intervals(values)
            result = pc.invert(is_member) if self.operator == "!=" else is_member
        return np.asarray(pc.and_kleene(result, values.is_valid()))

    def check_ambiguous_values(self, chunks: Iterable[pa.Array]) -> None:
        """Raise `UsageError` unless each ambiguous value occurs in `chunks`, the whole column.

        Only the data distinguishes the value `rock and roll` from the expression `cat and dog`.
        """
        missing_values = {normalize("NFD", value) for value in self.comparison.ambiguous_values}
        chunks = iter(chunks)
        while missing_values and (chunk := next(chunks, None)) is not None:
            if self.operator != "~":
                matches = replace(self, operator="in").match_values(chunk)
                missing_values.difference_update(
                    self._cast_column(chunk.filter(matches)).to_pylist()
                )
            elif self.match_values(chunk).any():
                return
        if missing_values:
            raise UsageError(
                f"the --where value {normalize('NFC', min(missing_values))!r} looks like a list, "
                f"an expression or a pattern, and no indexed {self.column} has it; {SYNTAX_HINT}"
            )

    def _cast_column(self, values: pa.Array) -> pa.Array:
        """Convert `values` to the type and Unicode form of `intervals`."""
        import pyarrow.compute as pc

        operand = self.intervals[0][0]
        if isinstance(operand, datetime):
            return values.cast(pa.timestamp("us"))
        if isinstance(operand, bool):
            return values
        if isinstance(operand, str):
            is_ascii = all(text.isascii() for text, _ in self.intervals)
            return values if is_ascii else pc.utf8_normalize(values, "NFD")
        if pa.types.is_integer(values.type) and all(
            type(start) is int for start, _ in self.intervals
        ):
            return values.cast(pa.int64())
        # `is_in` compares floats by their bits. Adding zero turns -0.0 into 0.0.
        return pc.add(values.cast(pa.float64(), safe=False), 0.0)

    def _match_intervals(self, values: pa.Array) -> pa.Array:
        """Return a mask of the `values` in any of `intervals`. It is arbitrary for a null."""
        import pyarrow.compute as pc

        starts, ends = zip(*self.intervals, strict=True)
        if pa.types.is_timestamp(values.type):
            # Periods may overlap: an instant is in one if more have started than have ended.
            instants = values.to_numpy(zero_copy_only=False)
            start_counts = np.sort(np.array(starts, instants.dtype)).searchsorted(instants, "right")
            end_counts = np.sort(np.array(ends, instants.dtype)).searchsorted(instants, "left")
            return pa.array(start_counts > end_counts)
        is_float = pa.types.is_floating(values.type)
        value_set = [start + 0.0 for start in starts] if is_float else starts
        return pc.is_in(values, pa.array(value_set, values.type))


def parse_condition(text: str, metadata_types: Mapping[str, str]) -> Condition:
    """Parse `text`. The metadata columns in `metadata_types` shadow built-in ones of that name."""
    column_types = BUILT_IN_COLUMN_TYPES | dict(metadata_types)
    comparison = split_condition(text, column_types)
    column, operator, values, _ = comparison
    type_name = column_types[column]
    if type_name != "string":
        if operator == "~":
            raise UsageError(f"~ needs a string column, and {column} is {type_name}; use = or <")
        if operator == "in" and re.search(r"\d,0\d\d\b", text):
            raise UsageError(f"the list in {text!r} has a thousands separator; write 1,000 as 1000")
        comparison = comparison._replace(ambiguous_values=[])  # `_parse_interval` rejects them
    intervals = tuple(_parse_interval(value, column, type_name) for value in values)
    return Condition(column, column in metadata_types, operator, intervals, comparison)


def _parse_interval(text: str, column: str, type_name: str) -> tuple[Any, Any]:
    """Return the inclusive bounds of the value `text`. They are equal except for a date."""
    parse: Callable[[str], Any]
    if type_name == "string":
        # macOS and Linux use different Unicode normalization forms.
        parse, expected = partial(normalize, "NFD"), ""
    elif type_name == "bool":
        parse, expected = lambda literal: _BOOLEAN_LITERALS[literal.lower()], "true or false"
    elif type_name.startswith(("date", "timestamp")):
        parse = _parse_period
        expected = "a date such as 2024, 2024-06, 2024-06-30 or 2024-06-30 14:05"
    elif column == "file_size":
        parse, expected = _parse_size, "a size such as 500000 or 2.5MB"
    else:
        parse, expected = _parse_number, "a number such as 1200 or 0.5"
    try:
        value = parse(text)
    except ValueError, KeyError, OverflowError:
        raise UsageError(
            f"{column} cannot be compared with {text!r}; expected {expected}"
        ) from None
    return value if isinstance(value, tuple) else (value, value)


def _parse_number(text: str) -> int | float:
    if re.fullmatch(r"[+-]?\d+", text) and abs(int(text)) < 2**63:
        return int(text)
    if not isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _parse_size(text: str) -> float:
    digits = text.rstrip("kKmMgGiIbB")
    unit = text[len(digits) :].lower() or "b"
    return float(_parse_number(digits.strip()) * _BYTES_PER_UNIT[unit])


def _parse_period(text: str) -> tuple[datetime, datetime]:
    """Return the first and last instants of a year, month, day, minute or second, year first."""
    match = re.fullmatch(
        r"(\d{4})(?:[-/:.](\d\d?)(?:[-/:.](\d\d?)(?:[T ](\d\d?):(\d\d)(?::(\d\d))?)?)?)?", text
    )
    if not match:
        raise ValueError(text)
    components = [int(group) for group in match.groups() if group]
    year, month, day, hour, minute, second = components + [1, 1, 1, 0, 0, 0][len(components) :]
    start = datetime(year, month, day, hour, minute, second)
    if len(components) == 1:
        next_start = start.replace(year=year + 1)
    elif len(components) == 2:
        next_start = (start + timedelta(days=31)).replace(day=1)
    else:
        next_start = start + timedelta(seconds={3: 86_400, 5: 60, 6: 1}[len(components)])
    return start, next_start - timedelta(microseconds=1)
