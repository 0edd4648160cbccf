"""The entry that a listing yields for each file, and the classification that sets its status."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from cbir.images import file_types

Status = Literal["image", "skipped", "ignored", "unreachable", "container", "excluded", "more"]

_CONTAINER_PATTERN = re.compile(
    r".\.(?:(?P<tar>tar(?:\.(?:gz|bz2|xz|zst))?|tgz|tbz2|txz)"
    r"|(?P<zip>zip)|(?P<parquet>parquet|pq))\Z",
    re.IGNORECASE,
)


class ListingEntry(NamedTuple):
    """One file of a source.

    `status` is one of:
        image: to be decoded.
        skipped: an image that cannot be decoded.
        ignored: not an image, or an alias of a listed one.
        unreachable: a file or directory that raised an error, and must not count as deleted.
        container: a tar, zip or Parquet file, by its name.
        excluded: a directory that matches a glob of `--exclude`.
        more: not a file. `path` is a further partition for `list_partition`.
    """

    path: str
    status: Status
    size: int = 0
    stamp: str = ""
    modified_time: float = 0.0
    reason: str | None = None
    link_target: str | None = None  # the real path of an image that is reached only through a link


def make_unreachable_entry(path: str, error: OSError) -> ListingEntry:
    return ListingEntry(path, "unreachable", reason=error.strerror or str(error))


def get_container_format(name: str) -> str | None:
    """Return `tar`, `zip` or `parquet` by the extension of `name`, or None for any other."""
    match = _CONTAINER_PATTERN.search(name)
    return match and match.lastgroup


def classify_file(
    name: str, extension_class: str, read_header: Callable[[], bytes]
) -> tuple[Status, str | None]:
    """Return the status and reason of the regular file `name`.

    `read_header` is called only if `extension_class` does not identify an image format.
    """
    if extension_class != "image" and get_container_format(name):
        return "container", None
    if extension_class == "unsupported":
        return "skipped", file_types.get_unsupported_reason(name)
    if extension_class == "image" or file_types.has_image_signature(read_header()):
        return "image", None
    return "ignored", None
