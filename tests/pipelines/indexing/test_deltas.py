"""Updates write deltas and deletion vectors, and the result equals a fresh build."""

import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import cbir
from cbir.pipelines.indexing import diff, merge_policy, vector_files
from tests import stored
from tests.photos import write_photos

COLUMNS = ["path", "vector", "label", "metadata"]


def create_row(rng):
    """Few distinct coordinates give many ties, which a search breaks by path."""
    vector = rng.integers(0, 4, 4).astype(float).tolist()
    return {"vector": vector, "label": str(rng.choice(["a", "b"])), "stars": int(rng.integers(5))}


def edit_rows(rng, rows, edit_count):
    for _ in range(edit_count):
        path = str(rng.choice(list(rows)))
        match rng.choice(["add", "remove", "replace", "relabel"]):
            case "add":
                rows[f"{rng.integers(10**9)}"] = create_row(rng)
            case "remove":
                del rows[path]
            case "replace":
                rows[path] = create_row(rng)
            case "relabel":
                rows[path] = create_row(rng) | {"vector": rows[path]["vector"]}


def build_index(rows, index, stars_column="stars", **options):
    table = pa.Table.from_pylist([{"id": path} | row for path, row in rows.items()])
    source = index.with_suffix(".parquet")
    pq.write_table(table.rename_columns({"stars": stars_column}), source)
    return cbir.build(source, index, vectors=True, allow_removals=True, workers=2, **options)


def test_random_updates_equal_a_fresh_build(tmp_path, monkeypatch):
    monkeypatch.setattr(diff, "RETRAIN_CHURN_FRACTION", np.inf)
    monkeypatch.setattr(merge_policy, "MAX_SEGMENT_FILE_COUNT", 3)
    monkeypatch.setattr(vector_files, "MAX_FILE_ROW_COUNT", 60)
    rng, index = np.random.default_rng(3), tmp_path / "index"
    rows = {f"{rng.integers(10**9)}": create_row(rng) for _ in range(400)}
    build_index(rows, index, clusters=5, keep_days=0)
    max_file_count, stars_column = 0, "stars"
    for step in range(16):
        edit_rows(rng, rows, rng.choice([3, 10, 60]))
        if step == 5:  # empties a cluster
            table = stored.read_vector_rows(index).to_pylist()
            rows = {r["path"]: rows[r["path"]] for r in table if r["cluster"] and r["path"] in rows}
        if step == 8:  # overflows a cluster's segments
            rows |= {f"{number}": next(iter(rows.values())) for number in range(150)}
        if step == 11:
            stars_column = "rating"
        assert build_index(rows, index, stars_column).action == "update"

        expected_rows = [
            {"path": path, "vector": row["vector"], "label": row["label"]}
            | {"metadata": {stars_column: row["stars"]}}
            for path, row in sorted(rows.items())
        ]
        assert stored.read_vector_rows(index).select(COLUMNS).to_pylist() == expected_rows
        snapshot, read_rows = cbir.Index(index).snapshot, []
        for segment_index, segment in enumerate(snapshot.segments):
            columns = [snapshot.read_segment(segment_index, [name])[0] for name in COLUMNS[::-1]]
            table = pa.table(columns, COLUMNS[::-1])
            assert table == table.sort_by("path")
            assert 0 < len(table) == segment.row_count <= 60
            read_rows += table.to_pylist()
        assert sorted(read_rows, key=lambda row: row["path"]) == expected_rows

        files = stored.read_file_rows(index, "vectors")
        file_counts = Counter((file["cluster"], file["segment"]) for file in files)
        max_file_count = max(max_file_count, *file_counts.values())
        assert sum(file["rows"] for file in files) <= 2 * len(rows)
        assert set(index.glob("vectors/*/*")) == {index / file["name"] for file in files}
    assert max_file_count == 3

    build_index(rows, tmp_path / "fresh", stars_column)
    queries = [create_row(rng)["vector"] for _ in range(50)]
    for where in ((), "rating > 2"):
        hits, expected_hits = (
            cbir.Index(each).search_vectors(queries, 10, probes="all", where=where)
            for each in (index, tmp_path / "fresh")
        )
        assert hits == expected_hits


def test_removal_writes_only_a_deletion_vector(tmp_path):
    rng, index = np.random.default_rng(0), tmp_path / "index"
    rows = {f"{number:03}": create_row(rng) for number in range(100)}
    build_index(rows, index, clusters=1)
    (file_before,) = stored.read_file_rows(index, "vectors")
    del rows["001"], rows["099"]
    build_index(rows, index)
    deletion_vector = bytes([0b0100_0000, *[0] * 11, 0b0001_0000])
    assert stored.read_file_rows(index, "vectors") == [
        file_before | {"deletion_vector": deletion_vector}
    ]
    assert cbir.Index(index).paths() == list(rows)
    assert len(cbir.Index(index, 1).paths()) == 100


def test_duplicates_and_batch_read_deltas_and_skip_deleted_rows(tmp_path):
    source, index = tmp_path / "photos", tmp_path / "index"
    write_photos(source, 20)
    shutil.copy(source / "a/000.jpg", source / "removed.jpg")
    cbir.build(source, index, features="hsv", clusters=1, workers=2)
    (source / "removed.jpg").unlink()
    shutil.copy(source / "b/001.jpg", source / "added.jpg")
    cbir.build(source, index, workers=2)
    assert [file["rows"] for file in stored.read_file_rows(index, "vectors")] == [21, 1]

    cbir.duplicates(index, tmp_path / "copies", workers=2)
    paths = pq.read_table(tmp_path / "copies")["path"].to_pylist()
    assert sorted(paths) == ["added.jpg", "b/001.jpg"]
    cbir.batch(index, source / "a", tmp_path / "hits", k=100, workers=2)
    paths = pq.read_table(tmp_path / "hits")["path"].to_pylist()
    assert set(paths) == stored.read_tree(source).keys()
