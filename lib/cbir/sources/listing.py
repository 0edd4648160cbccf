"""List the images of a source, in partitions that can be distributed over tasks."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, cast

from cbir.errors import is_missing
from cbir.filesystem import Directory, open_directory
from cbir.filesystem.urls import is_url
from cbir.images import file_types
from cbir.sources.containers.names import iterate_ancestors
from cbir.sources.entries import ListingEntry, get_container_format, make_unreachable_entry
from cbir.sources.exclusion import NO_EXCLUSION, Exclusion
from cbir.sources.local_listing import list_local_partition

if TYPE_CHECKING:
    from cbir.filesystem.object_store import ObjectStoreDirectory

__all__ = ["ListingEntry", "get_root_partition", "list_partition", "stat_image_path"]


def get_root_partition() -> str:
    """Return the partition that covers the whole source."""
    return ""


def list_partition(
    source: Directory,
    partition: str,
    *,
    exclude: Sequence[str] = (),
    exclusion: Exclusion = NO_EXCLUSION,
    max_file_count: int = 200_000,
) -> Iterator[ListingEntry]:
    """Yield about `max_file_count` files of `partition`, then a `more` entry per new partition.

    Over all partitions derived from `get_root_partition()`, every file gets exactly one entry,
    except those under the locations in `exclude`, and under local directories that match
    `exclusion`. Raises `CbirError` if `source` cannot be listed.
    """
    exclude = [open_directory(location).location for location in exclude]
    if not is_url(source.location):
        excluded_paths = [location for location in exclude if not is_url(location)]
        return list_local_partition(
            source.locate(""), partition, excluded_paths, exclusion, max_file_count
        )
    from cbir.sources.key_ranges import list_key_range  # deferred: obstore is slow to import

    return list_key_range(cast("ObjectStoreDirectory", source), partition, exclude, max_file_count)


def stat_image_path(source: Directory, path: str) -> ListingEntry:
    """Return the entry for `path`, which a user listed as an image, so it is never `ignored`."""
    try:
        file_info = source.stat(path)
    except (FileNotFoundError, NotADirectoryError) as error:
        reason = "no such file" if isinstance(error, FileNotFoundError) else error.strerror
        if any(map(get_container_format, iterate_ancestors(path))):
            reason = "no such file; a list cannot name a member, so give its container instead"
        return ListingEntry(path, "skipped", reason=reason)
    except ValueError as error:  # an unknown scheme, or a NUL
        return ListingEntry(path, "skipped", reason=str(error))
    except OSError as error:
        entry = make_unreachable_entry(path, error)
        return entry._replace(status="skipped") if is_missing(error) else entry
    name = os.path.basename(path)
    entry = ListingEntry(path, "image", file_info.size, file_info.stamp, file_info.modified_time)
    if file_types.classify_extension(name) == "unsupported":
        return entry._replace(status="skipped", reason=file_types.get_unsupported_reason(name))
    return entry
