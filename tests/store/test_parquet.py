"""Every way to read a data file returns what pyarrow reads, and detects the same damage."""

from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cbir.arrays import matrix_to_lists
from cbir.errors import CorruptIndexFileError, MissingIndexFileError
from cbir.filesystem import open_directory
from cbir.store import parquet


def create_table(row_count, dimension_count):
    rng = np.random.default_rng(0)
    vectors = matrix_to_lists(rng.random((row_count, dimension_count), np.float32))
    paths = [rng.bytes(20).hex() for _ in range(row_count)]
    return pa.table({"path": paths, "vector": vectors, "label": [path[0] for path in paths]})


@pytest.mark.parametrize(
    ("row_count", "dimension_count", "row_group_size"),
    [(1, 1, None), (50, 97, 16), (3000, 257, None)],
    ids=["one-value", "row-groups", "pages"],
)
def test_vectors_are_read_without_pyarrow_decoding(
    tmp_path, monkeypatch, row_count, dimension_count, row_group_size
):
    directory, table = open_directory(tmp_path), create_table(row_count, dimension_count)
    parquet.write_table(directory, "file", table, row_group_size=row_group_size)
    columns = ["label", "vector", "path"]
    assert parquet.read_table(directory, "file", columns) == table.select(columns)
    monkeypatch.delattr(pq.ParquetFile, "read_row_groups")
    assert parquet.read_table(directory, "file", ["vector"]) == table.select(["vector"])


@pytest.mark.parametrize(
    "options",
    [{"data_page_version": "1.0"}, {"compression": "zstd"}, {"use_dictionary": True}, {}],
    ids=["version-1", "compressed", "dictionary", "nulls"],
)
def test_other_encodings_are_read_by_pyarrow(tmp_path, options):
    table = create_table(100, 8)
    if not options:
        table = table.take([0, None, 1])
    defaults = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    pq.write_table(table, tmp_path / "file", **defaults | options)
    assert parquet.read_table(open_directory(tmp_path), "file", ["vector"])[0] == table["vector"]


def test_bit_flip_is_detected_or_leaves_vectors_unchanged(tmp_path):
    directory, table = open_directory(tmp_path), create_table(5, 6).select(["vector"])
    parquet.write_table(directory, "file", table)
    data, detected_count = directory.read("file"), 0
    for bit in range(0, 8 * len(data), 9):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        (tmp_path / "file").write_bytes(flipped)
        try:
            assert parquet.read_table(directory, "file", ["vector"], 5) == table, bit
        except CorruptIndexFileError:
            detected_count += 1
    assert detected_count > 4 * 5 * 6


def test_columns_of_a_large_remote_file_take_one_round_trip_after_the_footer(
    tmp_path, measure_requests
):
    directory, table = open_directory(tmp_path), create_table(3000, 128)
    file = parquet.write_table(directory, "file", table, row_group_size=1000)
    rows, counters = measure_requests(
        tmp_path,
        lambda url: parquet.read_table(
            open_directory(url), "file", ["path", "label"], 3000, [0, 2]
        ),
    )
    assert rows == pa.concat_tables([table[:1000], table[2000:]]).select(["path", "label"])
    assert counters["rounds"] == 3  # the first checks the endpoint
    assert counters["bytes"] < file.byte_count / 5


def test_damaged_remote_file_raises_the_local_error(tmp_path, measure_requests):
    parquet.write_table(open_directory(tmp_path), "file", create_table(5, 6))
    (tmp_path / "truncated").write_bytes((tmp_path / "file").read_bytes()[:-9])
    (tmp_path / "empty").touch()

    def list_errors(location):
        messages = []
        for name, column in product(["missing", "empty", "truncated"], ["vector", "path"]):
            error_type = MissingIndexFileError if name == "missing" else CorruptIndexFileError
            with pytest.raises(error_type) as raised:
                parquet.read_table(open_directory(location), name, [column])
            messages.append(str(raised.value).replace(str(location), ""))
        return messages

    assert measure_requests(tmp_path, list_errors)[0] == list_errors(tmp_path)
