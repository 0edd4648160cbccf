"""Tell a Parquet file of images from one of paths or metadata."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from cbir.filesystem import Directory
from cbir.formatting import format_count
from cbir.sources.containers.members import DamagedContainerError
from cbir.sources.containers.parquet_images import has_image_column
from cbir.sources.entries import ListingEntry, get_container_format

_MAX_INSPECTED_FILE_COUNT = 1000
_THREAD_COUNT = 32


def stat_containers(
    directory: Directory, names: Sequence[str], known_containers: Collection[tuple[str, str]]
) -> list[ListingEntry]:
    """Return the entries of `names`, which have one format, or none if they are another table.

    `known_containers` holds the name and the stamp of files that need no inspection.
    """
    files = [directory.stat(names[0])]
    if (names[0], files[0].stamp) not in known_containers and not _holds_images(
        directory, names[0]
    ):
        return []
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        files += pool.map(directory.stat, names[1:])
    return [ListingEntry(f.name, "container", f.size, f.stamp, f.modified_time) for f in files]


def count_containers(directory: Directory, entries: Sequence[ListingEntry]) -> int:
    """Count the `entries` that may hold images. Only the first ones are inspected."""
    names = [entry.path for entry in entries[:_MAX_INSPECTED_FILE_COUNT]]

    def is_container(name: str) -> bool:
        with suppress(OSError):
            return _holds_images(directory, name)
        return False

    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        return sum(pool.map(is_container, names)) + len(entries) - len(names)


def format_container_hint(ignored_count: int) -> str:
    """Return a clause for the error that a source has no images."""
    containers = format_count(ignored_count, "container")
    return f" (it has {containers}, which --containers reads)" if ignored_count else ""


def _holds_images(directory: Directory, name: str) -> bool:
    with suppress(DamagedContainerError):
        return get_container_format(name) in ("tar", "zip") or has_image_column(directory, name)
    return False
