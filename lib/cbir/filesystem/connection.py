"""A process's connection to one bucket, and how long its requests are retried."""

import errno
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING

from obstore.store import AzureStore, GCSStore, S3Store

from cbir.errors import UsageError
from cbir.filesystem.store_errors import is_connect_error

if TYPE_CHECKING:
    from obstore.store import RetryConfig

Store = S3Store | GCSStore | AzureStore

_DEFAULT_RETRY_SECONDS = 120
_MAX_RETRY_SECONDS = 240  # a retry reuses the first attempt's signature and credentials
_FAIL_FAST_SECONDS = 3


def get_retry_seconds() -> float:
    """Return how long a request that gets transient errors is retried."""
    value = os.environ.get("CBIR_RETRY_SECONDS") or str(_DEFAULT_RETRY_SECONDS)
    try:
        seconds = float(value)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= _MAX_RETRY_SECONDS:
        raise UsageError(
            f"CBIR_RETRY_SECONDS is {value!r}; give a number from 0 to {_MAX_RETRY_SECONDS}"
        )
    return seconds


def _make_retry_config(seconds: float) -> RetryConfig:
    return {
        "retry_timeout": timedelta(seconds=seconds),
        "max_retries": 1000,  # so that the timeout is the only limit
        # A delay is uniform up to `base` times the previous one, so at base 2 it barely grows.
        "backoff": {"base": 3, "max_backoff": timedelta(seconds=max(seconds / 12, 0.1))},
    }


class Connection:
    """Provides obstore clients that retry for `get_retry_seconds()`, except in two cases.

    The retry period is `_FAIL_FAST_SECONDS` for an endpoint that has never accepted a connection,
    which is probably misconfigured. The same applies after a request has exhausted its retries,
    until one succeeds: otherwise a long outage would cost the full period for each file.
    """

    def __init__(self, create_store: Callable[[RetryConfig], Store]) -> None:
        self._get_store = cache(lambda seconds: create_store(_make_retry_config(seconds)))
        self._retry_seconds = get_retry_seconds()
        self._fail_fast_seconds = min(self._retry_seconds, _FAIL_FAST_SECONDS)
        self._has_connected = self._is_failing = False

    @contextmanager
    def acquire_store(self, key: str) -> Iterator[Store]:
        """Yield the client for requests about `key`. The block raises translated errors."""
        if not self._has_connected:
            self._probe_endpoint(key)
        seconds = self._fail_fast_seconds if self._is_failing else self._retry_seconds
        try:
            yield self._get_store(seconds)
        except OSError as error:
            self._is_failing = error.errno == errno.EIO
            raise
        self._is_failing = False

    def _probe_endpoint(self, key: str) -> None:
        store = self._get_store(self._fail_fast_seconds)
        try:
            store.head(key)
        except Exception as error:  # an error status or a dropped connection implies a server
            if is_connect_error(error):
                raise
        self._has_connected = True
