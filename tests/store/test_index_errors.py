"""An error in any storage call of `index` leaves the old or the new snapshot intact.

The distributed steps of an update run once and are recorded. Each storage call between them is then
failed in a run that replays those steps. Failing a call inside a step needs a full run, so a seeded
sample of those calls is failed; CBIR_FAULTS=N sets its size.
"""

import errno
import os
import random
from contextlib import nullcontext
from functools import partial
from pkgutil import resolve_name

import pytest

import cbir
from cbir.executors.local import open_local_executor
from cbir.executors.selection import ExecutorFactory
from cbir.filesystem import open_directory
from cbir.store.layout import Run
from tests import stored
from tests.photos import write_photos
from tests.store.faults import (
    REMEDY_BY_ERRNO,
    Fault,
    assert_one_line_error,
    intercept_storage,
    list_faults,
)
from tests.store.indexes import read_live_files, restore_index

FAULT_COUNT = int(os.environ.get("CBIR_FAULTS", "8"))
DISTRIBUTED_STEPS = (
    "commit.sample_stored_vectors",
    "commit.calibrate_snapshot",
    "pipeline.read_previous_state",
    "pipeline.read_source_state",
    "pipeline.compute_diff",
    "guards.check_changes",
    "pipeline.compact_images",
    "pipeline.update_clusters",
    "commit._write_skipped",
)


class StepRecorder:
    """Runs each step once. A later call restores the files that it wrote and returns its result."""

    def __init__(self, index):
        self.index, self.recordings = index, {}

    def __call__(self, step, *arguments):
        if step not in self.recordings:
            files_before = stored.read_tree(self.index)
            result = step(*arguments)
            new_files = stored.read_tree(self.index).items() - files_before.items()
            self.recordings[step] = result, new_files
        result, new_files = self.recordings[step]
        for name, data in new_files:
            open_directory(self.index).write(name, data)
        return result


@pytest.fixture(scope="module")
def outdated_collection(tmp_path_factory):
    """An index, and its source with an added, a removed and a corrupt file since the build."""
    root = tmp_path_factory.mktemp("outdated")
    source, template = root / "photos", root / "index"
    write_photos(source, 12)
    cbir.build(source, template, features="hsv", clusters=2, workers=2)
    write_photos(source, 1, first_seed=100)
    (source / "a/000.jpg").unlink()
    (source / "corrupt.jpg").write_bytes(b"corrupt")
    return source, template


@pytest.fixture
def index(outdated_collection, tmp_path):
    return restore_index(outdated_collection[1], tmp_path / "index")


@pytest.fixture
def run_update(outdated_collection, index, cli, monkeypatch):
    """A function that resets `index` and updates it, with its storage calls routed to `hook`."""
    source, template = outdated_collection

    def run_with_hook(hook):
        with monkeypatch.context() as patch:
            intercept_storage(patch, restore_index(template, index), hook)
            return cli("index", source, index, "--keep-days", 0, "--workers", 2)

    return run_with_hook


def assert_snapshot_intact(index, expected_number, old_files):
    snapshot = cbir.Index(index).snapshot
    snapshot.check_files_present()
    assert snapshot.manifest.snapshot_number == expected_number
    if expected_number == 1:
        assert old_files.items() <= stored.read_tree(index).items()
    else:
        assert "a/000.jpg" not in stored.read_vector_rows(index)["path"].to_pylist()


def test_error_in_any_storage_call_leaves_valid_snapshot(index, run_update, monkeypatch, tmp_path):
    old_files, log_path = read_live_files(index, [1]), tmp_path / "calls.log"

    def format_call_type(method, name):  # local, so that it pickles by value for the workers
        return f"{method} {name.partition('/')[0]}"

    def log_call(method, name, operation):  # to a file, since tasks run in other processes
        with open(log_path, "a") as log:
            print(format_call_type(method, name), file=log)
        return operation()

    # The recorded results refer to the executor's temporary files, so all runs share one executor.
    with open_local_executor(2) as executor, monkeypatch.context() as patch:
        patch.setattr(ExecutorFactory, "open_executor", lambda _: nullcontext(executor))
        patch.setattr("cbir.pipelines.indexing.plan.Run", partial(Run, id="0" * 12))
        step_recorder = StepRecorder(index)
        for step_name in DISTRIBUTED_STEPS:
            target = f"cbir.pipelines.indexing.{step_name}"
            patch.setattr(target, partial(step_recorder, resolve_name(target)))
        recorder = Fault()
        assert run_update(log_call).exit_code == run_update(recorder).exit_code == 0
        commit_index = recorder.calls.index(("create", "snapshots/2.json"))
        for fault in list_faults(recorder.calls):
            result = run_update(fault)
            is_committed = (fault.call_index + fault.is_applied) > commit_index
            assert_snapshot_intact(index, 2 if is_committed else 1, old_files)
            assert result.exit_code == (fault.call_index <= commit_index), fault
            if result.exit_code:
                assert_one_line_error(result)
            assert REMEDY_BY_ERRNO[fault.error_code] in result.stderr, fault

    driver_call_types = {format_call_type(*call) for call in recorder.calls[: commit_index + 1]}
    logged_call_types = log_path.read_text().partition("create snapshots")[0].splitlines()
    step_call_types = sorted(set(logged_call_types) - driver_call_types)
    assert {"read models", "read_range vectors", "write vectors"} <= set(step_call_types)
    cases = [(call_type, code) for call_type in step_call_types for code in REMEDY_BY_ERRNO]
    for call_type, error_code in random.Random(11).sample(cases, min(FAULT_COUNT, len(cases))):
        # This fails every call of the type, so a retried task fails too.
        def fail_call(method, name, operation, call_type=call_type, error_code=error_code):
            if format_call_type(method, name) == call_type:
                raise OSError(error_code, os.strerror(error_code), name)
            return operation()

        result = run_update(fail_call)
        assert_one_line_error(result)
        assert REMEDY_BY_ERRNO[error_code] in result.stderr, call_type
        assert error_code == errno.ENOENT or "--rebuild" not in result.stderr, call_type
        assert_snapshot_intact(index, 1, old_files)
