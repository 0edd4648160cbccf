import csv
import io
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbir.errors import CbirError
from cbir.sources.tables import normalize_table, read_csv

SAMPLE_CSV = "path,label,score\na/1.jpg,NA,1.5\nZoë.jpg,07,\n"
EXPECTED_ROWS = [
    {"path": "a/1.jpg", "label": "NA", "score": 1.5},
    {"path": "Zoë.jpg", "label": "07", "score": None},
]


def read_text(text):
    return read_csv(text.encode(), "m.csv")


def read_column(cells, delimiter="\t"):
    rows = [f'{index}.jpg{delimiter}"{cell}"' for index, cell in enumerate(cells)]
    return read_text("\n".join([f"path{delimiter}x", *rows]))["x"].to_pylist()


@pytest.mark.parametrize(
    "text",
    [
        SAMPLE_CSV,
        "\ufeff" + SAMPLE_CSV.replace("\n", "\r\n"),
        SAMPLE_CSV.replace("\n", "\r"),
        SAMPLE_CSV.replace(",", ";").replace("1.5", "1,5"),
        SAMPLE_CSV.replace(",", "\t"),
        "sep=^\n" + SAMPLE_CSV.replace(",", "^"),
        "sep=§\n" + SAMPLE_CSV.replace(",", "§"),
        SAMPLE_CSV.replace(",NA,", ', "NA",'),
        SAMPLE_CSV.replace("1.5\n", '1.5,"", \n'),
        SAMPLE_CSV.replace("1.5\n", "1.5\n\ufeffPath,label,score\n"),
        SAMPLE_CSV.replace("path,label", ' Path , "LABEL"'),
        "Photos; by path, 2024\n\n" + SAMPLE_CSV.replace("\n", "\n,,\n\n"),
        SAMPLE_CSV.replace("\n", ",,\n"),
        SAMPLE_CSV.replace("07,", "07"),
        SAMPLE_CSV.replace("1.5\n", "1.5\npath,label,score\n"),
        ",path,label,score\n0,a/1.jpg,NA,1.5\n1,Zoë.jpg,07,#DIV/0!",
    ],
)
def test_csv_dialects_parse_to_the_same_table(text):
    assert read_text(text).to_pylist() == EXPECTED_ROWS


def test_single_column_paths_may_contain_delimiters():
    paths = read_text('path\nRome, 2019;1.jpg\n"Oslo, 2020.jpg"\n\n .\\a\\b.jpg \n')["path"]
    assert paths.to_pylist() == ["Rome, 2019;1.jpg", "Oslo, 2020.jpg", ".\\a\\b.jpg"]


def test_rows_of_different_lengths_keep_their_order():
    table = read_text('path,x,y\na\nb,1,2\nc,3\nd,4,5,,\n"e\nf"\ng,6,7')
    assert table.to_pydict() == {
        "path": ["a", "b", "c", "d", "e\nf", "g"],
        "x": [None, 1, 3, 4, None, 6],
        "y": [None, 2, None, 5, None, 7],
    }


def test_quotes_and_spaces_inside_a_cell_are_literal():
    table = read_text('path,label\n5" disk.jpg, "a, ""b"""\n§.jpg,c "d"')
    assert table.to_pydict() == {"path": ['5" disk.jpg', "§.jpg"], "label": ['a, "b"', 'c "d"']}


def test_last_cell_of_a_long_column_determines_its_type():
    cells = [str(number) for number in range(1000)]
    assert read_column([*cells, "0.5"]) == [*range(1000), 0.5]
    assert read_column([*cells, "five"]) == [*cells, "five"]


def test_header_without_rows_is_an_empty_table():
    assert read_text("path,label,x\n").to_pydict() == {"path": [], "label": [], "x": []}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "-20", "n/a"], [1, -20, None]),
        (["1.234", "2"], [1.234, 2.0]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "1,234,567"], [1234, 1234567]),
        (["1.234,5", "1\u202f000", "7,5 €"], [1234.5, 1000.0, 7.5]),
        (["($3.50)", "−1", "2-", "1e-3", "inf"], [-3.5, -1.0, -2.0, 0.001, float("inf")]),
        (["TRUE", "false"], [True, False]),
        (["01/02/2024", "13/02/2024"], [date(2024, 2, 1), date(2024, 2, 13)]),
        (["1/2/24", "2/13/24"], [date(2024, 1, 2), date(2024, 2, 13)]),
        (["01.02.2024", "Feb 1, 2024", "1-Feb-24", "2024/2/1"], [date(2024, 2, 1)] * 4),
        (["2024-02-13", "2/13/2024 12:00 AM"], [datetime(2024, 2, 13)] * 2),
        (["2024-02-01T15:30:00+02:00", "2024:02:01 13:30"], [datetime(2024, 2, 1, 13, 30)] * 2),
        (["2024-02-29 3:30:05.25\u202fPM"], [datetime(2024, 2, 29, 15, 30, 5, 250_000)]),
        (["2024-02-29 24:00Z", "2024-02-29 18:30-0530"], [datetime(2024, 3, 1)] * 2),
        (["31.12.68", "1 January 1969", "1-jan-69"], [date(2068, 12, 31), *[date(1969, 1, 1)] * 2]),
        (["9007199254740993", "+1'000"], [9007199254740993, 1000]),
    ],
)
def test_column_type_is_inferred(cells, expected):
    assert list(map(repr, read_column(cells))) == list(map(repr, expected))


