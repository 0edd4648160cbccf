"""Sidecars become typed columns."""

import json
from datetime import date, datetime

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from cbir.sources.containers import annotations
from cbir.sources.containers.annotations import (
    build_annotation_columns,
    parse_sidecar,
    unify_column_types,
)

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda children: (
        st.lists(children, max_size=2) | st.dictionaries(st.text(), children, max_size=2)
    ),
    max_leaves=3,
)


def test_columns_by_hand():
    sidecars = [
        ("a.CLS", b"\xef\xbb\xbf007\r\n"),
        ("a.txt", b" a cat\n"),
        (
            "a.json",
            b'{"Path": "x", "n": 1, "mixed": true, "tags": ["a"], "none": null, "label": 3}',
        ),
        ("b.json", b'{"n": 0.5, "mixed": 2}'),
    ]
    columns = build_annotation_columns([None, *(parse_sidecar(*each) for each in sidecars)])
    assert columns["label"].to_pylist() == [None, "007", None, "3", None]
    assert pa.Table.from_struct_array(columns["metadata"])[2:].to_pydict() == {
        "txt": ["a cat", None, None],
        "source_path": [None, "x", None],
        "n": [None, 1.0, 0.5],
        "mixed": [None, "true", "2"],
        "tags": [None, '["a"]', None],
    }


def test_types_of_several_files_are_unified():
    pairs = [
        ("n", pa.int64()),
        ("n", pa.float64()),
        ("b", pa.bool_()),
        ("b", pa.int64()),
        ("a", pa.date32()),
    ]
    assert list(unify_column_types(pairs).items()) == [
        ("a", pa.date32()),
        ("b", pa.string()),
        ("n", pa.float64()),
    ]


def test_iso_dates_are_typed():
    samples = [{"day": "2024-02-13", "time": "2024-02-13T15:30:00+02:00", "code": "2024-99-99"}, {}]
    assert build_annotation_columns(samples)["metadata"].to_pylist() == [
        {"day": date(2024, 2, 13), "time": datetime(2024, 2, 13, 13, 30), "code": "2024-99-99"},
        dict.fromkeys(samples[0]),
    ]


def test_column_count_is_bounded():
    columns = build_annotation_columns([{f"key {i}": i} for i in range(1000)])
    assert columns["metadata"].type.num_fields == annotations.MAX_COLUMN_COUNT + 1


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.dictionaries(st.sampled_from(["a", "label", "\ud800"]), JSON_VALUES),
        min_size=1,
        max_size=4,
    )
)
def test_any_json_gives_storable_columns(documents):
    samples = [parse_sidecar("a.json", json.dumps(document).encode()) for document in documents]
    table = pa.table(build_annotation_columns(samples)).flatten()
    assert len(table) == len(documents)
    assert set(table.schema.types) <= {pa.string(), pa.bool_(), pa.int64(), pa.float64()}
