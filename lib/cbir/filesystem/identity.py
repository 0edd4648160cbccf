"""Recognize one file under several paths or URLs."""

import os
import unicodedata
from contextlib import suppress

from cbir.filesystem.directory import Directory
from cbir.filesystem.names import encode_name
from cbir.filesystem.urls import is_url

# S3 access points, whose names are aliases that do not identify the bucket.
_ACCESS_POINT_SUFFIXES = ("-s3alias", "--ol-s3", "--op-s3", "--xa-s3", ".mrap")


def is_access_point(location: str) -> bool:
    """Return whether `location` is under an alias of an S3 bucket."""
    return is_url(location) and location.split("/")[2].endswith(_ACCESS_POINT_SUFFIXES)


def get_identities(
    directory: Directory, path: str, stamp: str, *, ignore_bucket: bool = False
) -> list[str]:
    """Return keys for what deleting `path` removes. Two paths that share a key are one file.

    `stamp` is the file's current stamp. With `ignore_bucket`, key and ETag identify an object.
    """
    location = directory.locate(path)
    if not is_url(location):
        return _get_local_identities(location)
    scheme, _, bucket, key = location.split("/", 3)
    if scheme == "abfs:":
        # The account may be in the URL, under several hosts, or in the environment. Azure gives
        # each write a unique ETag, which distinguishes the blobs of two accounts.
        return [location, f"{bucket.partition('@')[0].lower()}/{key} {stamp}"]
    return [location, f"{key} {stamp}"] if ignore_bucket else [location]


def get_target_identities(directory: Directory, path: str) -> list[str]:
    """Return the identities of each entry that resolving the symbolic link `path` traverses."""
    location, identities = directory.locate(path), []
    with suppress(OSError):  # the last entry is not a link
        for _ in range(0 if is_url(location) else 40):  # Linux follows at most 40 links
            location = os.path.join(os.path.dirname(location), os.readlink(location))
            identities += _get_local_identities(location)
    return identities


def _get_local_identities(location: str) -> list[str]:
    parent, name = os.path.split(location)
    identities = [os.path.join(os.path.realpath(parent), name)]
    with suppress(OSError):
        # Inodes are invariant under bind mounts and on case-insensitive file systems. Device
        # numbers differ between executors, so the ctime distinguishes two file systems instead.
        file_stat, folded_name = os.lstat(location), unicodedata.normalize("NFC", name).casefold()
        identities.append(
            f"{os.stat(parent).st_ino} {file_stat.st_ino} {file_stat.st_ctime_ns} {folded_name}"
        )
    return [encode_name(identity) for identity in identities]
