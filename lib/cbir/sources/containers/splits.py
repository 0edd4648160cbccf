"""Divide a container into splits, and read each as one stream of members."""

from collections.abc import Iterable, Iterator
from functools import partial

from cbir.errors import UnreadableImageError
from cbir.filesystem import Directory
from cbir.images import file_types
from cbir.sources.containers import parquet_images, zip_archive
from cbir.sources.containers.annotations import (
    MAX_SIDECAR_BYTES,
    SIDECAR_EXTENSIONS,
    parse_sidecar,
)
from cbir.sources.containers.members import (
    ArchiveEntry,
    ContentReader,
    DamagedContainerError,
    Locator,
    Member,
    Split,
    check_expansion,
    check_total_expansion,
)
from cbir.sources.containers.reading import get_byte_range
from cbir.sources.containers.tar_archive import TarReader
from cbir.sources.entries import classify_file, get_container_format

_MAX_UNKNOWN_BYTES = 16 << 20  # a larger member without an image's extension is ignored


def divide_container(directory: Directory, undivided: Split, split_count: int) -> Iterator[Split]:
    """Yield up to `split_count` splits. If one has no `entries`, it reads the whole archive.

    Listing a tar takes a read for each header, which only an uncompressed local file affords.
    """
    container_format = _get_format(undivided)
    if container_format == "parquet":
        yield from (
            undivided._replace(split_index=i, split_count=split_count) for i in range(split_count)
        )
        return
    if split_count == 1 or (container_format == "tar" and directory.is_remote):
        yield undivided
        return
    with directory.open_stream(undivided.container, size=undivided.size) as stream:
        if container_format == "zip":
            entries = zip_archive.iterate_entries(stream, undivided.container)
            yield from _group_entries(undivided, entries, split_count)
            return
        with TarReader(stream) as reader:
            entries = reader.iterate_entries(undivided.container, undivided.size)
            is_seekable = reader.encoding == "tar"
            yield from (
                _group_entries(undivided, entries, split_count) if is_seekable else [undivided]
            )


def read_split(directory: Directory, split: Split) -> Iterator[Member]:
    """Yield the members of `split`, then raise if others are lost.

    The error is `DamagedContainerError`, or the `OSError` of the storage.
    """
    expanded_size = 0
    for member in _read_members(directory, split):
        expanded_size += len(member.content or b"")
        yield member
        check_total_expansion(expanded_size, split.size)


def _read_members(directory: Directory, split: Split) -> Iterator[Member]:
    name, entries = split.container, split.entries
    container_format = _get_format(split)
    if container_format == "parquet":
        yield from parquet_images.read_split(directory, split)
        return
    span = (0, split.size)
    if entries is not None:
        span = get_byte_range([entry.locator for entry in entries if entry.locator])
    with directory.open_stream(name, span, split.size) as stream:
        if container_format == "zip":
            read_content = partial(zip_archive.read_content, stream)
            for entry in zip_archive.iterate_entries(stream, name) if entries is None else entries:
                yield _read_entry(entry, read_content, split.size)
            return
        with TarReader(stream, None if entries is None else "tar") as reader:
            for entry in reader.iterate_entries(name, split.size) if entries is None else entries:
                yield _read_entry(entry, reader.read_content, split.size)


def _get_format(split: Split) -> str:
    """The files of a Parquet directory need no extension."""
    return get_container_format(split.container) or "parquet"


def _group_entries(
    undivided: Split, entries: Iterable[ArchiveEntry], split_count: int
) -> Iterator[Split]:
    """Group `entries` by offset. Those that were listed before an error are yielded too."""
    split_index, group = 0, list[ArchiveEntry]()
    try:
        for entry in entries:
            offset = entry.locator.offset if entry.locator else 0
            if (index := offset * split_count // undivided.size) > split_index:
                yield undivided._replace(split_index=split_index, entries=group)
                split_index, group = min(index, split_count), []
            group.append(entry)
    except DamagedContainerError, OSError:
        yield undivided._replace(split_index=split_index, entries=group)
        raise
    yield undivided._replace(split_index=split_index, entries=group)


def _read_entry(entry: ArchiveEntry, read_content: ContentReader, archive_size: int) -> Member:
    path, modified_time, locator, reason = entry
    member = Member(path, "ignored", modified_time, locator)
    if not locator:
        return member
    *_, name = components = path[len(locator.container) + 1 :].split("/")
    is_sidecar = name.lower().endswith(SIDECAR_EXTENSIONS)
    extension_class = "sidecar" if is_sidecar else file_types.classify_extension(name)
    if (
        extension_class == "other"
        or any(map(file_types.is_system_file, components))
        or (
            extension_class == "unknown"
            and (locator.size > _MAX_UNKNOWN_BYTES or get_container_format(name))
        )
    ):
        return member
    try:
        if reason:
            raise UnreadableImageError(reason)
        if is_sidecar:
            member.status, member.values = "sidecar", _read_sidecar(path, locator, read_content)
            return member
        check_expansion(locator.size, min(locator.length, archive_size))
        content = b"" if extension_class == "unsupported" else read_content(locator)
        member.status, member.reason = classify_file(
            name, extension_class, lambda: content[: file_types.HEADER_BYTES]
        )
        member.content = content if member.status == "image" else None
    except DamagedContainerError:
        raise
    except UnreadableImageError as error:
        member.status, member.reason = "skipped", str(error)
    return member


def _read_sidecar(path: str, locator: Locator, read_content: ContentReader) -> dict[str, object]:
    if locator.size > MAX_SIDECAR_BYTES:
        raise UnreadableImageError(f"over the limit of {MAX_SIDECAR_BYTES >> 20} MiB for a sidecar")
    return parse_sidecar(path, read_content(locator))
