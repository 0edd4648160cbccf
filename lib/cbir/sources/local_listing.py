"""List a source on a local file system, in partitions of its subdirectories."""

import errno
import json
import os
from collections.abc import Iterator, Sequence
from stat import S_ISDIR, S_ISREG
from typing import NamedTuple

from cbir.errors import CbirError
from cbir.filesystem.local import format_stamp, read_file
from cbir.filesystem.names import decode_name, encode_name
from cbir.images import file_types
from cbir.sources.entries import ListingEntry, classify_file, make_unreachable_entry
from cbir.sources.exclusion import Exclusion

_MAX_NEW_PARTITIONS = 64
_BROKEN_LINK_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


class _PendingDirectory(NamedTuple):
    """A directory that is not yet listed. Paths are encoded text, and end in `/`."""

    path: str  # relative to the source
    real_path: str  # absolute, with no symbolic links
    real_roots: Sequence[str]  # of the source, then of each link's target on the way to `path`
    is_system_directory: bool


def list_local_partition(
    root: str, partition: str, exclude: Sequence[str], exclusion: Exclusion, max_file_count: int
) -> Iterator[ListingEntry]:
    """Implement `list_partition` for `root`, a path in the operating system's encoding.

    `partition` is a JSON list of `_PendingDirectory`. Directories count toward `max_file_count`.
    """
    excluded_paths = tuple(_resolve_real_path(_to_os_path(location)) for location in exclude)
    if partition:
        pending_directories = [_PendingDirectory(*fields) for fields in json.loads(partition)]
    else:
        pending_directories = [_open_root(root)]
    listed_count = 0
    while pending_directories and listed_count < max_file_count:
        listed_count += 1
        for child in _list_directory(pending_directories.pop(), excluded_paths):
            if isinstance(child, ListingEntry):
                listed_count += 1
                yield child
            elif exclusion.find_glob(path := child.path.removesuffix("/")):
                yield ListingEntry(path, "excluded")
            else:
                pending_directories.append(child)
    for start in range(min(len(pending_directories), _MAX_NEW_PARTITIONS)):
        yield ListingEntry(json.dumps(pending_directories[start::_MAX_NEW_PARTITIONS]), "more")


def _open_root(root: str) -> _PendingDirectory:
    root = os.path.normpath(root)
    try:
        os.scandir(root).close()
    except FileNotFoundError:
        cause = "does not exist; check the path, and that its disk is mounted"
        if "*" in root or "{" in root:
            cause = "does not exist, and patterns are not expanded; give the directory"
    except NotADirectoryError:
        cause = "is a file; give a directory of images"
    except OSError as error:
        cause = f"cannot be listed ({error.strerror}); check its permissions and its disk"
    else:
        real_path = _resolve_real_path(root)
        return _PendingDirectory("", real_path, [real_path], is_system_directory=False)
    raise CbirError(f"{encode_name(root)} {cause}")


def _list_directory(
    directory: _PendingDirectory, excluded_paths: tuple[str, ...]
) -> Iterator[ListingEntry | _PendingDirectory]:
    try:
        # With a descriptor, the stat of each file does not resolve the whole path again.
        descriptor = os.open(_to_os_path(directory.real_path), os.O_RDONLY | os.O_DIRECTORY)
        try:
            with os.scandir(descriptor) as entries:
                for entry in entries:
                    if child := _classify_entry(entry, directory, excluded_paths):
                        yield child
        finally:
            os.close(descriptor)
    except OSError as error:
        path = directory.path.removesuffix("/")
        if directory.is_system_directory:
            yield ListingEntry(path, "ignored")
        else:
            yield make_unreachable_entry(path, error)


def _classify_entry(
    entry: os.DirEntry[str], parent: _PendingDirectory, excluded_paths: tuple[str, ...]
) -> ListingEntry | _PendingDirectory | None:
    name = encode_name(entry.name)
    path, real_path = parent.path + name, parent.real_path + name
    is_system_file = parent.is_system_directory or file_types.is_system_file(name)
    try:
        if entry.is_dir(follow_symlinks=False):
            if real_path + "/" in excluded_paths:
                return None
            return _PendingDirectory(path + "/", real_path + "/", parent.real_roots, is_system_file)
        if is_system_file:
            return ListingEntry(path, "ignored")
        if entry.is_symlink():
            return _follow_link(path, _to_os_path(real_path), parent.real_roots, excluded_paths)
        target = real_path if len(parent.real_roots) > 1 else None
        return _make_file_entry(path, name, real_path, entry.stat(), target)
    except FileNotFoundError:  # deleted since the directory was read
        return None
    except OSError as error:
        return make_unreachable_entry(path, error)


def _follow_link(
    path: str, link_os_path: str, real_roots: Sequence[str], excluded_paths: tuple[str, ...]
) -> ListingEntry | _PendingDirectory:
    try:
        file_stat = os.stat(link_os_path)
    except OSError as error:
        if error.errno not in _BROKEN_LINK_ERRNOS:
            raise
        return ListingEntry(path, "skipped", reason="a link that leads nowhere")
    real_path = _resolve_real_path(link_os_path)
    is_redundant = any(_overlaps_listing(real_path, real_root) for real_root in real_roots)
    if is_redundant or real_path.startswith(excluded_paths):
        return ListingEntry(path, "ignored")
    if S_ISDIR(file_stat.st_mode):
        real_roots = [*real_roots, real_path]
        return _PendingDirectory(path + "/", real_path, real_roots, is_system_directory=False)
    target = real_path.removesuffix("/")
    return _make_file_entry(path, os.path.basename(path), target, file_stat, target)


def _overlaps_listing(real_path: str, real_root: str) -> bool:
    """Return whether a link to `real_path` would list part of `real_root` twice, or be a cycle."""
    if real_path.startswith(real_root):
        components = real_path.removeprefix(real_root).split("/")[:-1]
        return not any(map(file_types.is_system_file, components))
    return real_root.startswith(real_path)


def _make_file_entry(
    path: str, name: str, real_path: str, file_stat: os.stat_result, target: str | None
) -> ListingEntry:
    extension_class = file_types.classify_extension(name)
    if not S_ISREG(file_stat.st_mode):
        if extension_class in ("image", "unsupported"):
            return ListingEntry(path, "skipped", reason="a pipe, socket or device, not a file")
        return ListingEntry(path, "ignored")
    status, reason = classify_file(
        name, extension_class, lambda: read_file(_to_os_path(real_path), file_types.HEADER_BYTES)
    )
    stamp = format_stamp(file_stat)
    return ListingEntry(path, status, file_stat.st_size, stamp, file_stat.st_mtime, reason, target)


def _resolve_real_path(os_path: str) -> str:
    """Return the real path of `os_path` as encoded text, with a trailing `/`."""
    return encode_name(os.path.realpath(os_path)).rstrip("/") + "/"


def _to_os_path(text: str) -> str:
    return os.fsdecode(decode_name(text))
