"""Which row of a user's table is joined to which image, and with which columns."""

from dataclasses import replace
from unicodedata import normalize

import pyarrow as pa
import pyarrow.parquet as pq

import cbir
from cbir.executors.selection import ExecutorFactory
from cbir.pipelines.indexing.labels import join_metadata
from cbir.pipelines.inputs import open_path_table
from cbir.pipelines.job import Job
from tests import stored
from tests.photos import write_photo

NFC, NFD = normalize("NFC", "é"), normalize("NFD", "é")


def test_row_of_a_deleted_image_matches_no_other_image(tmp_path, caplog):
    expected = {"a.jpg": None, "sub/b.jpg": None, "c.jpg": "c", f"{NFD}.jpg": "d", "e.jpg": "e"}
    expected[f"{NFC}/{NFD}.jpg"] = "f"
    deleted = ["photos/c.jpg", "old/photos/a.jpg", "/backup/photos/a.jpg", "b.jpg", f"{NFC}.jpg"]
    rows = [("c.jpg", "c"), (f"{NFD}.jpg", "d"), ("/data/photos/e.jpg", "e")]
    rows += [(f"{NFC}/{NFC}.jpg", "f"), *((path, "deleted") for path in deleted)]
    metadata = pa.table(list(zip(*rows, strict=True)), ["path", "label"])
    pq.write_table(metadata, tmp_path / "meta.parquet")
    table = replace(
        open_path_table(str(tmp_path / "meta.parquet")), name="/data/photos/sub/meta.csv"
    )
    job = Job(ExecutorFactory())
    with job.open_executor():
        images = job.executor.from_table(pa.table({"path": list(expected)}))
        labelled = job.executor.collect(join_metadata(job, images, 3, table, "/data/photos"))
    assert {row["path"]: row["label"] for row in labelled.to_pylist()} == expected
    assert "5 rows of /data/photos/sub/meta.csv match no indexed image" in caplog.text


def test_partitioned_path_list_finds_decomposed_names(tmp_path):
    write_photo(tmp_path / f"{NFD}.jpg", 0)
    table = pa.table({"path": [f"{NFC}.jpg"], "label": ["cat"], "year": [2019]})
    pq.write_to_dataset(table, tmp_path / "list.parquet", ["label", "year"])
    cbir.build(tmp_path / "list.parquet", tmp_path / "index")
    rows = stored.read_vector_rows(tmp_path / "index").select(["path", "label", "metadata"])
    assert rows.to_pylist() == [{"path": f"{NFD}.jpg", "label": "cat", "metadata": {"year": 2019}}]


def test_partitioned_vectors_keep_their_label(tmp_path):
    table = pa.table({"id": [1, 2], "vector": [[1.0], [2.0]], "label": ["cat", None]})
    pq.write_to_dataset(table, tmp_path / "vectors", ["label"])
    cbir.build(tmp_path / "vectors", tmp_path / "index", vectors=True)
    rows = stored.read_vector_rows(tmp_path / "index").select(["path", "label"])
    assert rows.to_pydict() == {"path": ["1", "2"], "label": ["cat", None]}
