"""Find the pixels of an indexed image: in its file, in its container, or only in the index."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np

from cbir.arrays import Pixels
from cbir.errors import CbirError
from cbir.filesystem import Directory, open_directory
from cbir.sources.containers.members import Locator
from cbir.sources.containers.reading import ReadResult, group_locators, read_members
from cbir.sources.loading import read_image_bytes
from cbir.store.hashing import hash_content
from cbir.store.rows import RowReader
from cbir.store.snapshot import Snapshot


class ImageFile(NamedTuple):
    """`snapshot` has the image if it is set, and then supplies the other optional fields."""

    directory: Directory
    path: str
    snapshot: Snapshot | None = None
    locator: Locator | None = None
    hash: bytes | None = None  # that the content must have


class StoredThumbnail(NamedTuple):
    pixels: Pixels
    width: int  # of the image
    height: int
    hash: bytes

    def restore_shape(self, max_side: int) -> Pixels:
        """Return the square `pixels` with the image's aspect ratio."""
        scale = max_side / max(self.width, self.height)
        size = max(round(self.width * scale), 1), max(round(self.height * scale), 1)
        return np.asarray(cv2.resize(self.pixels, size, interpolation=cv2.INTER_CUBIC), np.uint8)


def get_source_file(snapshot: Snapshot, path: str) -> ImageFile | None:
    """Return the source file of the indexed `path`, or None in an index of vectors."""
    return (
        ImageFile(open_directory(snapshot.source), path, snapshot) if snapshot.has_images else None
    )


def locate_member(file: ImageFile) -> ImageFile:
    member = file.snapshot and file.snapshot.member_finder.find_member(file.path)
    return file._replace(locator=member.locator, hash=member.hash) if member else file


def group_files(files: Iterable[ImageFile]) -> list[list[ImageFile]]:
    """Return the distinct `files` in the groups that `read_files` reads in one pass."""
    groups, members = [], dict[Directory, dict[Locator, ImageFile]]()
    for file in set(files):
        if file.locator:
            members.setdefault(file.directory, {})[file.locator] = file
        else:
            groups.append([file])
    for files_by_locator in members.values():
        groups += (
            [files_by_locator[each] for each in group] for group in group_locators(files_by_locator)
        )
    return groups


def read_files(files: Sequence[ImageFile]) -> Iterator[bytes | None]:
    """Yield the content of each file of a group, or None if it is unreadable or has changed."""
    first = files[0]
    results: Iterator[ReadResult] = iter([])
    if first.locator:
        results = (
            result
            for _, result in read_members(first.directory, [f.locator for f in files if f.locator])
        )
    else:
        with suppress(CbirError, OSError):
            results = iter([read_image_bytes(first.directory, first.path)])
    for file in files:
        content = next(results, None)
        yield (
            content
            if isinstance(content, bytes) and file.hash in (None, hash_content(content))
            else None
        )


def read_original(reader: RowReader, address: int) -> bytes | None:
    """Return the file of the image at `address`, or None if it is unreadable or has changed."""
    path, content_hash = (
        c[0].as_py() for c in reader.take_columns(np.array([address]), "path", "hash")
    )
    file = get_source_file(reader.snapshot, path)
    return file and next(read_files([locate_member(file)._replace(hash=content_hash)]))


def read_stored_thumbnail(reader: RowReader, address: int) -> StoredThumbnail:
    addresses = np.array([address])
    fields = (c[0].as_py() for c in reader.take_columns(addresses, "width", "height", "hash"))
    return StoredThumbnail(reader.read_thumbnails(addresses)[0], *fields)


def has_source_files(reader: RowReader) -> bool:
    """Return False if the index was built from bytes, so that its paths name no files."""
    if reader.snapshot.containers or not reader.snapshot.manifest.image_count:
        return True
    stamps, hashes = reader.take_columns(np.zeros(1, np.int64), "stamp", "hash")
    return bool(stamps[0].as_py() != hashes[0].as_py().hex())  # only such an index has these stamps


def read_stored_thumbnails(reader: RowReader, paths: Iterable[str]) -> dict[str, StoredThumbnail]:
    """Return the thumbnails of `paths` if the index was built from bytes, which have no files."""
    if has_source_files(reader):
        return {}
    distinct_paths = list(set(paths))
    addresses = zip(distinct_paths, reader.find_addresses(distinct_paths).tolist(), strict=True)
    return {path: read_stored_thumbnail(reader, each) for path, each in addresses if each >= 0}
