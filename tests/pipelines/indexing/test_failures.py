"""Whatever stops a run, the index is a complete old or new snapshot."""

import errno
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Barrier

import pytest

import cbir
from cbir.errors import CbirError, ConflictError
from cbir.filesystem.local import LocalDirectory
from cbir.pipelines.indexing import pipeline, source_state
from tests import stored
from tests.data import REPOSITORY_ROOT
from tests.photos import generate_photo, write_photo, write_photos

# Each kill costs a new process. CBIR_KILLS=20 adds that many, spread over the whole run.
KILL_POINTS = ["commit", "vacuum", *range(1, 2 * int(os.environ.get("CBIR_KILLS", "0")), 2)]


@pytest.fixture
def changed_collection(tmp_path):
    """An index with deltas whose source has changed, and the paths that it holds and should hold.

    The next run merges some files, and adds deltas and deletion vectors to others.
    """
    source, index = tmp_path / "photos", tmp_path / "index"
    write_photos(source, 60)
    cbir.build(source, index, features="hsv", workers=2)
    write_photos(source, 2, first_seed=200)
    (source / "c/059.jpg").unlink()
    cbir.build(source, index, workers=2)
    old_paths = sorted(stored.read_tree(source))
    write_photos(source, 12, first_seed=100)
    for name in old_paths[:6]:
        (source / name).unlink()
    return source, index, old_paths, sorted(stored.read_tree(source))


def read_paths(index):
    """Return the paths, by a search that reads every row of every table."""
    opened = cbir.Index(index)
    opened.snapshot.check_files_present()
    hits = opened.search(generate_photo(0), 1000, probes="all", rerank="regions")
    return sorted(hits["path"].to_pylist())


def intercept_writes(patch, hook):
    """Call `hook(directory, name)` before each change to the index, on the driver and in tasks."""

    class InterceptedDirectory(LocalDirectory):
        def write(self, name, data):
            hook(self, name)
            super().write(name, data)

        def create(self, name, data):
            hook(self, name)
            super().create(name, data)

        def delete(self, names):
            for name in names:
                hook(self, name)
                super().delete([name])

    def open_directory(location, open_original=cbir.filesystem.open_directory):
        directory = open_original(location)
        return (
            InterceptedDirectory(directory.location, open_parent=None)
            if directory.location.endswith("/index")
            else directory
        )

    patch.setattr("cbir.pipelines.indexing.plan.open_directory", open_directory)


def test_index_is_complete_between_any_two_writes(changed_collection, monkeypatch, tmp_path):
    source, index, old_paths, new_paths = changed_collection

    def copy_index(directory, _):
        subprocess.run(
            ["cp", "-al", directory.location, f"{tmp_path}/frozen-{time.monotonic_ns():020}"]
        )

    old_files = {file.name: file for file in cbir.Index(index).snapshot.vector_files}
    with monkeypatch.context() as patch:
        intercept_writes(patch, copy_index)
        cbir.build(source, index, keep_days=0)
    snapshot = cbir.Index(index).snapshot
    removed_names = old_files.keys() - {file.name for file in snapshot.vector_files}
    assert {Path(name).name[0] for name in removed_names} == {"1", "2"}  # a base file and a delta
    assert len(snapshot.vector_files) > len(snapshot.segments)
    assert any(file.deletion_vector for file in snapshot.vector_files)
    copies = sorted(tmp_path.glob("frozen-*"))
    states = [read_paths(copy) for copy in copies]
    commit = states.index(new_paths)
    assert min(commit, len(states) - commit) >= 10
    assert states == [old_paths] * commit + [new_paths] * (len(states) - commit)
    for copy in copies[1], copies[commit // 2]:
        cbir.build(source, copy)
        assert read_paths(copy) == new_paths


@pytest.mark.parametrize("kill_point", KILL_POINTS)
def test_sigkill_leaves_a_complete_snapshot(changed_collection, tmp_path, kill_point):
    source, index, old_paths, new_paths = changed_collection
    variables = {
        "KILL_AT": str(kill_point),
        "KILL_UNDER": str(index),
        "FAULT_LOG_DIRECTORY": str(tmp_path),
    }
    python_path = os.pathsep.join(str(REPOSITORY_ROOT / name) for name in ("tests/faults", "lib"))
    variables |= {"PYTHONPATH": python_path, "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-m", "cbir", "index", source, index, "--keep-days", "0"]
    result = subprocess.run(command, env=os.environ | variables, start_new_session=True)
    assert result.returncode == -9
    assert read_paths(index) in {"commit": [old_paths], "vacuum": [new_paths]}.get(
        kill_point, [old_paths, new_paths]
    )
    assert cbir.build(source, index, keep_days=0).snapshot == 3
    assert read_paths(index) == new_paths


def test_run_resumes_after_a_full_disk(changed_collection, monkeypatch):
    source, index, old_paths, new_paths = changed_collection

    def raise_disk_full(prefix, _, name):
        if name.startswith(prefix):
            raise OSError(errno.ENOSPC, "No space left on device", name)

    for prefix in ("journal", "vectors", "snapshots"):
        with monkeypatch.context() as patch:
            intercept_writes(patch, partial(raise_disk_full, prefix))
            with pytest.raises((CbirError, OSError), match="No space left"):
                cbir.build(source, index)
        assert read_paths(index) == old_paths
        assert not list(index.glob("vectors/*/3-*"))
    monkeypatch.setattr(source_state, "describe_files", None)  # nothing is left to decode
    assert cbir.build(source, index).added == 12
    assert read_paths(index) == new_paths


def test_one_of_two_concurrent_runs_gets_a_conflict(changed_collection, monkeypatch, tmp_path):
    source, index, old_paths, _ = changed_collection
    other = shutil.copytree(source, tmp_path / "other")
    write_photo(other / "extra.jpg", 500)
    barrier = Barrier(2)

    def create_plan(*arguments, create_plan=pipeline.create_plan):
        plan = create_plan(*arguments)
        barrier.wait()
        return plan

    monkeypatch.setattr(pipeline, "create_plan", create_plan)
    hit_counts = []
    with ThreadPoolExecutor(2) as pool:
        runs = {each: pool.submit(cbir.build, each, index, keep_days=0) for each in (source, other)}
        while not all(run.done() for run in runs.values()):
            hit_counts.append(len(cbir.Index(index).search(generate_photo(0), 1000)))
    (winner,) = [each for each, run in runs.items() if not run.exception()]
    assert [type(run.exception()) for run in runs.values()].count(ConflictError) == 1
    assert read_paths(index) == sorted(stored.read_tree(winner))
    assert len(old_paths) in set(hit_counts) <= {len(old_paths), len(read_paths(index))}


def test_files_invisible_to_the_driver_are_not_committed(changed_collection, monkeypatch):
    source, index, old_paths, _ = changed_collection
    driver_pid = os.getpid()

    def redirect_write(directory, _):
        if os.getpid() != driver_pid:
            object.__setattr__(directory, "location", f"{index}-elsewhere")

    intercept_writes(monkeypatch, redirect_write)
    with pytest.raises(CbirError, match="the driver cannot see"):
        cbir.build(source, index)
    assert read_paths(index) == old_paths
