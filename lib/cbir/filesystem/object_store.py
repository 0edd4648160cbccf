"""A prefix in S3, Google Cloud Storage or Azure Blob Storage."""

import errno
import os
import resource
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from io import BufferedReader
from itertools import batched, chain, pairwise
from threading import Semaphore
from typing import Any

import pyarrow as pa

from cbir.errors import UnknownOutcomeError
from cbir.filesystem import atomic
from cbir.filesystem.clients import is_directory_bucket, open_store
from cbir.filesystem.connection import Store
from cbir.filesystem.directory import BytesLike, FileInfo, ParentOpener
from cbir.filesystem.keys import (
    LIST_PAGE_SIZE,
    is_absent_from_s3_listing,
    is_addressable,
    list_objects,
)
from cbir.filesystem.names import decode_name, encode_name
from cbir.filesystem.remote_file import TAIL_BYTES, ByteRange, RemoteFile
from cbir.filesystem.remote_stream import RemoteStream
from cbir.filesystem.store_errors import is_range_error, translate_store_errors
from cbir.filesystem.urls import is_url

_UPLOAD_PART_BYTES = 16 << 20  # an upload may have 10,000 parts
_MAX_COALESCED_GAP_BYTES = 64 << 10  # ranges that are closer than this share a request
_MAX_CONCURRENT_REQUESTS = 512
# Each read holds a socket, and the process needs file descriptors for other things too.
_file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]  # negative if there is none
_read_slots = Semaphore(
    min(_file_limit // 3, _MAX_CONCURRENT_REQUESTS) if _file_limit > 0 else _MAX_CONCURRENT_REQUESTS
)


@dataclass(frozen=True)
class ObjectStoreDirectory:
    """Implements `Directory` with obstore."""

    root: str  # scheme://bucket
    prefix: str
    open_parent: ParentOpener = field(kw_only=True, compare=False, repr=False)
    is_remote = True

    @property
    def location(self) -> str:
        return f"{self.root}/{self.prefix}" if self.prefix else self.root

    def locate(self, name: str) -> str:
        if _is_absolute(name):
            directory, name = self.open_parent(name)
            return directory.locate(name)
        return f"{self.location}/{name}"

    def read(self, name: str, limit: int | None = None) -> bytes:
        if _is_absolute(name):
            directory, name = self.open_parent(name)
            return directory.read(name, limit)
        return self._fetch_range(name, 0, limit)[:limit].tobytes()

    def open(self, name: str) -> pa.NativeFile:
        size, tail = self._fetch_tail(name) or (self.stat(name).size, memoryview(b""))
        return RemoteFile.create(size, tail, partial(self._fetch_ranges, name))

    def open_stream(
        self, name: str, span: tuple[int, int] = (0, 0), size: int | None = None
    ) -> BufferedReader:
        def fetch_range(start: int, stop: int) -> memoryview:
            is_past_end = size is not None and start >= size
            return memoryview(b"") if is_past_end else self._fetch_range(name, start, stop)

        get_size = cache(lambda: self.stat(name).size if size is None else size)
        return BufferedReader(RemoteStream(span, get_size, fetch_range))

    def stat(self, name: str) -> FileInfo:
        if _is_absolute(name):
            directory, base_name = self.open_parent(name)
            return directory.stat(base_name)._replace(name=name)
        with self._open_store_for_read(name) as (store, key):
            return _make_file_info(name, store.head(key))

    def list(self, prefix: str = "", after: str = "") -> Iterator[FileInfo]:
        """Like `Directory.list`, but yield only the names that sort after `after`."""
        entries = self._list_objects(prefix.rstrip("/"), after)
        for entry, next_entry in pairwise(chain(entries, [FileInfo("", 0, "", 0)])):
            if entry.size or not self._is_directory_marker(entry.name, next_entry.name):
                yield entry

    def write(self, name: str, data: BytesLike) -> None:
        with self._open_store(name) as (store, key):
            store.put(
                key, _cast_to_unsigned(data), chunk_size=_UPLOAD_PART_BYTES, max_concurrency=4
            )

    def create(self, name: str, data: BytesLike) -> None:
        # A put whose response is lost is retried, and then conflicts with its own object. The
        # token identifies the writer, even if two writers sent the same bytes.
        token = os.urandom(16).hex()
        try:
            with self._open_store(name) as (store, key):
                store.put(key, _cast_to_unsigned(data), mode="create", attributes={"writer": token})
        except OSError as error:
            if error.errno == errno.ENOSYS:
                raise atomic.create_non_atomic_error(self, "it has no conditional put") from error
            if error.errno not in (errno.EEXIST, errno.EIO):
                raise
            if self._read_writer_token(name, error) != token:
                raise FileExistsError(errno.EEXIST, "File exists", self.locate(name)) from error

    def check_atomic(self, name: str) -> None:
        atomic.check_atomic(self, name)

    def move(self, name: str, new_name: str) -> None:
        with self._open_store(name) as (store, key):
            store.rename(key, self._get_key(new_name))

    def delete(self, names: Iterable[str]) -> None:
        for page in batched(map(self._get_key, names), LIST_PAGE_SIZE):
            with self._open_store("") as (store, _):
                try:
                    store.delete(page)
                except FileNotFoundError:  # GCS and Azure stop at a missing object
                    for key in page:
                        with suppress(FileNotFoundError):
                            store.delete(key)

    def prune(self) -> None:
        """Do nothing: a bucket has no directories."""

    def _fetch_tail(self, name: str) -> tuple[int, memoryview] | None:
        """Return the size and the last bytes of `name`, or None if one request cannot."""
        if self.root.startswith("abfs:"):  # Azure has no suffix ranges
            return None
        try:
            with _read_slots, self._open_store_for_read(name) as (store, key):
                content = store.get(key, options={"range": {"suffix": TAIL_BYTES}})
                return content.meta["size"], memoryview(content.bytes())
        except OSError as error:
            # Stores answer in several ways for an object that is empty, or shorter than the suffix.
            if error.errno == errno.ERANGE or is_range_error(error):
                return None
            raise

    def _fetch_range(self, name: str, start: int, stop: int | None) -> memoryview:
        """Return the bytes from `start` to `stop` that exist, or all if there is no `stop`."""
        try:
            with _read_slots, self._open_store_for_read(name) as (store, key):
                content = store.get(key, options={"range": (start, stop)} if stop else {})
                return memoryview(content.bytes())
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise
            return memoryview(b"")  # the object has no byte at `start`

    def _fetch_ranges(self, name: str, ranges: Sequence[ByteRange]) -> Sequence[memoryview]:
        starts, ends = zip(*ranges, strict=True)
        with _read_slots, self._open_store(name) as (store, key):
            contents = store.get_ranges(
                key, starts=starts, ends=ends, coalesce=_MAX_COALESCED_GAP_BYTES
            )
        return [memoryview(content) for content in contents]

    def _get_key(self, name: str) -> str:
        return decode_name("/".join(filter(None, [self.prefix, name]))).decode()

    @contextmanager
    def _open_store(self, name: str) -> Iterator[tuple[Store, str]]:
        url = self.locate(name)
        with translate_store_errors(url):
            key = self._get_key(name)
        with open_store(self.root, key, url) as store:
            yield store, key

    @contextmanager
    def _open_store_for_read(self, name: str) -> Iterator[tuple[Store, str]]:
        """Like `_open_store`, but diagnose the 403 that a prefix policy gives for a missing key."""
        try:
            with self._open_store(name) as (store, key):
                yield store, key
        except PermissionError as error:
            error_number = self._diagnose_forbidden(name)
            if error_number == errno.EACCES:
                raise
            raise OSError(error_number, os.strerror(error_number), error.filename) from error

    def _diagnose_forbidden(self, name: str) -> int:
        """Return the errno for a forbidden read of `name`, inferred from permitted listings."""
        can_list_partial_names = self.root.startswith("s3:") and not is_directory_bucket(self.root)
        if can_list_partial_names:
            with suppress(PermissionError), self._open_store(name) as (_, key):
                return errno.ENOENT if is_absent_from_s3_listing(self.root, key) else errno.EACCES
        with suppress(PermissionError):
            # A policy that permits listing `key/` but not `key` names a prefix, even an empty one.
            if next(self._list_objects(name, ""), None) or can_list_partial_names:
                return errno.EISDIR
        return errno.EACCES

    def _list_objects(self, prefix: str, after: str) -> Iterator[FileInfo]:
        with self._open_store(prefix) as (store, key):
            prefix_length = len(self._get_key("")) + bool(self.prefix)
            for metadata in list_objects(
                store, self.root, key, self._get_key(after) if after else ""
            ):
                if metadata["path"] != key:  # the marker of `prefix` itself
                    yield _make_file_info(
                        encode_name(metadata["path"][prefix_length:].encode()), metadata
                    )

    def _is_directory_marker(self, name: str, next_name: str) -> bool:
        """Detect an empty object `name/`, a console's directory, which obstore lists as `name`."""
        if next_name.startswith(name + "/"):
            return True
        if "." in name.rpartition("/")[2] or not is_addressable(name):
            return False  # an index has too many empty `N.json` files to stat each
        try:
            self.stat(name)
        except FileNotFoundError, IsADirectoryError:
            return True
        return False

    def _read_writer_token(self, name: str, put_error: OSError) -> str | None:
        try:
            with self._open_store(name) as (store, key):
                return store.get(key, options={"head": True}).attributes.get("writer")
        except OSError as error:  # if the object is absent, the put may still be in flight
            raise UnknownOutcomeError(
                f"cannot tell whether {self.locate(name)} was written ({put_error.strerror}); "
                "check the store, and rerun"
            ) from error


def _is_absolute(name: str) -> bool:
    return name.startswith("/") or is_url(name)


def _cast_to_unsigned(data: BytesLike) -> memoryview:
    return memoryview(data).cast("B")  # obstore rejects Arrow's signed bytes


def _make_file_info(name: str, metadata: Any) -> FileInfo:
    modified = metadata["last_modified"].timestamp()
    # Azure quotes an ETag in the response for one object, but not in a listing.
    return FileInfo(
        name, metadata["size"], (metadata["e_tag"] or str(modified)).strip('"'), modified
    )
