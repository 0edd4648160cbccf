"""Write a page. An existing file is overwritten only if it is HTML or empty."""

import os
import re
import secrets
from pathlib import Path

from cbir.errors import CbirError, UsageError
from cbir.filesystem import Directory, open_parent_directory
from cbir.filesystem.locations import Location
from cbir.filesystem.urls import is_url

_HTML_SIGNATURE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype\s+html|html)[\s>]", re.IGNORECASE)


def check_destination(location: Location) -> None:
    """Raise the error that `write_page` would raise for `location`, without writing a page."""
    directory, _ = _resolve_destination(location)
    temporary_name = f".cbir-{secrets.token_hex(6)}.tmp"
    _write_file(directory, temporary_name, b"", location)
    directory.delete([temporary_name])


def write_page(page: str, location: Location) -> None:
    """Write `page` atomically to `location`, a local path or an object store URL."""
    _write_file(*_resolve_destination(location), page.encode(), location)


def _resolve_destination(location: Location) -> tuple[Directory, str]:
    """Return the directory and file name of `location`, or raise if it must not be overwritten."""
    directory, name = open_parent_directory(location)
    if not name or os.fspath(location).endswith("/"):
        raise UsageError(f"{location} is a directory; specify a file name, such as results.html")
    try:
        header = directory.read(name, 256)
    except FileNotFoundError:
        header = b""
    except OSError as error:
        raise _create_write_error(location, error) from None
    if header and not _HTML_SIGNATURE.match(header):
        raise UsageError(
            f"{location} is not an HTML page, so it will not be overwritten; specify another file "
            "name, such as results.html"
        )
    target = directory.locate(name)
    if is_url(target):
        return directory, name
    # An atomic write is a rename, which would replace a symlink instead of its target.
    return open_parent_directory(Path(os.path.realpath(target)))


def _write_file(directory: Directory, name: str, data: bytes, location: Location) -> None:
    try:
        directory.write(name, data)
    except OSError as error:
        raise _create_write_error(location, error) from None


def _create_write_error(location: Location, error: OSError) -> CbirError:
    cause = error.strerror or error
    return CbirError(f"cannot write the page to {location}: {cause}; specify another path")
