"""A directory on a local or mounted file system."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from io import BufferedReader
from stat import S_ISDIR, S_ISREG

import pyarrow as pa

from cbir.errors import UnknownOutcomeError
from cbir.filesystem import atomic
from cbir.filesystem.directory import BytesLike, FileInfo, ParentOpener
from cbir.filesystem.names import decode_name, encode_name
from cbir.filesystem.urls import is_url, strip_hadoop_scheme

_HARD_LINK_UNSUPPORTED_ERRNOS = (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)
_MAX_MKDIR_ATTEMPTS = 100


@dataclass(frozen=True)
class LocalDirectory:
    """Implements `Directory` with POSIX file operations."""

    location: str
    open_parent: ParentOpener = field(kw_only=True, compare=False, repr=False)
    is_remote = False

    def locate(self, name: str) -> str:
        if is_url(name):
            directory, name = self.open_parent(name)
            return directory.locate(name)
        return self._resolve_path(name)

    def read(self, name: str, limit: int | None = None) -> bytes:
        if is_url(name):
            directory, name = self.open_parent(name)
            return directory.read(name, limit)
        return read_file(self._resolve_path(name), limit)

    def open(self, name: str) -> pa.NativeFile:
        self.stat(name)  # rejects a pipe, which would block on open
        return pa.OSFile(os.fsencode(self._resolve_path(name)))

    def open_stream(
        self, name: str, span: tuple[int, int] = (0, 0), size: int | None = None
    ) -> BufferedReader:
        self.stat(name)
        return open(self._resolve_path(name), "rb")

    def stat(self, name: str) -> FileInfo:
        if is_url(name):
            directory, base_name = self.open_parent(name)
            return directory.stat(base_name)._replace(name=name)
        path = self._resolve_path(name)
        return _make_file_info(name, _require_regular_file(os.stat(path), path))

    def list(self, prefix: str = "") -> Iterator[FileInfo]:
        pending_prefixes = [prefix.rstrip("/") + "/" if prefix else ""]
        while pending_prefixes:
            parent = pending_prefixes.pop()
            with suppress(FileNotFoundError), os.scandir(self._resolve_path(parent)) as children:
                for child in children:
                    name = parent + encode_name(child.name)
                    with suppress(FileNotFoundError):
                        if child.is_dir(follow_symlinks=False):
                            pending_prefixes.append(name + "/")
                        else:
                            yield _make_file_info(name, child.stat(follow_symlinks=child.is_file()))

    def write(self, name: str, data: BytesLike) -> None:
        path = self._resolve_path(name)
        with _write_temporary_file(path, data) as temporary_path:
            os.replace(temporary_path, path)
        _sync_parent_directory(path)

    def create(self, name: str, data: BytesLike) -> None:
        path = self._resolve_path(name)
        with _write_temporary_file(path, data) as temporary_path:
            try:
                os.link(temporary_path, path)
            except OSError as error:
                if error.errno in _HARD_LINK_UNSUPPORTED_ERRNOS:
                    raise atomic.create_non_atomic_error(self, "it has no hard links") from error
                # NFS can report a failure for a link that it created, if the response was lost.
                with _translate_to_unknown_outcome(path):
                    is_linked = _is_same_file(temporary_path, path)
                if not is_linked:
                    raise
        with _translate_to_unknown_outcome(path):
            _sync_parent_directory(path)

    def check_atomic(self, name: str) -> None:
        atomic.check_atomic(self, name)

    def move(self, name: str, new_name: str) -> None:
        old_path, new_path = self._resolve_path(name), self._resolve_path(new_name)
        os.lstat(old_path)  # distinguishes a missing file from a missing parent directory
        _create_with_parents(new_path, lambda: os.replace(old_path, new_path))
        _sync_parent_directory(new_path)

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                os.unlink(self._resolve_path(name))

    def prune(self) -> None:
        for parent, subdirectories, _ in os.walk(self._resolve_path(""), topdown=False):
            for directory in subdirectories:
                with suppress(OSError):
                    os.rmdir(os.path.join(parent, directory))

    def _resolve_path(self, name: str) -> str:
        path = os.fsdecode(decode_name(os.path.join(self.location, name)))
        # An existing subdirectory named `file:` takes precedence.
        if (stripped_name := strip_hadoop_scheme(name)) != name and not os.path.lexists(path):
            return self._resolve_path(stripped_name)
        return path


def read_file(path: str, limit: int | None = None) -> bytes:
    """Return the content of the regular file `path`, or its first `limit` bytes."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a pipe would block
    try:
        size = _require_regular_file(os.fstat(descriptor), path).st_size
        os.set_blocking(descriptor, True)
        with open(descriptor, "rb", closefd=False) as file:
            # `read(n)` allocates n bytes regardless of the file's size.
            return file.read(None if limit is None else min(limit, size))
    finally:
        os.close(descriptor)


def _require_regular_file(file_stat: os.stat_result, path: str) -> os.stat_result:
    if S_ISDIR(file_stat.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not S_ISREG(file_stat.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file", path)
    return file_stat


def format_stamp(file_stat: os.stat_result) -> str:
    """Return `MTIME_NS:CTIME_NS`. A program can restore a file's mtime, but not its ctime."""
    return f"{file_stat.st_mtime_ns}:{file_stat.st_ctime_ns}"


def _make_file_info(name: str, file_stat: os.stat_result) -> FileInfo:
    return FileInfo(name, file_stat.st_size, format_stamp(file_stat), file_stat.st_mtime)


@contextmanager
def _write_temporary_file(path: str, data: BytesLike) -> Iterator[str]:
    """Yield the path of a synced temporary file with `data`, in the directory of `path`."""
    parent, name = os.path.split(path)
    temporary_path = os.path.join(parent, f".{name}.{os.urandom(6).hex()}.tmp")
    try:
        with _create_with_parents(path, lambda: open(temporary_path, "xb")) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield temporary_path
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from error  # not the temporary path
    finally:
        with suppress(OSError):
            os.unlink(temporary_path)


def _create_with_parents[T](path: str, create_entry: Callable[[], T]) -> T:
    """Call `create_entry`, creating the parents of `path` again if a concurrent `prune` runs."""
    parent = os.path.dirname(path)
    for _ in range(_MAX_MKDIR_ATTEMPTS):
        with suppress(FileNotFoundError):
            return create_entry()
        with suppress(FileExistsError):
            _create_with_parents(parent, lambda: os.mkdir(parent))
            _sync_parent_directory(parent)
    return create_entry()


def _sync_parent_directory(path: str) -> None:
    """Sync the directory of `path`, without which a new entry may not survive a power failure."""
    try:
        descriptor = os.open(os.path.dirname(path), os.O_RDONLY)
    except FileNotFoundError, PermissionError:  # concurrently pruned, or write-only
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # unsupported on some SMB and FUSE
            raise
    finally:
        os.close(descriptor)


def _is_same_file(first_path: str, second_path: str) -> bool:
    try:
        return os.path.samefile(first_path, second_path)
    except FileNotFoundError:
        return False


@contextmanager
def _translate_to_unknown_outcome(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnknownOutcomeError(
            f"cannot tell whether {path} was written ({error.strerror}); check the disk, and rerun"
        ) from error
