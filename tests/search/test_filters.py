import operator
import time
from datetime import date, datetime

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbir.errors import UsageError
from cbir.search.filters import parse_condition

COLUMNS = {
    "label": pa.array(["cat", "New York", "a=b", "__import__('os')", None]),
    "file_size": pa.array([10, 1500, 2_500_000, 2**21, None]),
    "date_taken": pa.array(
        [
            datetime(2019, 12, 31, 23, 59, 59),
            datetime(2020, 1, 1),
            datetime(2020, 2, 29, 14, 5, 9),
            datetime(2021, 1, 1),
            None,
        ]
    ),
    "price in eur": pa.array([0.1, 2.0, 2.5, -1.0, None]),
    "seen": pa.array([date(2020, 1, day) for day in (1, 2, 3, 4)] + [None]),
    "good": pa.array([True, False, True, False, None]),
    "width": pa.array(["S", "M", "L", "XL", None]),
}
METADATA_TYPES = {
    name: str(COLUMNS[name].type) for name in ("price in eur", "seen", "good", "width")
}


@pytest.mark.parametrize(
    ("text", "expected_rows"),
    [
        ("label = cat", [0]),
        ("LABEL==cat", [0]),
        ("label = New York", [1]),
        ("label = 'New York'", [1]),
        ("label = a=b", [2]),
        ("label = __import__('os')", [3]),
        ("label != cat", [1, 2, 3]),
        ("label contains YORK", [1]),
        ("label ~ .", []),
        ('label IN (cat, "New York")', [0, 1]),
        ("file_size >= 1.5kb", [1, 2, 3]),
        ("file_size = 2 MiB", [3]),
        ("date_taken = 2020", [1, 2]),
        ("date_taken <= 2020-02", [0, 1, 2]),
        ("date_taken > 2020-02-29", [3]),
        ("date_taken < 2020/1/1", [0]),
        ("date_taken = 2020-02-29 14:05", [2]),
        ("price in eur > 2", [2]),
        ("price in eur in 0.1, -1", [0, 3]),
        ("seen >= 2020-01-03", [2, 3]),
        ("good = Yes", [0, 2]),
        ("width = XL", [3]),
        ("file_size in 10, 1.5kB, 7", [0, 1]),
        ("file_size != 10", [1, 2, 3]),
        ("price in eur in 2, 2.5", [1, 2]),
        ("good != true", [1, 3]),
        ("seen in 2020-01-04, 2020-01-01", [0, 3]),
        ("date_taken in 2020-02, 2019, 2020", [0, 1, 2]),
        ("date_taken != 2020", [0, 3]),
    ],
)
def test_condition_matches_expected_rows(text, expected_rows):
    condition = parse_condition(text, METADATA_TYPES)
    assert condition.match_values(COLUMNS[condition.column]).nonzero()[0].tolist() == expected_rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("colour = red", "unknown column 'colour'.*label.*price in eur"),
        ("label", "COLUMN OP VALUE"),
        ("label =", "COLUMN OP VALUE"),
        ("height > tall", "a number"),
        ("height > 1,000", "a number"),
        ("height ~ 5", "needs a string column"),
        ("height => 5", "more than one operator"),
        ("label = cat and height > 5", "its own --where"),
        ("label != a and path contains 2019", "its own --where"),
        ("label != a OR label in b, c", "its own --where"),
        ("label != 'a' && path ~ 'b'", "its own --where"),
        ("height > 5||height < 2", "its own --where"),
        ("label in (a, b) and (height > 5)", "its own --where"),
        ("height != 1, 2", "a number"),
        ("height in 1,000", "thousands separator"),
        ("not label = cat", "`not` is unsupported"),
        ("label not in a, b", "`not` is unsupported"),
        ("label !~ a", "`not` is unsupported"),
        ("date_taken > 01/02/2020", "2024-06-30"),
        ("date_taken > 2020-13", "a date"),
        ("good = perhaps", "true or false"),
    ],
)
def test_invalid_condition_raises_with_cause(text, message):
    with pytest.raises(UsageError, match=message):
        parse_condition(text, METADATA_TYPES)


