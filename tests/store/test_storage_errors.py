"""An error in any storage call deletes no live file, and is reported with its cause."""

import errno

import pytest

import cbir
from cbir import errors
from cbir.config import IndexOptions
from cbir.filesystem import open_directory
from cbir.pipelines.indexing.plan import create_plan
from cbir.store import manifest
from cbir.store.file_list import write_file_list
from cbir.store.layout import Run
from tests import stored
from tests.photos import write_photos
from tests.store.faults import (
    MUTATING_METHODS,
    REMEDY_BY_ERRNO,
    Fault,
    assert_one_line_error,
    intercept_storage,
    list_faults,
)
from tests.store.indexes import read_live_files, restore_index


def add_uncommitted_list(index):
    """Write the list of a rollback to snapshot 1 that is not committed yet."""
    directory = open_directory(index)
    files = cbir.Index(index, 1).snapshot.files
    write_file_list(directory, Run(directory, 4).generate_file_name("lists"), files)
    return {file.name: directory.read(file.name) for file in files}


@pytest.mark.parametrize("command", [["vacuum"], ["rollback", 2]], ids=["vacuum", "rollback"])
def test_error_in_any_storage_call_preserves_live_files(index, tmp_path, cli, monkeypatch, command):
    live_files = read_live_files(index, [2, 3]) | add_uncommitted_list(index)
    template = restore_index(index, tmp_path / "template")

    def run_with_fault(fault):
        with monkeypatch.context() as patch:
            intercept_storage(patch, restore_index(template, index), fault)
            return cli(command[0], index, *command[1:])

    recorder = Fault()
    assert run_with_fault(recorder).exit_code == 0
    assert {"list", "read", "write"} <= {method for method, _ in recorder.calls}
    first_mutation_index = min(
        i for i, (method, _) in enumerate(recorder.calls) if method in MUTATING_METHODS
    )
    for fault in list_faults(recorder.calls):
        result, files_after = run_with_fault(fault), stored.read_tree(index)
        assert live_files.items() <= files_after.items(), fault
        if result.exit_code or fault.error_code != errno.ENOENT:  # some files need not exist
            assert_one_line_error(result)
            assert REMEDY_BY_ERRNO[fault.error_code] in result.stderr, fault
            assert "corrupt" not in result.stderr, fault
            assert (
                fault.call_index > first_mutation_index
                or fault.is_applied
                or (files_after == stored.read_tree(template))
            )
        cbir.Index(index).snapshot.check_files_present()


@pytest.mark.parametrize(
    ("error_code", "expected_type"),
    [
        (errno.EIO, errors.TransientStorageError),
        (errno.ETIMEDOUT, errors.TransientStorageError),
        (errno.EACCES, errors.AccessDeniedError),
        (errno.ENOENT, errors.MissingIndexFileError),
        (errno.EMFILE, errors.StorageError),
    ],
)
def test_errno_of_any_read_maps_to_error_type(index, monkeypatch, error_code, expected_type):
    def verify_with_fault(fault):
        with monkeypatch.context() as patch:
            intercept_storage(patch, index, fault)
            cbir.Index(index).snapshot.verify_files()

    verify_with_fault(recorder := Fault())
    assert {"read", "open", "read_range"} <= {method for method, _ in recorder.calls}
    for call_index, (method, name) in enumerate(recorder.calls):
        if method != "list":
            with pytest.raises(expected_type, match=name) as raised:
                verify_with_fault(Fault(call_index, error_code))
            assert raised.type is expected_type


def test_rebuild_plan_raises_on_storage_error_instead_of_using_older_settings(
    index, tmp_path, monkeypatch
):
    write_photos(tmp_path / "photos", 1)

    def plan_with_fault(fault):
        with monkeypatch.context() as patch:
            intercept_storage(patch, index, fault)
            return create_plan(tmp_path / "photos", index, IndexOptions(rebuild=True))

    recorder = Fault()
    assert plan_with_fault(recorder).previous_manifest == manifest.read_manifest(
        open_directory(index), 3
    )
    for call_index in range(len(recorder.calls)):
        for error_code in (errno.EIO, errno.EACCES):
            with pytest.raises((errors.StorageError, OSError)):
                plan_with_fault(Fault(call_index, error_code))
