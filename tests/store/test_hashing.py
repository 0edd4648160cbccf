"""tests/spark/test_frames.py compares these hashes with Spark SQL's, which format 1 stores."""

import pyarrow as pa

from cbir.store.hashing import compute_digests


def test_digest_depends_on_each_non_null_value_and_its_column():
    rows = [
        {"label": "a", "metadata": None},
        {"label": "a", "metadata": {"x": None, "y": None}},
        {"label": None, "metadata": {"x": "a", "y": None}},
        {"label": None, "metadata": {"x": None, "y": "a"}},
        {"label": None, "metadata": {"x": "a", "y": "b"}},
        {"label": None, "metadata": {"x": "ametadata.y:1:b", "y": None}},
    ]
    digests = compute_digests(pa.Table.from_pylist(rows)).tolist()
    assert digests[0] == digests[1] == compute_digests(pa.table({"label": ["a"]}))[0]
    assert len(set(digests)) == len(rows) - 1
