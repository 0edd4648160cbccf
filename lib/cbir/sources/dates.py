"""Parse a column of dates and timestamps whose cells may differ in format.

`pyarrow.compute.strptime` is not used, because it reads February 30 as a day in March, has no
fractional seconds, and depends on the platform's C library.
"""

import re
from collections.abc import Sequence
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june", "july", "august", "september"),
    *("october", "november", "december"),
)
_MONTH_ABBREVIATIONS = tuple(name[:3] for name in _MONTH_NAMES)
_SPACE = r"[\s\pZ]"
_DIRECTIVE_PATTERNS = {
    "%Y": r"(?P<year>\d{4})",
    "%y": r"(?P<short_year>\d\d)",
    "%m": r"(?P<month>\d\d?)",
    "%0m": r"(?P<month>\d\d)",
    "%b": f"(?P<month_name>{'|'.join(_MONTH_ABBREVIATIONS)})",
    "%B": f"(?P<month_name>{'|'.join(_MONTH_NAMES)})",
    "%d": r"(?P<day>[ \d]?\d)",
    "%0d": r"(?P<day>\d\d)",
    " ": f"{_SPACE}+",
    ".": r"\.",
}
_UNAMBIGUOUS_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y:%m:%d", "%d.%m.%Y", "%d-%b-%Y", "%d-%b-%y"),
    *("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"),
    "%0d.%0m.%y",  # zero-padded, so that version 1.2.10 is not a date
)
_DAY_FIRST_FORMATS = ("%d/%m/%Y", "%d-%m-%Y", "%d/%m/%y")
_MONTH_FIRST_FORMATS = ("%m/%d/%Y", "%m-%d-%Y", "%m/%d/%y")
_TIME_START_PATTERN = r",?[ Tt]+\d\d?:\d\d"
_TIME_PATTERN = (
    r"(?i)^,?[ T]+(?P<hour>\d\d?):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d)(?:\.(?P<fraction>\d{1,6})\d*)?)?"
    rf"{_SPACE}?(?:(?P<meridiem>[AP])M)?{_SPACE}?"
    r"(?:UTC|(?-i:Z)|(?P<sign>[+-])(?P<offset_hour>[01]\d|2[0-3])(?::?(?P<offset_minute>[0-5]\d))?)?$"
)
_MICROSECONDS_PER_DAY = 86_400_000_000


def parse_dates(cells: pa.Array) -> list[pa.Array]:
    """Return the values of `cells` with the day first, then with the month first.

    The type is timestamp[us] if any cell has a time, and date32 otherwise. A time with an offset
    is converted to UTC. A cell that does not parse is null.
    """
    has_time = pc.match_substring_regex(cells, _TIME_START_PATTERN)
    if not has_time.true_count:
        return _parse_calendar_dates(cells)
    parts = pc.extract_regex(cells, rf"(?s)^(?P<date>.*?)(?P<time>{_TIME_START_PATTERN}.*)?$")
    # Dates and times repeat far more often than whole timestamps do.
    dates, times = (part.dictionary_encode() for part in parts.flatten())
    durations = pc.if_else(has_time, _parse_times(times.dictionary).take(times.indices), 0)
    candidates = []
    for days in _parse_calendar_dates(dates.dictionary):
        midnights = days.cast(pa.timestamp("us")).take(dates.indices)
        timestamps = pc.add(midnights, durations.cast(pa.duration("us")))
        is_in_range = pc.and_(
            pc.greater_equal(timestamps, datetime.min), pc.less_equal(timestamps, datetime.max)
        )
        candidates.append(pc.if_else(is_in_range, timestamps, None))
    return candidates


def _parse_calendar_dates(cells: pa.Array) -> list[pa.Array]:
    cells = pc.replace_substring(cells, ",", "")
    dates = _fill_dates(pa.nulls(len(cells), pa.date32()), cells, _UNAMBIGUOUS_FORMATS)
    return [
        _fill_dates(dates, cells, formats) for formats in (_DAY_FIRST_FORMATS, _MONTH_FIRST_FORMATS)
    ]


