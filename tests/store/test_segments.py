from threading import Barrier

import pyarrow as pa

from cbir.store.file_list import ListedFile
from cbir.store.segments import ClusteredTable


def test_remote_files_of_a_segment_are_read_concurrently_and_merged_by_path():
    paths_by_name = {"base": ["a", "c", "e"], "delta": ["c", "d"], "newest": ["b"]}
    files = [
        ListedFile("base", "vectors", 7, 3, 0, 0, bytes([0b0100_0000])),
        ListedFile("delta", "vectors", 7, 2, 0, 0),
        ListedFile("newest", "vectors", 7, 1, 0, 0),
    ]
    barrier = Barrier(len(files), timeout=60)

    def read_file(file, columns):
        barrier.wait()
        rows = pa.table({"path": paths_by_name[file.name], "label": [file.name] * file.row_count})
        return rows.select(columns)

    table = ClusteredTable(files, read_file, is_remote=True)
    assert table.segments == [(7, 5)]
    assert table.read_segment(0, ["label"]).to_pydict() == {
        "label": ["base", "newest", "delta", "delta", "base"]
    }
    assert table.read_segment(0, ["path"])["path"].to_pylist() == list("abcde")
