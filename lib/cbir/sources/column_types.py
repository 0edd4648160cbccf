"""Infer the type of a column of text cells, and convert it with vectorized Arrow kernels."""

from collections.abc import Sequence
from functools import partial, reduce

import pyarrow as pa
import pyarrow.compute as pc

from cbir.sources.dates import parse_dates

# The last alternative is a spreadsheet error in any language, such as #DIV/0!.
_NULL_PATTERN = r"(?i)^(?:[-–—?]?|#?n/?a|na[nt]|null|none|#[\pL\pN_/]+[!?])$"
_INFINITY_PATTERN = r"(?i)^-?inf(?:inity)?$"
_NUMBER_REWRITES = (
    (r"^(?:\((.+)\)|(.+)-|−(.+))$", r"-\1\2\3"),  # accounting and typographic negatives
    (r"^(-?)[$€£¥₹]\s?|\s?[$€£¥₹]$", r"\1"),
)
_GROUP_SEPARATORS = {".": ", '’", ",": ". '’"}  # by decimal mark
_MAX_INTEGER_LENGTH = 18  # any integer of this many characters fits in int64
_SAMPLE_SIZE = 64


class AmbiguousCellError(Exception):
    """`cell` parses to two values, and the other cells of its column rule out neither."""

    def __init__(self, cell: str, explanation: str) -> None:
        super().__init__(f"{cell!r} {explanation}")
        self.cell = cell


def infer_column_type(column: pa.Array, *, assume_decimal_point: bool) -> pa.Array:
    """Convert `column` to booleans, numbers, dates or timestamps if every cell parses as one.

    Otherwise return it unchanged. With `assume_decimal_point`, 1.234 is a fraction unless some
    cell of `column` has a comma.
    """
    encoded = column.dictionary_encode()
    is_value = pc.invert(pc.match_substring_regex(encoded.dictionary, _NULL_PATTERN))
    cells = encoded.dictionary.filter(is_value)
    if not len(cells):
        return column
    has_comma = pc.match_substring(cells, ",").true_count
    decimal_marks = "." if assume_decimal_point and not has_comma else ".,"
    # A parser returns one array per convention, with a null for each cell that does not parse.
    for parse_cells, explanation in (
        (_parse_booleans, ""),
        (
            partial(_parse_numbers, decimal_marks=decimal_marks),
            "may have a decimal or a thousands mark: write 1234 or 1.2340",
        ),
        (parse_dates, "may have its day or its month first: write dates as YYYY-MM-DD"),
    ):
        # The sample rules out most wrong types without a pass over the column.
        if _is_fully_parsed(parse_cells(cells[:_SAMPLE_SIZE])) and _is_fully_parsed(
            candidates := parse_cells(cells)
        ):
            values = _select_candidate(cells, candidates, explanation)
            nulls = pa.nulls(len(is_value), values.type)
            return pc.replace_with_mask(nulls, is_value, values).take(encoded.indices)
    return column


def _is_fully_parsed(candidates: Sequence[pa.Array]) -> bool:
    """Return whether each cell has a value in at least one of `candidates`."""
    return not reduce(pc.and_, map(pc.is_null, candidates)).true_count


def _select_candidate(
    cells: pa.Array, candidates: Sequence[pa.Array], explanation: str
) -> pa.Array:
    """Return the one result that parses all `cells`, or raise for the first ambiguous cell."""
    complete = [candidate for candidate in candidates if not candidate.null_count]
    if len(complete) == 1:
        return complete[0]
    first, second = candidates
    if first.type != second.type:
        first, second = (values.cast(pa.float64(), safe=False) for values in candidates)
    is_different = pc.not_equal(first, second).fill_null(True)
    if is_different.true_count:
        raise AmbiguousCellError(cells.filter(is_different)[0].as_py(), explanation)
    return complete[0]


def _parse_booleans(cells: pa.Array) -> list[pa.Array]:
    indices = pc.index_in(pc.ascii_lower(cells), pa.array(["false", "true"]))
    return [indices.cast(pa.bool_())]


def _parse_numbers(cells: pa.Array, decimal_marks: str) -> list[pa.Array]:
    """Return the values of `cells` under each of `decimal_marks`."""
    is_infinite = pc.match_substring_regex(cells, _INFINITY_PATTERN)
    if pc.string_is_ascii(cells).false_count:
        cells = pc.utf8_normalize(cells, "NFKC")
    for pattern, replacement in _NUMBER_REWRITES:
        if pc.match_substring_regex(cells, pattern).true_count:  # far cheaper than replacing
            cells = pc.replace_substring_regex(cells, pattern, replacement)
    return [_cast_to_numbers(cells, is_infinite, mark) for mark in decimal_marks]


def _cast_to_numbers(cells: pa.Array, is_infinite: pa.Array, decimal_mark: str) -> pa.Array:
    """Return int64 or float64 values. Codes are null: 007, or a long serial, would lose digits."""
    separators = _GROUP_SEPARATORS[decimal_mark]
    integer = rf"(?:0|[1-9]\d*|[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+)"
    fraction = rf"[{decimal_mark}]\d+(?:[eE][+-]?\d+)?"
    is_integer = pc.match_substring_regex(cells, rf"^[+-]?{integer}$")
    is_float = pc.match_substring_regex(
        cells, rf"^[+-]?(?:{integer}?{fraction}|{integer}[eE][+-]\d+)$"
    )
    is_float = pc.or_(is_float, is_infinite)
    literals = pc.ascii_ltrim(pc.if_else(pc.or_(is_integer, is_float), cells, None), "+")
    for separator in separators:
        literals = pc.replace_substring(literals, separator, "")
    is_integer = pc.and_(is_integer, pc.less_equal(pc.binary_length(literals), _MAX_INTEGER_LENGTH))
    integers = pc.if_else(is_integer, literals, None).cast(pa.int64())
    if not is_float.true_count:
        return integers
    floats = pc.replace_substring(pc.if_else(is_float, literals, None), decimal_mark, ".")
    return pc.coalesce(floats.cast(pa.float64()), integers.cast(pa.float64(), safe=False))
