"""Read the files behind an index's rows as they are now, before anyone deletes by them."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import cast

import pyarrow as pa

from cbir.errors import CbirError, InsufficientMemoryError, UnreadableImageError, is_missing
from cbir.filesystem import Directory, open_directory
from cbir.filesystem.identity import get_identities, get_target_identities
from cbir.filesystem.urls import is_url
from cbir.images.frames import ImageFile, decode_file
from cbir.matching.coverage import Availability, FileRecord
from cbir.pipelines.decoding import PREFETCH_FILE_COUNT
from cbir.sources.containers.members import Locator
from cbir.sources.containers.reading import ReadResult, read_member, read_members, unwrap_result
from cbir.sources.loading import read_image_bytes
from cbir.sources.sidecars import find_sidecars
from cbir.store import schema
from cbir.store.cache import Cache
from cbir.store.containers import MemberFinder
from cbir.store.hashing import hash_content
from cbir.store.snapshot import Snapshot

_COLUMN_NAMES = (
    "path",
    "hash",
    "width",
    "height",
    "file_size",
    "modified",
    "label",
    "camera",
    "link",
    "stamp",
)
INDEXED_FILE = pa.schema(map(schema.VECTOR_ROW.field, _COLUMN_NAMES))

_DATA_CACHE_BYTES = 64 << 20
_FRAME_CACHE_BYTES = 384 << 20
_BATCH_BYTES = _DATA_CACHE_BYTES // 2


def parse_file_records(rows: pa.Table) -> list[FileRecord]:
    """Return the record of each `INDEXED_FILE` row, as the index has it, with any `locator`."""
    return [
        FileRecord(
            path=row["path"],
            hash=row["hash"],
            width=row["width"],
            height=row["height"],
            file_size=row["file_size"],
            modified=row["modified"] or 0.0,
            label=row["label"],
            is_from_camera=row["camera"],
            is_reached_by_link=bool(row["link"]),
            stamp=row["stamp"] or "",
            locator=Locator.from_dict(row.get("locator")),
        )
        for row in rows.to_pylist()
    ]


def is_stale(file: FileRecord | None) -> bool:
    """Return whether a result of `inspect_files` is changed or missing, or may be."""
    return file is None or file.availability >= Availability.UNCONFIRMED


class OriginalReader:
    """Reads the images of one directory. It raises every error that may be transient."""

    def __init__(self, directory: Directory, member_finder: MemberFinder | None = None) -> None:
        self.directory, self._member_finder = directory, member_finder
        self._stat_container = cache(directory.stat)
        self._data_cache = Cache(_DATA_CACHE_BYTES)
        self._frame_cache = Cache(_FRAME_CACHE_BYTES)

    @classmethod
    def open_source(cls, snapshot: Snapshot) -> OriginalReader:
        return cls(open_directory(snapshot.source), snapshot.member_finder)

    def inspect_files(self, files: Iterable[FileRecord]) -> Iterator[FileRecord | None]:
        """Yield the current record of each of `files`, or None if it has other bytes by now."""
        pairs = self._read_sequential_members(self._map_files(self._locate_member, files))
        return self._map_files(lambda pair: self._inspect_file(*pair), pairs)

    def load_file(self, file: FileRecord) -> ImageFile | None:
        """Return the decoded content of `file`, or None if it cannot be read or decoded."""
        if file.availability != Availability.VERIFIED:
            return None
        return self._frame_cache.get(file.hash, partial(self._decode_file, file))

    def _map_files[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        if not self.directory.is_remote:  # a stat is too quick to repay a thread
            yield from map(function, items)
            return
        with ThreadPoolExecutor(PREFETCH_FILE_COUNT) as pool:
            yield from pool.map(function, items, buffersize=PREFETCH_FILE_COUNT)

    def _locate_member(self, file: FileRecord) -> FileRecord:
        member = self._member_finder and self._member_finder.find_member(file.path)
        return replace(file, locator=member.locator) if member else file

    def _read_sequential_members(
        self, files: Iterator[FileRecord]
    ) -> Iterator[tuple[FileRecord, ReadResult | None]]:
        """Pair `files` with any content that is read in one pass with that of the next files."""
        for first in files:
            batch, byte_count = [first], first.file_size
            while first.locator and byte_count < _BATCH_BYTES and (file := next(files, None)):
                batch.append(file)
                byte_count += file.file_size
            locators = [f.locator for f in batch if f.locator and f.locator.is_sequential]
            results = dict(read_members(self.directory, locators))
            yield from ((file, file.locator and results.get(file.locator)) for file in batch)

    def _inspect_file(self, file: FileRecord, result: ReadResult | None) -> FileRecord | None:
        info = None
        try:
            if file.locator:
                info = self._stat_container(file.locator.container)
            elif (info := self.directory.stat(file.path)).size != file.file_size:
                return None
            if (data := self._read_verified(file, result)) is None:
                return None
            self._data_cache.get(file.hash, lambda: memoryview(data))
            availability = Availability.VERIFIED
        except PermissionError:
            if info and info.modified_time != file.modified and info.stamp != file.stamp:
                return None
            is_unchanged = info and info.stamp == file.stamp
            availability = Availability.UNREADABLE if is_unchanged else Availability.UNCONFIRMED
        except OSError as error:
            if not is_missing(error):
                raise
            return replace(
                file,
                availability=Availability.MISSING,
                is_symlink=file.is_reached_by_link,
                stamp="",
            )
        file = replace(file, availability=availability, stamp=info.stamp if info else "")
        if file.locator:
            return file
        file = replace(
            file,
            modified=info.modified_time if info else file.modified,
            sidecars=frozenset(find_sidecars(self.directory, file.path, file.is_from_camera)),
        )
        return _add_link_status(file, self.directory.locate(file.path))

    def _read_verified(self, file: FileRecord, result: ReadResult | None = None) -> bytes | None:
        """Return the bytes of `file` if they have its hash. A stamp can miss an edit or bit rot."""
        if not file.locator:
            data = read_image_bytes(self.directory, file.path)
        else:
            try:
                data = (
                    read_member(self.directory, file.locator)
                    if result is None
                    else unwrap_result(result)
                )
            except UnreadableImageError:  # the container was rewritten or truncated
                return None
        return data if hash_content(data) == file.hash else None

    def _decode_file(self, file: FileRecord) -> ImageFile | None:
        def reread_file() -> memoryview | None:
            data = self._read_verified(file)
            return None if data is None else memoryview(data)

        try:
            view = self._data_cache.get(file.hash, reread_file)
            if view is None:
                return None
            return decode_file(cast(bytes, view.obj), (file.width, file.height))
        except InsufficientMemoryError as error:
            location = self.directory.locate(file.path)
            raise CbirError(f"{location} is {error}; give the workers more memory") from None
        except UnreadableImageError, FileNotFoundError:
            return None


def get_file_identities(
    directory: Directory, file: FileRecord, ignore_bucket: bool = False
) -> list[str]:
    """Return the keys of `get_identities`. Those of a member extend its container's."""
    if not file.locator:
        return get_identities(directory, file.path, file.stamp, ignore_bucket=ignore_bucket)
    container = file.locator.container
    identities = get_identities(directory, container, file.stamp, ignore_bucket=ignore_bucket)
    identities += get_target_identities(directory, container)
    return [identity + file.path.removeprefix(container) for identity in identities]


def _add_link_status(file: FileRecord, location: str) -> FileRecord:
    if not is_url(location):
        with suppress(PermissionError):
            status = os.lstat(location)
            if os.path.islink(location):
                return replace(file, is_symlink=True)
            if status.st_nlink > 1:
                inode = f"{status.st_ino} {status.st_ctime_ns}"
                return replace(file, inode=inode, link_count=status.st_nlink)
    return file
