"""Indexes with several snapshots, derived from a format's fixture without running a job."""

import os
import shutil
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cbir.filesystem import open_directory
from cbir.store import manifest
from cbir.store.file_list import write_file_list
from cbir.store.layout import Run
from cbir.store.snapshot import Snapshot
from tests import stored


def edit_manifest(index, number, **values):
    """Replace top-level values or settings, with a valid checksum and the same file times."""
    path, fields = index / f"snapshots/{number}.json", stored.read_manifest(index, number)
    for key, value in values.items():
        (fields if key in fields else fields["settings"])[key] = value
    overwrite_file(path, stored.format_manifest(fields).encode())


def overwrite_file(path, data):
    """Change the content but not the modification time, as corruption does."""
    file_stat = path.stat()
    path.write_bytes(data)
    os.utime(path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))


def backdate_snapshot(index, number, days):
    created_at = datetime.now(UTC) - timedelta(days=days)
    edit_manifest(index, number, created=created_at.isoformat(timespec="milliseconds"))
    os.utime(index / f"snapshots/{number}.json", (created_at.timestamp(),) * 2)


def commit_copy(index):
    """Commit a snapshot that shares the images table with the newest, and copies the rest."""
    directory = open_directory(index)
    base = Snapshot.open(directory)
    run = Run(directory, base.manifest.snapshot_number + 1)
    files, new_names = base.get_table_files("images"), {}
    for file in set(base.files) - set(files):
        name = run.generate_file_name(file.name.rpartition("/")[0], file.name.rpartition(".")[2])
        directory.write(name, directory.read(file.name))
        files.append(file._replace(name=name))
        new_names[file.name] = name
    list_name = run.generate_file_name("lists")
    checksum = write_file_list(directory, list_name, files)
    checksums = base.manifest.checksums.items()
    new_manifest = replace(
        base.manifest,
        snapshot_number=run.snapshot_number,
        action="retrain",
        model_file_name=new_names[base.manifest.model_file_name],
        covariance_file_name=new_names[base.manifest.covariance_file_name],
        checksums={new_names.get(name, name): value for name, value in checksums},
    )
    manifest.commit_manifest(directory, new_manifest.attach_file_list(list_name, checksum))


def create_index(index, format_version):
    """Create three snapshots. With the stored `keep_days` of 7, a vacuum expires only the first.

    In format 2, the last two have a delta and a deletion vector.
    """
    shutil.copytree(Path(__file__).parent / f"format-{format_version}", index)
    edit_manifest(index, format_version, metadata=None)
    while not (index / "snapshots/3.json").exists():
        commit_copy(index)
    for number, days in {1: 30, 2: 20, 3: 6.5}.items():
        backdate_snapshot(index, number, days)
    return index


def get_snapshot_file(index, number, key):
    """Return the path of a snapshot's `manifest`, `files` or `model`."""
    if key == "manifest":
        return index / f"snapshots/{number}.json"
    fields = stored.read_manifest(index, number)
    return index / (stored.get_file_list_name(fields) if key == "files" else fields[key])


def read_live_files(index, numbers):
    """Return the content of every file that the snapshots `numbers` need, by name."""
    names = []
    for number in numbers:
        list_name = stored.get_file_list_name(stored.read_manifest(index, number))
        names += [f"snapshots/{number}.json", list_name]
        names += stored.read_parquet(index / list_name)["name"].to_pylist()
    return {name: (index / name).read_bytes() for name in names}


def restore_index(template, index):
    shutil.rmtree(index, ignore_errors=True)
    return shutil.copytree(template, index)
