"""List a source in a bucket, in partitions that are ranges of its keys."""

import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice, pairwise, takewhile
from operator import eq

from cbir.errors import CbirError, get_remedy, is_transient
from cbir.filesystem import FileInfo
from cbir.filesystem.keys import (
    INVALID_KEY_REASON,
    LIST_PAGE_SIZE,
    has_sorted_listing,
    is_addressable,
)
from cbir.filesystem.names import decode_name, encode_name
from cbir.filesystem.object_store import ObjectStoreDirectory
from cbir.images import file_types
from cbir.sources.entries import (
    ListingEntry,
    classify_file,
    get_container_format,
    make_unreachable_entry,
)

_MAX_NEW_PARTITIONS = 128  # approximate
_CONCURRENT_HEADER_READS = 16


def list_key_range(
    source: ObjectStoreDirectory, partition: str, exclude: Sequence[str], max_file_count: int
) -> Iterator[ListingEntry]:
    """Implement `list_partition` for a bucket. `partition` is the name range `(after, until]`."""
    after, until = json.loads(partition) if partition else ("", None)
    source_url = source.location + "/"
    excluded_prefixes = tuple(
        f"{url}/"[len(source_url) :] for url in exclude if url.startswith(source_url)
    )
    files = source.list(after=after)
    if until:
        files = takewhile(lambda file: _to_key(file.name) <= _to_key(until), files)
    first_name, alphabet, remaining_count = "", set[str](), max_file_count
    try:
        while page := list(islice(files, _get_page_size(remaining_count))):
            included_files = [file for file in page if not file.name.startswith(excluded_prefixes)]
            yield from _classify_files(source, included_files)
            first_name, last_file = first_name or page[0].name, page[-1]
            prefix_length = _get_common_prefix_length(first_name, last_file.name)
            alphabet.update(*(file.name[prefix_length:] for file in page))
            remaining_count -= len(page)
            is_resumable = last_file.size and is_addressable(last_file.name)
            if remaining_count <= 0 and is_resumable and has_sorted_listing(source.root):
                split_points = _estimate_split_points(first_name, last_file.name, until, alphabet)
                bounds = [last_file.name, *split_points, until]
                yield from (ListingEntry(json.dumps(pair), "more") for pair in pairwise(bounds))
                return
    except OSError as error:
        remedy = "check the bucket's name, the region or endpoint, and the credentials"
        if is_transient(error):
            remedy = get_remedy(error)
        raise CbirError(
            f"{source.location} cannot be listed ({error.strerror}); {remedy}"
        ) from error
    if not partition and not first_name:
        raise CbirError(f"{source.location} is not a directory, or is empty; check the URL")


def _get_page_size(remaining_count: int) -> int:
    return remaining_count if 0 < remaining_count < LIST_PAGE_SIZE else LIST_PAGE_SIZE


def _estimate_split_points(
    first_name: str, last_name: str, until: str | None, alphabet: set[str]
) -> list[str]:
    """Estimate names that split the range `(last_name, until]`. Stores have no API for this.

    The keys so far are treated as a counter with the digits `alphabet`, from the index at which
    `first_name` and `last_name` differ. Later keys carry into that index or an earlier one, so
    split at each higher digit of each such index. An empty range costs one request.
    """
    first_key, last_key = _to_key(first_name), _to_key(last_name)
    prefix = last_key[: _get_common_prefix_length(first_key, last_key) + 1]
    keys = sorted(
        prefix[:index] + digit
        for index, last_digit in enumerate(prefix)
        for digit in (alphabet if last_digit in alphabet else [chr(ord(last_digit) + 1)])
        if digit > last_digit and digit.isalnum()
    )
    keys = [key for key in keys if until is None or key < _to_key(until)]
    return [encode_name(key.encode()) for key in keys[:: len(keys) // _MAX_NEW_PARTITIONS + 1]]


def _classify_files(source: ObjectStoreDirectory, files: list[FileInfo]) -> Iterator[ListingEntry]:
    unknown_files = []
    for file in files:
        *_, name = components = file.name.split("/")
        extension_class = file_types.classify_extension(name)
        is_other = extension_class == "other" and not get_container_format(name)
        if is_other or any(map(file_types.is_system_file, components)):
            yield ListingEntry(file.name, "ignored")
        elif not is_addressable(file.name):
            yield ListingEntry(file.name, "skipped", reason=INVALID_KEY_REASON)
        elif extension_class == "unknown":
            unknown_files.append(file)
        else:
            yield _make_file_entry(source, extension_class, file)
    with ThreadPoolExecutor(_CONCURRENT_HEADER_READS) as pool:
        yield from pool.map(partial(_make_file_entry, source, "unknown"), unknown_files)


def _make_file_entry(
    source: ObjectStoreDirectory, extension_class: str, file: FileInfo
) -> ListingEntry:
    path = file.name
    try:
        status, reason = classify_file(
            os.path.basename(path),
            extension_class,
            lambda: source.read(path, file_types.HEADER_BYTES) if file.size else b"",
        )
    except OSError as error:
        return make_unreachable_entry(path, error)
    return ListingEntry(path, status, file.size, file.stamp, file.modified_time, reason)


def _get_common_prefix_length(first_text: str, second_text: str) -> int:
    return sum(takewhile(bool, map(eq, first_text, second_text, strict=False)))


def _to_key(name: str) -> str:
    """Decode `name` to the key that stores sort by, which differs if `name` has an escape."""
    return decode_name(name).decode()
