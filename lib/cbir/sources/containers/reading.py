"""Read single members by their locators."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from cbir.errors import UnreadableImageError
from cbir.filesystem import Directory
from cbir.sources.containers import parquet_images, zip_archive
from cbir.sources.containers.members import Locator
from cbir.sources.containers.tar_archive import TarReader

_ZIP_HEADER_BYTES = 1024  # a longer local header takes a second request

type ReadResult = bytes | OSError | UnreadableImageError


def get_byte_range(locators: Sequence[Locator]) -> tuple[int, int]:
    """Return the bytes of an archive that hold `locators`, which ascend."""
    if not locators:
        return 0, 0
    last = locators[-1]
    start = 0 if last.is_sequential else locators[0].offset
    return start, last.offset + last.length + _ZIP_HEADER_BYTES * (last.encoding == "zip")


def read_member(directory: Directory, locator: Locator) -> bytes:
    return unwrap_result(dict(read_members(directory, [locator]))[locator])


def unwrap_result(result: ReadResult) -> bytes:
    if isinstance(result, Exception):
        raise result
    return result


def group_locators(locators: Iterable[Locator]) -> list[list[Locator]]:
    """Sort the distinct `locators` into the groups that one pass reads."""
    groups = groupby(
        sorted(set(locators)), lambda each: each.container if each.is_sequential else each
    )
    return [list(group) for _, group in groups]


def read_members(
    directory: Directory, locators: Iterable[Locator]
) -> Iterator[tuple[Locator, ReadResult]]:
    """Yield each distinct locator in order, with its content or the error of reading it."""
    for group in group_locators(locators):
        read_count = 0
        try:
            for content in _read_group(directory, group):
                yield group[read_count], content
                read_count += 1
        except (OSError, UnreadableImageError) as error:
            yield from ((locator, error) for locator in group[read_count:])


def _read_group(directory: Directory, locators: list[Locator]) -> Iterator[bytes]:
    first = locators[0]
    if first.encoding == "parquet":
        yield from parquet_images.read_contents(directory, locators)
        return
    with directory.open_stream(first.container, get_byte_range(locators)) as stream:
        if first.encoding == "zip":
            yield zip_archive.read_content(stream, first)
            return
        with TarReader(stream, first.encoding) as reader:
            yield from map(reader.read_content, locators)
