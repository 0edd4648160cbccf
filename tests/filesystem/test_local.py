import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from cbir.errors import CbirError
from cbir.filesystem import open_directory


def make_failing_function(error_number):
    def raise_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    return raise_error


def test_hadoop_path_is_absolute_unless_it_exists_as_a_relative_path(tmp_path):
    directory, name = open_directory(f"file:{tmp_path}/a%20 b"), f"file:{tmp_path}/outside"
    assert directory.location == f"{tmp_path}/a%20 b"
    (tmp_path / "outside").write_bytes(b"outside")
    assert (directory.read(name), directory.locate(name)) == (b"outside", f"{tmp_path}/outside")
    open_directory(f"{directory.location}/file:{tmp_path}").write("outside", b"inside")
    assert [(entry.name, directory.read(entry.name)) for entry in directory.list()] == [
        (name, b"inside")
    ]


def test_exactly_one_concurrent_create_succeeds(tmp_path):
    directory = open_directory(tmp_path)

    def try_create(attempt):
        try:
            directory.create(f"s/{attempt // 4}", b"%d" % attempt)
        except FileExistsError:
            return False
        return True

    with ThreadPoolExecutor(4) as pool:
        successful_attempts = [
            attempt
            for attempt, is_created in enumerate(pool.map(try_create, range(100)))
            if is_created
        ]
    assert successful_attempts == [int(directory.read(f"s/{index}")) for index in range(25)]


def test_write_recreates_concurrently_pruned_parents(tmp_path, monkeypatch):
    directory, mkdir, created_paths = open_directory(tmp_path), os.mkdir, []

    def mkdir_then_prune(path):
        mkdir(path)
        created_paths.append(path)
        if len(created_paths) in (1, 3):
            directory.prune()

    monkeypatch.setattr(os, "mkdir", mkdir_then_prune)
    directory.write("a/b/c", b"1")
    assert len(created_paths) > 2
    assert directory.read("a/b/c") == b"1"
    directory.delete(["a/b/c"])
    directory.prune()
    assert not any(tmp_path.iterdir())


def test_failed_write_keeps_the_old_file_and_no_temporary_file(tmp_path, monkeypatch):
    directory = open_directory(tmp_path)
    directory.write("a", b"old")
    monkeypatch.setattr(os, "fsync", make_failing_function(errno.ENOSPC))
    with pytest.raises(OSError, match=r"No space.*/a'"):
        directory.write("a", b"new")
    assert (os.listdir(tmp_path), directory.read("a")) == (["a"], b"old")


def test_file_system_without_hard_links_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", make_failing_function(errno.EPERM))
    with pytest.raises(CbirError, match="cannot commit atomically"):
        open_directory(tmp_path).check_atomic("scratch")
    assert not any(tmp_path.iterdir())


def test_create_succeeds_when_nfs_retransmits_the_link(tmp_path, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: (link(*paths), link(*paths)))
    open_directory(tmp_path).create("a", b"content")
    assert (tmp_path / "a").read_bytes() == b"content"


def test_pipe_is_rejected_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    directory = open_directory(tmp_path)
    for operation in (directory.read, directory.open, directory.stat):
        with pytest.raises(OSError, match="Not a regular file"):
            operation("pipe")


def test_file_as_directory_raises_not_a_directory(tmp_path):
    (tmp_path / "file").touch()
    directory = open_directory(tmp_path / "file")
    with pytest.raises(NotADirectoryError):
        next(directory.list())
    with pytest.raises(NotADirectoryError):
        directory.create("a/b", b"")


def test_write_under_a_dangling_link_raises_file_not_found(tmp_path):
    (tmp_path / "index").symlink_to("unmounted")
    with pytest.raises(FileNotFoundError):
        open_directory(tmp_path / "index").write("a/b/c/d/e", b"")


def test_listing_skips_concurrently_deleted_files(tmp_path):
    directory, names = open_directory(tmp_path), ["a", "b", "c", "d/e"]
    for name in names:
        directory.write(name, b"")
    entries = directory.list()
    next(entries)
    directory.delete(names)
    directory.prune()
    assert list(entries) == []


def test_stamp_changes_when_an_edit_keeps_size_and_mtime(tmp_path):
    directory, path = open_directory(tmp_path), tmp_path / "a"
    path.write_bytes(b"old")
    old_info, file_stat = directory.stat("a"), path.stat()
    while path.stat().st_ctime_ns == file_stat.st_ctime_ns:  # the kernel's clock is coarse
        path.write_bytes(b"new")
        os.utime(path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    (new_info,) = directory.list()
    assert (new_info.size, new_info.modified_time) == (old_info.size, old_info.modified_time)
    assert old_info.stamp != new_info.stamp == directory.stat("a").stamp
