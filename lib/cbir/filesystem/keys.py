"""List a bucket's keys, including those that obstore cannot address."""

import errno
import os
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from obstore.exceptions import InvalidPathError

from cbir.filesystem.clients import get_s3_client, is_amazon_s3, is_directory_bucket
from cbir.filesystem.connection import Store

LIST_PAGE_SIZE = 1000
INVALID_KEY_REASON = (
    "its key contains `//`, a `.` or `..` segment or a control character: rename it"
)

_INVALID_KEY_PATTERN = re.compile(r"[\x00-\x1f\x7f]|(^|/)\.{0,2}(/|\Z)")


def is_addressable(name: str) -> bool:
    return not _INVALID_KEY_PATTERN.search(name)


def has_sorted_listing(root: str) -> bool:
    """Return whether `root` guarantees listings in key order, which key ranges depend on.

    Not every S3-compatible store does: SeaweedFS lists `a/1` before `a.jpg`, and the listings of
    directory buckets are unordered.
    """
    if os.environ.get("CBIR_SORTED_LISTINGS") == "1" or root.startswith("gs:"):
        return True
    return root.startswith("s3:") and not is_directory_bucket(root) and is_amazon_s3()


def is_absent_from_s3_listing(root: str, key: str) -> bool:
    """Return whether a listing proves that `key` is absent. obstore cannot list a partial name."""
    page = get_s3_client().list_objects_v2(
        Bucket=root.removeprefix("s3://"), Prefix=key, Delimiter="/"
    )
    is_conclusive = not page["IsTruncated"] or has_sorted_listing(root)
    return is_conclusive and all(item["Key"] != key for item in page.get("Contents", []))


def list_objects(store: Store, root: str, prefix: str, after: str) -> Iterator[Any]:
    """Yield obstore's `ObjectMeta` for each object under `prefix/` with a key after `after`."""
    pages = store.list(prefix or None, offset=after or None, chunk_size=LIST_PAGE_SIZE)
    # An empty object may be a directory marker, listed without its `/`, so it cannot be an offset.
    empty_count = 0
    try:
        for metadata in chain.from_iterable(pages):
            yield metadata
            after, empty_count = (
                (metadata["path"], 0) if metadata["size"] else (after, empty_count + 1)
            )
    except InvalidPathError as error:
        if not root.startswith("s3:"):
            cause = str(error).splitlines()[0]
            raise OSError(errno.EINVAL, f"{cause}; rename that object") from error
        yield from islice(_list_with_botocore(root, prefix, after), empty_count, None)


def _list_with_botocore(root: str, prefix: str, after: str) -> Iterator[Any]:
    """Like `list_objects`. botocore is slower, but an invalid key does not abort its listing."""
    request = {"Bucket": root.removeprefix("s3://"), "Prefix": prefix and f"{prefix}/"}
    for page in (
        get_s3_client().get_paginator("list_objects_v2").paginate(**request, StartAfter=after)
    ):
        for item in page.get("Contents", []):
            yield {
                "path": item["Key"] if item["Size"] else item["Key"].removesuffix("/"),
                "size": item["Size"],
                "e_tag": item.get("ETag"),
                "last_modified": item["LastModified"],
            }
