"""Translate obstore's and botocore's errors, which span dozens of lines, to one-line `OSError`s.

EIO is transient (5xx, 408, 429, the network), EACCES is forbidden and ENOENT is missing. EPROTO is
any other rejection of a request, which a retry would not change.
"""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import responses

from obstore import exceptions

from cbir.errors import CbirError

_ERRNO_BY_STATUS = {
    401: errno.EACCES,
    403: errno.EACCES,
    408: errno.EIO,
    416: errno.ERANGE,
    429: errno.EIO,
    501: errno.ENOSYS,
}
# S3 sends these with status 400, or for one key of a bulk delete with status 200.
_ERRNO_BY_CODE = {
    "AccessDenied": errno.EACCES,
    "ExpiredToken": errno.EACCES,
    "InvalidToken": errno.EACCES,
    "RequestTimeout": errno.EIO,
}
_STATUS_PATTERN = re.compile(r"status code: (\d{3})")
_RANGE_PATTERN = re.compile(r"non-partial response|(Content-Range|CONTENT_RANGE) header")
_CODE_PATTERN = re.compile(r"(?:<Code>|\(code: )(\w+)")


@contextmanager
def translate_store_errors(url: str) -> Iterator[None]:
    """Raise an error of the block as an `OSError` whose file name is `url`."""
    try:
        yield
    except CbirError:
        raise
    except Exception as error:
        raise _to_os_error(error, url) from error


def is_connect_error(error: Exception) -> bool:
    """Return whether `error` is a DNS or TLS failure, a refused connection or a connect timeout."""
    return re.search(r"Error\(\s*Connect,", str(error)) is not None


def is_range_error(error: OSError) -> bool:
    """Return whether a successful response did not have the byte range that was requested."""
    return _RANGE_PATTERN.search(error.strerror or "") is not None


def summarize_error(error: Exception) -> str:
    """Return `error` as one line, without URL query strings, which can contain a signature."""
    return re.sub(r"\?\S+", "", " ".join(str(error).partition("Debug source:")[0].split()))


def _to_os_error(error: Exception, url: str) -> OSError:
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, error.strerror, url)
    status, code = _parse_response(error)
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return OSError(errno.ENXIO, "No such bucket", url)  # a write cannot create a bucket
    if isinstance(error, FileNotFoundError):
        return OSError(errno.ENOENT, "No such file", url)
    if isinstance(error, exceptions.AlreadyExistsError):
        return OSError(errno.EEXIST, "File exists", url)
    message = summarize_error(error)
    if status:
        error_number = _ERRNO_BY_STATUS.get(status, errno.EIO if status >= 500 else errno.EPROTO)
        server = "store"
        if "token request" in message:  # OAuth rejects credentials with status 400
            server, error_number = (
                "token service",
                errno.EIO if error_number == errno.EIO else errno.EACCES,
            )
        message = f"The {server} answered {status} {responses.get(status, '')}".strip()
        message += f" ({code})" if code else ""
    elif "Received redirect" in message:
        error_number, message = (
            errno.EPROTO,
            "The bucket is in another region; set AWS_REGION to it",
        )
    else:
        error_number = errno.EINVAL if isinstance(error, ValueError) else errno.EIO
    return OSError(_ERRNO_BY_CODE.get(code, error_number), message, url)


def _parse_response(error: Exception) -> tuple[int, str]:
    """Return the HTTP status of `error`, or 0, and the store's error code, or ""."""
    if isinstance(response := getattr(error, "response", None), dict):  # botocore's ClientError
        code = response["Error"].get("Code", "")
        return response["ResponseMetadata"]["HTTPStatusCode"], "" if code.isdigit() else code
    text = str(error).partition("Debug source:")[0]
    status_match, code_match = _STATUS_PATTERN.search(text), _CODE_PATTERN.search(text)
    return int(status_match[1]) if status_match else 0, code_match[1] if code_match else ""
