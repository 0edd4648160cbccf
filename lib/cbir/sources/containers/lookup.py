"""Read a member that a user names as `CONTAINER/MEMBER`, when no index has its locator."""

import errno

from cbir.errors import UnreadableImageError, is_missing
from cbir.filesystem import Directory, open_parent_directory
from cbir.sources.containers import zip_archive
from cbir.sources.containers.members import ArchiveEntry, Locator, check_expansion
from cbir.sources.containers.names import iterate_ancestors
from cbir.sources.containers.reading import read_member
from cbir.sources.containers.tar_archive import TarReader
from cbir.sources.entries import get_container_format


def read_member_at(location: str) -> bytes | None:
    """Return None if `location` is in no container. A tar is read as far as the member."""
    for prefix in filter(get_container_format, iterate_ancestors(location)):
        directory, name = open_parent_directory(prefix)
        try:
            size = directory.stat(name).size
        except OSError as error:
            if is_missing(error):
                continue
            raise
        if (content := _read_named(directory, name, size, location[len(prefix) + 1 :])) is None:
            raise FileNotFoundError(errno.ENOENT, f"{name} has no such member")
        return content
    return None


def _read_named(directory: Directory, container: str, size: int, member: str) -> bytes | None:
    container_format, path = get_container_format(container), f"{container}/{member}"
    if container_format == "parquet":
        is_row = member.isascii() and member.isdecimal() and len(member) < 19
        return (
            read_member(directory, Locator(container, "parquet", int(member), 0, 0))
            if is_row
            else None
        )

    def get_locator(entry: ArchiveEntry) -> Locator:
        if entry.reason or not entry.locator:
            raise UnreadableImageError(entry.reason or "a link, not a file")
        check_expansion(entry.locator.size, min(entry.locator.length, size))
        return entry.locator

    with directory.open_stream(container, (0, size * (container_format == "tar")), size) as stream:
        if container_format == "zip":
            entries = zip_archive.iterate_entries(stream, container)
            return next(
                (read_member(directory, get_locator(e)) for e in entries if e.path == path), None
            )
        with TarReader(stream) as reader:
            entries = reader.iterate_entries(container, size)
            return next(
                (reader.read_content(get_locator(e)) for e in entries if e.path == path), None
            )
