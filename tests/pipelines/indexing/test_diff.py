"""The rules that decide what is added, changed, retained and removed, on plain tables."""

import numpy as np
import pyarrow as pa
import pytest

from cbir.errors import CbirError
from cbir.pipelines.indexing.diff import compare_rows
from cbir.pipelines.indexing.file_states import FILE_STATE, recall_files, resolve_files
from cbir.pipelines.indexing.previous_state import PREVIOUS_ROW
from cbir.pipelines.listing import LISTING
from cbir.store import schema
from cbir.store.hashing import compute_digests, compute_ids


def build_rows(row_schema, *rows):
    defaults = {"file_size": 1, "stamp": "old", "hash": b"h", "label": "a", "status": "image"}
    return pa.Table.from_pylist([defaults | row for row in rows], row_schema)


def list_states(tables):
    return sorted((row["path"], row["state"]) for table in tables for row in table.to_pylist())


def test_each_difference_gets_its_state():
    expected = {
        "added": {},
        "replaced": {"hash": b"new", "label": "b"},
        "relabelled": {"label": None, "stamp": "new"},
        "touched": {"stamp": "new"},
        "unchanged": {},
    }
    current = build_rows(
        schema.VECTOR_ROW, *({"path": path} | row for path, row in expected.items())
    )
    digest = compute_digests(pa.table({"label": ["a"]}))[0]
    paths = [*list(expected)[1:], "removed"]
    previous = build_rows(PREVIOUS_ROW, *({"path": path, "digest": digest} for path in paths))
    states = list_states(compare_rows(current, previous, "source"))
    assert states == sorted((path, path) for path in [*expected, "removed"])


def test_only_new_versions_and_transient_failures_are_read():
    paths = ["indexed", "corrupt", "flaky", "journalled", "new"]
    listing = build_rows(
        LISTING, *({"path": path} for path in paths), {"path": "edited", "stamp": "new"}
    )
    indexed = build_rows(PREVIOUS_ROW, {"path": "indexed"}, {"path": "edited"}, {"path": "deleted"})
    skipped = build_rows(
        schema.SKIPPED,
        {"path": "corrupt", "reason": "truncated", "retry": False},
        {"path": "flaky", "reason": "timeout", "retry": True},
    )
    journals = build_rows(schema.JOURNAL, {"path": "journalled"})
    assert list_states(
        recall_files(listing, indexed, skipped, journals, has_old_decoder=False)
    ) == [
        ("corrupt", "failed"),
        ("deleted", "superseded"),
        ("edited", "superseded"),
        ("edited", "unknown"),
        ("flaky", "unknown"),
        ("indexed", "described"),
        ("journalled", "described"),
        ("new", "unknown"),
    ]


def test_row_is_retained_only_if_its_file_or_directory_is_unreachable():
    files = build_rows(
        FILE_STATE,
        *(
            {"path": path, "state": "superseded"}
            for path in ("flaky", "corrupt", "disk/a/b", "disk2/a")
        ),
        *({"path": path, "state": "unknown", "stamp": "new"} for path in ("flaky", "corrupt")),
    )
    journals = build_rows(
        schema.JOURNAL,
        {"path": "flaky", "stamp": "new", "reason": "timeout", "retry": True},
        {"path": "corrupt", "stamp": "new", "reason": "truncated", "retry": False},
    )
    assert list_states(resolve_files(files, journals, compute_ids(pa.array(["disk"])))) == [
        ("corrupt", "failed"),
        ("disk/a/b", "retained"),
        ("flaky", "masked"),
        ("flaky", "retained"),
    ]
    with pytest.raises(CbirError, match="corrupt changed while it was being read"):
        list(resolve_files(files, journals[:1], np.empty(0, np.int64)))
