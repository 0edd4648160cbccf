import errno

import pytest

from cbir.errors import format_error


@pytest.mark.parametrize(
    ("error_number", "expected_remedy"),
    [
        (errno.EIO, "retry, and check the storage and the network if the error persists"),
        (errno.ETIMEDOUT, "retry, and check the storage and the network if the error persists"),
        (errno.ECONNRESET, "retry, and check the storage and the network if the error persists"),
        (errno.EACCES, "check its permissions and the credentials"),
        (errno.ENOENT, "check the path"),
        (errno.ENOSPC, "free some space"),
        (errno.ENOMEM, "free some memory"),
        (errno.EROFS, "use a writable location"),
    ],
)
def test_remedy_depends_on_errno(error_number, expected_remedy):
    error = OSError(error_number, "Cause", "s3://b/k")
    assert format_error(error) == f"s3://b/k: Cause; {expected_remedy}"
