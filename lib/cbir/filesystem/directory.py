"""The storage interface that local directories and object stores implement."""

from collections.abc import Callable, Iterable, Iterator
from io import BufferedReader
from typing import NamedTuple, Protocol

import pyarrow as pa

type BytesLike = bytes | memoryview | pa.Buffer
# Opens the directory of an absolute path or URL, which may be in another kind of storage.
type ParentOpener = Callable[[str], tuple[Directory, str]]


class FileInfo(NamedTuple):
    """A file's metadata, from a listing or `stat`."""

    name: str
    size: int
    stamp: str  # changes when the file does: `local.format_stamp`, or the ETag
    modified_time: float  # seconds since the epoch


class Directory(Protocol):
    """A local directory or a prefix in a bucket. Its pickle contains only its location.

    Names are encoded text (see `names`), relative to the directory and separated by `/`.
    `locate`, `read` and `stat` also accept an absolute path or a URL. Failures raise `OSError`.
    """

    @property
    def location(self) -> str:
        """The absolute path or URL, as encoded text that `open_directory` accepts."""

    @property
    def is_remote(self) -> bool:
        """Whether each operation is a network request, so that reads gain from concurrency."""

    def locate(self, name: str) -> str:
        """Return the absolute path of `name` in the operating system's encoding, or its URL."""

    def read(self, name: str, limit: int | None = None) -> bytes:
        """Return the content of `name`, or its first `limit` bytes. Raises for a pipe or device."""

    def open(self, name: str) -> pa.NativeFile:
        """Open `name` as a seekable binary file, which fetches only the ranges that are read.

        In an object store it is a `RemoteFile`, and opening it also fetches its tail.
        """

    def open_stream(
        self, name: str, span: tuple[int, int] = (0, 0), size: int | None = None
    ) -> BufferedReader:
        """Open `name` as a seekable binary file, whose bytes `span` will be read in order.

        In an object store, a known `size` saves the requests that would find the end.
        """

    def stat(self, name: str) -> FileInfo:
        """Return the metadata of the file `name`."""

    def list(self, prefix: str = "") -> Iterator[FileInfo]:
        """Yield every file at any depth under the subdirectory `prefix`, which need not exist."""

    def write(self, name: str, data: BytesLike) -> None:
        """Store `data` as `name`, durably and atomically: readers never see partial content."""

    def create(self, name: str, data: BytesLike) -> None:
        """Like `write`, but raise `FileExistsError` if `name` exists.

        Raises `UnknownOutcomeError` if the file may or may not have been created, and `CbirError`
        if the store has no conditional create.
        """

    def check_atomic(self, name: str) -> None:
        """Raise `CbirError` unless `create` rejects an existing file. `name` is a scratch file."""

    def move(self, name: str, new_name: str) -> None:
        """Rename `name` to `new_name`, replacing any existing file."""

    def delete(self, names: Iterable[str]) -> None:
        """Delete the files `names`, ignoring those that do not exist."""

    def prune(self) -> None:
        """Remove the empty subdirectories."""
