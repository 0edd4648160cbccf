import errno
import os

import numpy as np
import pyarrow as pa
import pytest

from cbir.errors import CbirError
from cbir.executors import spill


@pytest.mark.parametrize("seed", range(10))
def test_shuffle_groups_equal_keys_and_sorts_across_files(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "SHUFFLE_BUFFER_BYTES", 500)
    monkeypatch.setattr(spill, "BATCH_BYTES", 300)
    rng = np.random.default_rng(seed)
    table = pa.table({"key": rng.choice(list("abcdefg"), 300), "n": rng.permutation(300)})
    partition_count = int(rng.integers(1, 6))
    tables = (table[start : start + 20] for start in range(0, 300, 20))
    paths = spill.write_shuffle(str(tmp_path), tables, "key", partition_count)
    assert len(paths) > 1
    seen_keys = []
    for index in range(partition_count):
        batches = spill.read_shuffle(paths, index, [("n", "descending")])
        rows = [row for batch in batches for row in batch.to_pylist()]
        seen_keys += (keys := {row["key"] for row in rows})
        expected = [row for row in table.to_pylist() if row["key"] in keys]
        assert rows == sorted(expected, key=lambda row: -row["n"])
    assert sorted(seen_keys) == list("abcdefg")


def test_full_disk_error_names_the_directory_and_tmpdir(tmp_path, monkeypatch):
    def open_full_device(*_, **__):
        return os.open("/dev/full", os.O_WRONLY), "/dev/full"

    if not os.path.exists("/dev/full"):
        pytest.skip("no /dev/full")
    monkeypatch.setattr("tempfile.mkstemp", open_full_device)
    with pytest.raises(CbirError, match=f"{tmp_path}: {os.strerror(errno.ENOSPC)}.*TMPDIR"):
        spill.write_partition(str(tmp_path), iter([pa.table({"n": range(100_000)})]))
