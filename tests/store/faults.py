"""Inject errors into the storage calls on an index, on the driver and in tasks."""

import errno
import io
import os
from contextlib import suppress
from dataclasses import dataclass, field

import pyarrow as pa

from cbir.filesystem import locations
from cbir.filesystem.local import LocalDirectory

DIRECTORY_METHODS = ("read", "open", "list", "write", "create", "move", "delete", "prune")
REMEDY_BY_ERRNO = {errno.EIO: "retry", errno.EACCES: "permissions", errno.ENOENT: ""}
MUTATING_METHODS = ("write", "create", "delete")


@dataclass
class Fault:
    """Fails the call at `call_index`, with `error_code` as its errno. It records every call."""

    call_index: int | None = None
    error_code: int = 0
    is_applied: bool = False  # the call takes effect, and only its response is lost
    calls: list = field(default_factory=list)

    def __call__(self, method, name, operation):
        self.calls.append((method, name))
        if len(self.calls) - 1 != self.call_index:
            return operation()
        if self.is_applied:
            with suppress(FileExistsError):
                operation()
        raise OSError(self.error_code, os.strerror(self.error_code), name)


def list_faults(calls):
    """Return a fault for each errno and each of `calls`, and a lost response for each mutation."""
    faults = [Fault(i, code) for i in range(len(calls)) for code in REMEDY_BY_ERRNO]
    mutation_indices = [i for i, (method, _) in enumerate(calls) if method in MUTATING_METHODS]
    return faults + [Fault(i, errno.EIO, is_applied=True) for i in mutation_indices]


def intercept_storage(patch, index, hook):
    """Route each call on `index` through `hook(method, name, operation)`, ranged reads too."""

    # The classes are local so that they pickle by value for the worker processes.
    class InterceptedStream(io.BytesIO):
        def read(self, size=-1):
            return hook("read_range", self.name, lambda: io.BytesIO.read(self, size))

    class InterceptedDirectory(LocalDirectory):
        def open(self, name):
            stream = InterceptedStream(hook("open", name, lambda: LocalDirectory.read(self, name)))
            stream.name = name
            return pa.PythonFile(stream, mode="r")

    def wrap_method(method):
        def call_method(self, *arguments):
            name = arguments[0] if arguments and isinstance(arguments[0], str) else ""
            return hook(method, name, lambda: getattr(LocalDirectory, method)(self, *arguments))

        return call_method

    for method in set(DIRECTORY_METHODS) - {"open"}:
        setattr(InterceptedDirectory, method, wrap_method(method))

    def open_directory(location):
        directory = locations.open_directory(location)
        return (
            InterceptedDirectory(str(index), open_parent=None)
            if directory.location == str(index)
            else directory
        )

    for module in ("cbir.pipelines.indexing.plan", "cbir.index", "cbir.filesystem"):
        patch.setattr(f"{module}.open_directory", open_directory)


def assert_one_line_error(result):
    assert result.exit_code == 1, result
    assert result.stderr.splitlines()[-1].startswith("cbir: "), result
    assert "Traceback" not in result.stderr