def _fill_dates(dates: pa.Array, cells: pa.Array, formats: Sequence[str]) -> pa.Array:
    """Fill each null of `dates` from the cell at its index, if that has one of `formats`."""
    for date_format in formats:
        if not dates.null_count:
            break
        body = re.sub(r"%0?\w|[ .]", lambda match: _DIRECTIVE_PATTERNS[match[0]], date_format)
        pattern = f"(?i)^{body}$"
        is_match = pc.match_substring_regex(pc.if_else(dates.is_null(), cells, None), pattern)
        if is_match.true_count:
            is_match = is_match.fill_null(False)
            fields = _extract_fields(cells.filter(is_match), pattern)
            dates = pc.replace_with_mask(dates, is_match, _build_dates(fields))
    return dates


def _build_dates(fields: dict[str, pa.Array]) -> pa.Array:
    """Return date32 values from the text `fields`, with null for a date that does not exist."""
    if "year" in fields:
        years = _cast_to_integers(fields["year"])
    else:
        years = 1969 + (_cast_to_integers(fields["short_year"]) - 69) % 100  # the POSIX pivot
    if "month" in fields:
        months = _cast_to_integers(fields["month"])
    else:
        abbreviations = pc.ascii_lower(pc.utf8_slice_codeunits(fields["month_name"], 0, 3))
        months = pc.index_in(abbreviations, pa.array(_MONTH_ABBREVIATIONS)).fill_null(-1)
        months = months.to_numpy() + 1
    year_months = ((years - 1970) * 12 + months - 1).astype("datetime64[M]")
    dates = year_months.astype("datetime64[D]") + (_cast_to_integers(fields["day"]) - 1)
    is_valid = (years >= 1) & (months >= 1) & (months <= 12)
    is_valid &= dates.astype("datetime64[M]") == year_months
    return pa.array(dates, pa.date32(), mask=~is_valid)


def _parse_times(cells: pa.Array) -> pa.Array:
    """Return the microseconds from midnight UTC to each time in `cells`, or null if invalid."""
    fields = _extract_fields(cells, _TIME_PATTERN)
    fields["fraction"] = pc.ascii_rpad(fields["fraction"], 6, "0")
    hours, minutes, seconds, microseconds, offset_hours, offset_minutes = (
        _cast_to_integers(fields[name])
        for name in ("hour", "minute", "second", "fraction", "offset_hour", "offset_minute")
    )
    meridiems = pc.ascii_upper(fields["meridiem"])
    is_am, is_pm = (_is_equal(meridiems, letter) for letter in "AP")
    hours = np.where(is_am | is_pm, hours % 12 + 12 * is_pm, hours)
    local_times = ((hours * 60 + minutes) * 60 + seconds) * 1_000_000 + microseconds
    offsets = (offset_hours * 60 + offset_minutes) * 60_000_000
    offsets[_is_equal(fields["sign"], "-")] *= -1
    # ISO 8601 allows 24:00, the end of the day.
    is_invalid = _is_equal(fields["hour"], "") | (local_times > _MICROSECONDS_PER_DAY)
    return pa.array(local_times - offsets, mask=is_invalid)


def _extract_fields(cells: pa.Array, pattern: str) -> dict[str, pa.Array]:
    """Return the text of each named group of `pattern`, or "" where it does not match."""
    matches = pc.extract_regex(cells, pattern)
    groups = (group.fill_null("") for group in matches.flatten())
    return dict(zip(matches.type.names, groups, strict=True))


def _cast_to_integers(digits: pa.Array) -> NDArray[np.int64]:
    """Return the value of each string of `digits`, or 0 for an empty one."""
    return np.asarray(pc.ascii_lpad(pc.ascii_ltrim(digits, " "), 1, "0").cast(pa.int64()))


def _is_equal(cells: pa.Array, value: str) -> NDArray[np.bool_]:
    return np.asarray(pc.equal(cells, value))