@pytest.mark.parametrize(
    "cells", [["007", "12"], ["1" * 20], ["12E4"], ["1.2.10"], ["NA", "EU"], ["NA"], ["5", "five"]]
)
def test_codes_stay_text(cells):
    assert read_column(cells) == cells


@pytest.mark.parametrize(
    "cell",
    [
        *("2023-02-29", "2024-13-01", "2024-01-00", "0000-01-01"),
        *("2024-01-01 24:01", "2024-01-01 12:60", "9999-12-31 23:00-02:00"),
    ],
)
def test_out_of_range_date_stays_text(cell):
    assert read_column([cell]) == [cell]


@pytest.mark.parametrize(
    ("cells", "delimiter"),
    [
        (["5", "1,234"], ","),
        (["5", "1.234"], ";"),
        (["03/03/2024", "01/02/2024"], ","),
        (["03/03/2024", "13/02/2024", "02/13/2024"], ","),
    ],
)
def test_ambiguous_cell_is_reported_with_its_line(cells, delimiter):
    with pytest.raises(CbirError, match=f"m.csv, line 3, column 'x': '{cells[1]}' may have"):
        read_column(cells, delimiter)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (SAMPLE_CSV.encode("cp1252"), "line 3: not UTF-8"),
        (SAMPLE_CSV.encode("utf-16"), "line 1: not UTF-8"),
        (b"", "no column is named 'path'"),
        (b"file,label\na,b", "found 'file,label'"),
        (b"path,Label,label\n", "two columns are named 'label'"),
        (b'path,label\n"a\nb",c\nd,e,f', "line 4: more cells"),
        (b'path,label\na,"b\nc,d\n', "line 2: .*quotes"),
        (b'path\n"a","b"\n', "line 2: end of line expected"),
        (b"path,label\n\n,cat", "line 3: no path"),
        (b'path,label\na,b\nc, "d"e', "line 3: ',' expected"),
        (b'Title\r\npath,x\r\n"a\r\nb"\r\n\r\npath,x\r\nc,"1,234"', "line 7, column 'x'"),
    ],
)
def test_invalid_csv_is_rejected_with_its_cause(data, message):
    with pytest.raises(CbirError, match=f"m.csv.*{message}"):
        read_csv(data, "m.csv")


cell_texts = st.text('ab ,;"\t\n\\é', max_size=6).map(lambda middle: f"x{middle}x")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(cell_texts, cell_texts), max_size=5), st.sampled_from(",;\t|"))
def test_csv_writer_output_round_trips(rows, delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("label", "path"), *rows])
    assert [tuple(row.values()) for row in read_text(file.getvalue()).to_pylist()] == rows


def test_parquet_types_are_normalized_idempotently():
    columns = {
        " Path": (pa.array([" a.jpg ", ""], pa.large_string()), "a.jpg", pa.string()),
        "LABEL": (pa.array([3.0, float("nan")]), "3", pa.string()),
        "small": (pa.array([7, None], pa.uint8()), 7, pa.int64()),
        "single": (pa.array([0.1, None], pa.float32()), 0.1, pa.float64()),
        "price": (pa.array([Decimal("1.10"), None]), 1.1, pa.float64()),
        "kind": (pa.array(["x", None]).dictionary_encode(), "x", pa.string()),
        "clock": (pa.array([time(9), None], pa.time32("s")), "09:00:00", pa.string()),
        "nothing": (pa.nulls(2), None, pa.string()),
        "day": (pa.array([date(2024, 2, 1), None], pa.date64()), date(2024, 2, 1), pa.date32()),
        "at": (
            pa.array([datetime(2024, 2, 1, 9, tzinfo=UTC), None], pa.timestamp("ns", "Asia/Tokyo")),
            datetime(2024, 2, 1, 9),
            pa.timestamp("us"),
        ),
    }
    arrays, expected_values, expected_types = zip(*columns.values(), strict=True)
    table = pa.table(dict(zip(columns, arrays, strict=True)))
    column_names = [name.strip().lower() for name in columns]
    normalized = normalize_table(table, "m")
    assert normalized.to_pylist() == [dict(zip(column_names, expected_values, strict=True))]
    assert normalized.schema.types == list(expected_types)
    assert normalize_table(table[:0], "m").schema == normalized.schema
    assert normalize_table(normalized, "m") == normalized


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"file": ["a"]}, "no column is named 'path'"),
        ({"path": ["a"], "tags": [["x"]]}, "column 'tags' holds list"),
        ({"path": ["a"], "id": pa.array([2**63], pa.uint64())}, "column 'id' holds uint64"),
        ({"path": ["a", " "], "label": ["x", "y"]}, "label is 'y' has no path"),
    ],
)
def test_invalid_table_is_rejected_with_its_cause(columns, message):
    with pytest.raises(CbirError, match=f"m.parquet: .*{message}"):
        normalize_table(pa.table(columns), "m.parquet")
