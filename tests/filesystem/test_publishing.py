"""If `_SUCCESS` exists, an output directory contains all the rows of one run and no others."""

import errno
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Barrier

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cbir.filesystem
from cbir.errors import CbirError, ConflictError
from cbir.filesystem import lease, open_directory
from cbir.filesystem.output import SKIPPED_FILE_NAME, JobOutput
from tests.store.faults import Fault, intercept_storage


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch):
    monkeypatch.setattr(lease, "TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(lease, "POLL_SECONDS", 0.001)


def stage_run(directory, value, job_name="hits"):
    """Stage two files that contain `value`, and return a function that publishes them."""
    output = JobOutput(directory, job_name)
    stems = [output.stage_table(pa.table({"run": [value]})) for _ in range(2)]
    return lambda: output.publish_results(stems, pa.table({"path": [value]}))


def read_result(path):
    """Return the run whose result is complete, or None if there is no `_SUCCESS`."""
    if not (path / "_SUCCESS").exists():
        return None
    value = json.loads((path / SKIPPED_FILE_NAME).read_text())["path"]
    assert pq.read_table(path)["run"].to_pylist() == [value] * 2
    return value


def intercept_run(patch, path, hook):
    stage_run(open_directory(path), "old")()
    intercept_storage(patch, path, hook)
    return stage_run(cbir.filesystem.open_directory(path), "first")


@pytest.fixture
def call_indices(tmp_path, monkeypatch):
    """The indices of the storage calls that `publish` makes, after those of staging."""
    with monkeypatch.context() as patch:
        publish = intercept_run(patch, tmp_path / "recorded", recorder := Fault())
    start = len(recorder.calls)
    publish()
    assert read_result(tmp_path / "recorded") == "first"
    return range(start, len(recorder.calls))


def test_second_run_publishes_while_the_first_is_paused(tmp_path, monkeypatch, call_indices):
    results = set()
    for call_index in call_indices:
        path, recorder = tmp_path / str(call_index), Fault()

        def publish_second_run(*arguments, path=path, recorder=recorder, call_index=call_index):
            if len(recorder.calls) == call_index:
                stage_run(open_directory(path), "second")()
                assert read_result(path) == "second"
            return recorder(*arguments)

        with (
            monkeypatch.context() as patch,
            pytest.raises(CbirError, match="other run"),
        ):
            intercept_run(patch, path, publish_second_run)()
        results.add(read_result(path))
    assert "second" in results <= {"second", None}


def test_killed_publisher_does_not_block_the_next_run(tmp_path, monkeypatch, call_indices):
    for call_index in call_indices:
        path = tmp_path / str(call_index)
        with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
            intercept_run(patch, path, Fault(call_index, errno.EIO))()  # nothing cleans up
        assert read_result(path) in ("old", None)
        JobOutput(open_directory(path), "hits").check_directory()
        stage_run(open_directory(path), "second")()
        assert read_result(path) == "second"
        assert not list(path.glob("_staging/*"))


@pytest.mark.parametrize("store", ["local", "s3"])
def test_exactly_one_concurrent_publisher_succeeds(tmp_path, monkeypatch, request, store):
    monkeypatch.setattr(lease, "TIMEOUT_SECONDS", 60)
    monkeypatch.setattr(lease, "POLL_SECONDS", 0.05)
    root = tmp_path if store == "local" else request.getfixturevalue("s3")
    directory, barrier = open_directory(f"{root}/published"), Barrier(3)

    def try_publish(value):
        output = JobOutput(directory, "hits")
        with suppress(CbirError), output.clean_up_staged_files():
            stem = output.stage_table(pa.table({"run": [value]}))
            barrier.wait()
            output.publish_results([stem])
            return stem

    with ThreadPoolExecutor(3) as pool:
        (published_stem,) = filter(None, pool.map(try_publish, "abc"))
    assert {entry.name for entry in directory.list()} == {"_SUCCESS", f"{published_stem}.parquet"}


def test_publishing_over_another_jobs_results_raises_conflict(tmp_path):
    stage_run(open_directory(tmp_path), "first", "duplicates")()
    with pytest.raises(ConflictError, match="another job published duplicates-"):
        stage_run(open_directory(tmp_path), "second")()
    assert read_result(tmp_path) == "first"
