"""User-facing exceptions. Each message is one line: the cause, then the remedy."""

import errno


class CbirError(Exception):
    """The base class of every exception that cbir raises for a failed operation."""


class UsageError(CbirError, ValueError):
    """An option, a setting or an argument is invalid."""


class NotIndexedError(UsageError):
    """The index has no row with the given path."""


class UnreadableImageError(CbirError):
    """The bytes cannot be decoded as an image. The message is the reason."""


class OversizedImageError(UnreadableImageError):
    """The image is over a limit on its bytes, its pixels or the memory to decode it."""


class InsufficientMemoryError(UnreadableImageError):
    """Decoding ran out of memory. The image may be valid, so a retry may succeed."""


class MissingCapabilityError(CbirError):
    """The index lacks what the query needs: keypoints, a text model, images or their files."""


class DamagedIndexError(CbirError):
    """A file that a snapshot lists is missing or corrupt."""


class MissingIndexFileError(DamagedIndexError):
    """The storage reported that an index file does not exist."""


class CorruptIndexFileError(DamagedIndexError):
    """An index file was read, and its content is invalid."""


class UnsupportedFormatError(CbirError):
    """A manifest's `format` is newer than this release supports."""


class StorageError(CbirError):
    """The storage failed to serve an index file. This implies nothing about the file's content."""


class TransientStorageError(StorageError):
    """An I/O, network or server error. A retry may succeed."""


class AccessDeniedError(StorageError):
    """The permissions or credentials do not allow the request."""


class GuardError(CbirError):
    """A run would lose or skip too many images, unless an option allows that."""


class ConflictError(CbirError):
    """Another writer committed first, so this commit was not applied."""


class UnknownOutcomeError(CbirError):
    """The storage did not report whether a conditional write succeeded."""


_TRANSIENT_ERRNOS = {
    errno.EIO,  # also an object store's 5xx or network error
    errno.EAGAIN,
    errno.EBUSY,
    errno.ESTALE,
    errno.ENOTCONN,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
}
_MISSING_ERRNOS = {
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.EINVAL,  # a pipe or a device
}
_REMEDY_BY_ERRNO = {
    errno.EACCES: "check its permissions and the credentials",
    errno.EPERM: "check its permissions and the credentials",
    errno.EROFS: "use a writable location",
    errno.ENOSPC: "free some space",
    errno.EDQUOT: "free some space",
    errno.EMFILE: "raise the limit on open files (ulimit -n)",
    errno.ENFILE: "raise the system's limit on open files",
    errno.ENOMEM: "free some memory",
    errno.EPROTO: "check the bucket's region, the endpoint and the credentials",
    errno.ENXIO: "check the name of the bucket or device",
}


def is_transient(error: OSError) -> bool:
    """Return whether a retry of the request that raised `error` may succeed."""
    return isinstance(error, TimeoutError | ConnectionError) or error.errno in _TRANSIENT_ERRNOS


def is_missing(error: OSError) -> bool:
    """Return whether `error` means that a path does not resolve to a regular file."""
    return error.errno in _MISSING_ERRNOS


def get_remedy(error: OSError) -> str:
    """Return the suggested remedy for the `errno` of `error`."""
    if is_transient(error):
        return "retry, and check the storage and the network if the error persists"
    return _REMEDY_BY_ERRNO.get(error.errno or 0, "check the path")


def format_error(error: CbirError | OSError) -> str:
    """Return the one-line message for `error`, adding a remedy to an `OSError`."""
    if isinstance(error, CbirError):
        return str(error)
    cause = f"{error.filename}: {error.strerror}" if error.filename and error.strerror else error
    return f"{cause}; {get_remedy(error)}"