@pytest.mark.parametrize("text", ["path = caf\u00e9", "path ~ FE\u0301"])
def test_strings_match_in_any_unicode_normalization_form(text):
    paths = pa.array(["caf\u00e9", "cafe\u0301", "cafe"])
    assert parse_condition(text, {}).match_values(paths).tolist() == [True, True, False]


LABELS = ["a", "b", "rock and roll", "Paris, France", "R&B", "it's", "café, thé", None]


def select_labels(text):
    condition = parse_condition(text, {})
    labels = pa.array(LABELS)
    condition.check_ambiguous_values([labels[:3], labels[3:]])
    quoted = parse_condition(condition.comparison.format_quoted(), {})
    assert (quoted, quoted.comparison.ambiguous_values) == (condition, [])
    return labels.filter(condition.match_values(labels)).to_pylist()


@pytest.mark.parametrize(
    "text",
    [
        "label != a, b",
        "label = a,b",
        "label != 'a', 'b'",
        "label != (a, b)",
        "label != [a]",
        "label != a or b",
        "label != a AND b",
        "label != a|b",
        "label != a; path ~ x",
        "label != a & height > 5",
        "label != a and colour = red",
        "label != a path contains 2019",
        "label != a and not path like x",
        "label = not a",
        "label =! a",
        "label != 'a",
        "label != “a”",
        "label != a*",
        "label = NULL",
        "label ~ %a%",
        "label ~ rock, paris",
        "label > a and < c",
        "label in a or b",
        "label in a; b",
        "label in 'a' 'b'",
        "label in {a, b}",
        "label in R&B, a and b",
    ],
)
def test_expression_is_not_parsed_as_one_value(text):
    with pytest.raises(UsageError, match="or quote the value"):
        select_labels(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("label = rock and roll", ["rock and roll"]),
        ("label = Paris, France", ["Paris, France"]),
        ("label = café, thé", ["café, thé"]),
        ("label != Paris, France", ["a", "b", "rock and roll", "R&B", "it's", "café, thé"]),
        ("label ~ S, FR", ["Paris, France"]),
        ("label in R&B, 'Paris, France', z", ["Paris, France", "R&B"]),
        ("label = it's", ["it's"]),
        ("label = 'it's'", ["it's"]),
        ("label = 'it''s'", ["it's"]),
        ("label = 'a, b'", []),
        ('label = "a and label = b"', []),
        ("label = New York", []),
    ],
)
def test_value_that_is_quoted_or_indexed_is_literal(text, expected):
    assert select_labels(text) == expected


def test_membership_is_exact_for_large_integers_and_signed_zero():
    integers = pa.array([2**62, 2**62 + 1])
    condition = parse_condition(f"n in 1, {2**62}", {"n": "int64"})
    assert condition.match_values(integers).tolist() == [True, False]
    for text in ("n = 0", "n in -0.0, 5"):
        assert parse_condition(text, {"n": "double"}).match_values(pa.array([0.0, -0.0])).all()


def test_long_in_list_scans_column_once():
    paths = pa.array(range(500_000)).cast(pa.string())
    condition = parse_condition(f"path in {', '.join(map(str, range(0, 500_000, 100)))}", {})
    start_time = time.process_time()
    assert condition.match_values(paths).sum() == 5000
    assert time.process_time() - start_time < 3  # a pass per value takes about 30 s


OPERATOR_NAMES = {"=": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(-5, 5)), st.sampled_from(list(OPERATOR_NAMES)), st.integers(-12, 12))
def test_numeric_comparison_matches_python(values, symbol, doubled_operand):
    operand, compare = doubled_operand / 2, getattr(operator, OPERATOR_NAMES[symbol])
    condition = parse_condition(f"height {symbol} {operand:g}", {})
    is_match = condition.match_values(pa.array(values, pa.int32()))
    assert is_match.tolist() == [compare(value, operand) for value in values]
