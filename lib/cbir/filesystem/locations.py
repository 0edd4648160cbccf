"""Resolve a path or URL to a `Directory`, without any I/O."""

import os
from urllib.parse import unquote_to_bytes

from cbir.errors import UsageError
from cbir.filesystem.directory import Directory
from cbir.filesystem.local import LocalDirectory
from cbir.filesystem.names import decode_name, encode_name
from cbir.filesystem.urls import URL_PATTERN, strip_hadoop_scheme

Location = str | os.PathLike[str]

_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "abfs": "abfs", "abfss": "abfs"}


def open_directory(location: Location) -> Directory:
    """Return the directory at `location`. A `str` is encoded text, and a `Path` is literal."""
    root, path = _split_location(location)
    if root:
        from cbir.filesystem.object_store import ObjectStoreDirectory  # obstore imports slowly

        return ObjectStoreDirectory(root, path, open_parent=open_parent_directory)
    return LocalDirectory(path, open_parent=open_parent_directory)


def open_parent_directory(location: Location) -> tuple[Directory, str]:
    """Return the directory that contains the file at `location`, and the file's name."""
    root, path = _split_location(location)
    parent, _, name = path.rpartition("/")
    return open_directory(f"{root}/{parent}" if root else parent or "/"), name


def _split_location(location: Location) -> tuple[str, str]:
    """Return `scheme://bucket` and the key, or "" and an absolute path."""
    if not isinstance(location, str):
        return "", _make_absolute(os.fsencode(location))
    if not location:
        raise UsageError("a location is empty; give a path or a URL")
    url = URL_PATTERN.match(location)
    if url is None:
        return "", _make_absolute(decode_name(strip_hadoop_scheme(location)))
    scheme, host, path = url[1].lower(), url[2], url[3]
    if scheme == "file" and host in ("", "localhost") and path:
        return "", _make_absolute(unquote_to_bytes(decode_name(path)))
    if scheme not in _SCHEMES or not host:
        raise UsageError(
            f"this {scheme}:// location is not supported; use a path (mount the file system if "
            "necessary), file:///PATH, s3://BUCKET/…, gs://BUCKET/… or abfs://CONTAINER/…"
        )
    if ":" in host:
        raise UsageError(
            f"{scheme}:// takes a bucket's name, with no keys or port; "
            "set credentials and the endpoint in environment variables"
        )
    return f"{_SCHEMES[scheme]}://{host}", path.strip("/")


def _make_absolute(path: bytes) -> str:
    return encode_name(os.path.abspath(os.path.expanduser(path)))
