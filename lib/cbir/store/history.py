"""Snapshot history, rollback, and vacuum of expired snapshots and unreferenced files."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from cbir.errors import (
    CorruptIndexFileError,
    DamagedIndexError,
    MissingIndexFileError,
    UnsupportedFormatError,
)
from cbir.filesystem import Directory
from cbir.progress import logger
from cbir.store import layout, manifest
from cbir.store.file_list import read_file_list, write_file_list
from cbir.store.manifest import ChangeCounts, Manifest
from cbir.store.read_errors import strip_remedy
from cbir.store.retention import select_expired
from cbir.store.snapshot import Snapshot


class History(NamedTuple):
    """The unexpired snapshots by number, oldest first."""

    manifests: dict[int, Manifest]
    errors: dict[int, DamagedIndexError]  # of the manifests that are damaged


class VacuumSummary(NamedTuple):
    snapshot_count: int
    file_count: int
    byte_count: int

    def to_dict(self) -> dict[str, int]:
        return {
            "snapshots": self.snapshot_count,
            "files": self.file_count,
            "bytes": self.byte_count,
        }


def read_history(directory: Directory, snapshot_numbers: list[int]) -> History:
    """Read the manifests of the ascending `snapshot_numbers`. A `StorageError` propagates."""
    history = History({}, {})
    for number in snapshot_numbers:
        try:
            history.manifests[number] = manifest.read_manifest(directory, number)
        except DamagedIndexError as error:
            # A concurrent vacuum may have expired the snapshot, which is not damage.
            if number in manifest.list_snapshot_numbers(directory):
                history.errors[number] = error
        except UnsupportedFormatError as error:
            if number == snapshot_numbers[-1]:
                raise
            history.errors[number] = CorruptIndexFileError(str(error))
    return history


def roll_back_snapshot(directory: Directory, target_number: int) -> Manifest:
    """Commit a new snapshot with the contents of snapshot `target_number`."""
    run = layout.Run(directory, manifest.resolve_snapshot_number(directory, None) + 1)
    try:
        new_manifest = _prepare_rollback(run, Snapshot.open(directory, target_number))
    except DamagedIndexError as error:
        # Raises if the cause is that a vacuum expired the target.
        manifest.resolve_snapshot_number(directory, target_number)
        raise type(error)(
            f"cannot roll back to snapshot {target_number}: {strip_remedy(error)}; "
            "restore it, or choose another"
        ) from None
    manifest.commit_manifest(directory, new_manifest)
    return new_manifest


def _prepare_rollback(run: layout.Run, target: Snapshot) -> Manifest:
    """Write the new snapshot's file list, validate the snapshot, and return its manifest."""
    target_number, list_name = target.manifest.snapshot_number, run.generate_file_name("lists")
    manifest.check_writable(run.directory, target.manifest)
    target.check_model()
    target.check_features()
    try:
        # The new list protects the files from any vacuum that expires the target after the check
        # below. A vacuum that expired it earlier makes the check fail.
        checksum = write_file_list(run.directory, list_name, target.files)
        new_manifest = replace(
            target.manifest.attach_file_list(list_name, checksum),
            snapshot_number=run.snapshot_number,
            action=f"rollback to {target_number}",
            changes=ChangeCounts(),
        )
        manifest.resolve_snapshot_number(run.directory, target_number)
        Snapshot(run.directory, new_manifest).check_files_present()
    except Exception:
        with suppress(OSError):  # a vacuum deletes it after the next commit
            run.directory.delete([list_name])
        raise
    return replace(new_manifest, created_at=manifest.format_current_time())


def vacuum_snapshots(
    directory: Directory,
    keep_days: float | None = None,
    warn: Callable[[str], None] = logger.warning,
) -> VacuumSummary:
    """Expire the snapshots superseded over `keep_days` ago, and delete unreferenced files.

    A storage error, or damage to the newest snapshot, raises before any file is deleted. An older
    snapshot that is damaged protects every file that it could list, until it expires.
    """
    modified_times = {
        number: file.modified_time
        for number, file in manifest.list_manifest_files(directory).items()
    }
    newest_number = max(modified_times or manifest.require_snapshot_numbers(directory))
    manifests, errors = read_history(directory, list(modified_times))
    if newest_number in errors:
        raise errors[newest_number]
    if newest_number not in manifests:  # superseded and expired since the listing
        return vacuum_snapshots(directory, keep_days, warn)
    manifest.check_writable(directory, manifests[newest_number])
    modified_times = {
        number: time
        for number, time in modified_times.items()
        if number in manifests or number in errors
    }
    expired_numbers = select_expired(modified_times, manifests, keep_days)

    file_sizes = {entry.name: entry.size for entry in directory.list()}
    live_names: set[str] = set()
    for number in manifests.keys() - expired_numbers:
        snapshot = Snapshot(directory, manifests[number])
        try:
            snapshot.check_files_present(file_sizes)
            # The expiring snapshots may have the last intact model.
            if number == newest_number and expired_numbers:
                snapshot.check_model()
            live_names.update(file.name for file in snapshot.files)
            live_names.add(snapshot.manifest.file_list_name)
        except DamagedIndexError as error:
            if number not in manifest.list_snapshot_numbers(directory):  # another vacuum expired it
                return vacuum_snapshots(directory, keep_days, warn)
            if number == newest_number:
                raise
            errors[number] = error

    damaged_numbers = sorted(errors.keys() - expired_numbers)
    for number in damaged_numbers:
        warn(
            f"{strip_remedy(errors[number])}; the files that snapshot {number} may need are "
            "retained until it expires, which `cbir vacuum --keep-days 0` does now"
        )
    for number in sorted(expired_numbers):
        manifest.expire_snapshot(directory, number)

    # This listing must follow the expiry: see `_prepare_rollback`.
    pending_names = _read_uncommitted_lists(directory, newest_number, warn)
    if pending_names is None:
        return VacuumSummary(len(expired_numbers), 0, 0)
    live_names.update(pending_names)
    # A snapshot lists only files that were written for it or for an earlier one.
    deletable_numbers = range(max(damaged_numbers, default=0) + 1, newest_number + 1)
    unreferenced_names = [
        name
        for name in file_sizes.keys() - live_names
        if _get_snapshot_number(name) in deletable_numbers
    ]
    directory.delete(sorted(unreferenced_names))
    directory.prune()
    byte_count = sum(file_sizes[name] for name in unreferenced_names)
    return VacuumSummary(len(expired_numbers), len(unreferenced_names), byte_count)


def _get_snapshot_number(name: str) -> int:
    return layout.parse_snapshot_number(name) or 0


def _read_uncommitted_lists(
    directory: Directory, newest_number: int, warn: Callable[[str], None]
) -> Iterable[str] | None:
    """Return the files in the lists of running writers, or None if they cannot be determined."""
    names: set[str] = set()
    for entry in list(directory.list("lists")):
        if _get_snapshot_number(entry.name) > newest_number and entry.name.endswith(".parquet"):
            try:
                names.update(file.name for file in read_file_list(directory, entry.name, None))
            except MissingIndexFileError:  # a later list, which the listing missed, may replace it
                return None
            except CorruptIndexFileError as error:
                warn(f"{strip_remedy(error)}; no file is deleted until the next commit")
                return None
    return names
