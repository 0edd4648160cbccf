"""Classify a failed read of an index file as transient, forbidden, missing or corrupt."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from cbir.errors import (
    AccessDeniedError,
    CorruptIndexFileError,
    MissingIndexFileError,
    StorageError,
    TransientStorageError,
    get_remedy,
    is_transient,
)
from cbir.filesystem import Directory

_REPAIR_HINT = (
    "restore it or run `cbir index --rebuild`, or roll back if an earlier snapshot passes "
    "`cbir info --snapshot N --verify`"
)


def make_missing_error(directory: Directory, name: str) -> MissingIndexFileError:
    return MissingIndexFileError(f"index file {directory.locate(name)} is missing; {_REPAIR_HINT}")


def make_corrupt_error(directory: Directory, name: str, cause: str) -> CorruptIndexFileError:
    remedy = "delete it and rerun" if name.startswith("journal/") else _REPAIR_HINT
    return CorruptIndexFileError(
        f"index file {directory.locate(name)} cannot be read: it is corrupt ({cause}); {remedy}"
    )


def strip_remedy(error: Exception) -> str:
    """Return the cause in `error`'s message, for a caller that has another remedy."""
    return str(error).rpartition("; ")[0]


@contextmanager
def translate_storage_errors(directory: Directory, name: str) -> Iterator[None]:
    """Convert an `OSError` to the cbir error for its cause, with file `name` in the message."""
    try:
        yield
    except FileNotFoundError:
        raise make_missing_error(directory, name) from None
    except OSError as error:
        error_type: type[StorageError] = StorageError
        if is_transient(error):
            error_type = TransientStorageError
        elif isinstance(error, PermissionError):
            error_type = AccessDeniedError
        raise error_type(
            f"index file {directory.locate(name)} cannot be read ({error.strerror or error}); "
            f"{get_remedy(error)}"
        ) from error


@contextmanager
def translate_parse_errors(directory: Directory, name: str) -> Iterator[None]:
    """Convert a parser error to `CorruptIndexFileError`. Storage errors propagate."""
    try:
        yield
    except MemoryError:
        raise
    except (OSError, ValueError, KeyError, RecursionError, pa.ArrowException) as error:
        # pyarrow reports a bad checksum or bad Thrift data as a plain OSError with no errno.
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
            raise
        cause = str(error).strip().partition("\n")[0]
        raise make_corrupt_error(directory, name, cause) from None


def read_bytes(directory: Directory, name: str) -> bytes:
    with translate_storage_errors(directory, name):
        return directory.read(name)
