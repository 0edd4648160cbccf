"""Indexes of the user's own vectors."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.spatial.distance import cdist

import cbir
from cbir.errors import CbirError
from tests import stored

# Integers, so that many distances tie, within clusters and across them.
VECTORS = np.random.default_rng(0).integers(-4, 5, (3000, 6)).astype(np.float64)


def write_vectors(directory, ids, vectors, **columns):
    directory.mkdir(exist_ok=True)
    table = pa.table({"id": ids, "vector": list(vectors), **columns})
    pq.write_table(table[:1], directory / "a.parquet")
    pq.write_table(table[1:], directory / "b.parquet", row_group_size=1000)
    pq.write_table(table[:0], directory / "0-empty.parquet")
    (directory / "_SUCCESS").touch()
    return directory


def search_brute_force(queries, ids, vectors):
    rows = [sorted(zip(row, map(str, ids), strict=True))[:20] for row in cdist(queries, vectors)]
    return [hit for row in rows for hit in row]


def list_hits(hits):
    return list(zip(hits["distance"].to_pylist(), hits["path"].to_pylist(), strict=True))


def test_vectors_are_searched_exactly_and_updated(tmp_path):
    ids, index = np.arange(3000), tmp_path / "index"
    columns = {"label": ids % 3, "path": [f"s/{n}" for n in ids], "tags": [["a"]] * 3000}
    cbir.build(write_vectors(tmp_path / "v", ids, VECTORS, **columns), index, vectors=True)
    queries = VECTORS[:50] + 0.5
    exact = cbir.Index(index).search_vectors(queries, probes="all")
    assert list_hits(exact) == search_brute_force(queries, ids, VECTORS)
    (hit,) = cbir.Index(index).search_vectors(queries[0], where="source_path = s/7").to_pylist()
    assert (hit["path"], hit["label"]) == ("7", "1")

    query_directory = write_vectors(tmp_path / "q", [f"{n:02}" for n in range(50)], queries)
    cbir.batch(index, query_directory, tmp_path / "out", vectors=True, probes="all")
    batch_hits = pq.read_table(tmp_path / "out").sort_by(
        [("query", "ascending"), ("rank", "ascending")]
    )
    assert list_hits(batch_hits) == list_hits(exact)

    edited = np.vstack([VECTORS[10:-5], VECTORS[-5:] + 1, queries[:2]])
    summary = cbir.build(write_vectors(tmp_path / "v", np.arange(10, 3002), edited), index)
    assert (summary.action, summary.added, summary.removed) == ("update", 2, 10)
    exact = cbir.Index(index).search_vectors(queries, probes="all")
    assert list_hits(exact) == search_brute_force(queries, range(10, 3002), edited)

    before = stored.read_tree(index)
    short = write_vectors(tmp_path / "short", [1], [[1.0, 2.0]])
    with pytest.raises(CbirError, match="short has dimension 2, expected 6"):
        cbir.batch(index, short, tmp_path / "out", vectors=True)
    with pytest.raises(CbirError, match=r"length 2.*--rebuild"):
        cbir.build(short, index, vectors=True)
    with pytest.raises(CbirError, match="give it with --vectors"):
        cbir.build(short / "a.parquet", tmp_path / "other")
    with pytest.raises(CbirError, match="holds vectors, not images"):
        cbir.Index(index).search(np.zeros((5, 5, 3), np.uint8))
    with pytest.raises(CbirError, match="negative"):
        cbir.Index(index).search_vectors(np.abs(queries), metric="jaccard")
    assert stored.read_tree(index) == before


@pytest.mark.parametrize(
    ("ids", "vectors", "message"),
    [
        ([1, 2], [[1.0, 2.0], [1.0, np.nan]], "id 2 holds NaN"),
        ([1, 2], [[1, 2], [1, None]], "id 2 holds NaN, null"),
        ([1, 2], [[1.0, 2.0], [1.0]], "id 2 has length 1, where the first has 2"),
        ([1, 2], [None, [1.0]], "id 1 has length 0"),
        ([1, None], [[1.0], [2.0]], "no id"),
        ([7, 7], [[1.0], [2.0]], "id '7' 2 times"),
        ([1, 2], ["1 2", "3 4"], "lists of numbers"),
    ],
)
def test_invalid_vector_is_named_in_the_error(tmp_path, ids, vectors, message):
    with pytest.raises(CbirError, match=message):
        cbir.build(write_vectors(tmp_path / "v", ids, vectors), tmp_path / "index", vectors=True)
    assert not (tmp_path / "index").exists()
