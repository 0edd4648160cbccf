"""Connections to object stores, configured from each cloud's standard variables and files."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from obstore.exceptions import BaseError
from obstore.store import AzureStore, GCSStore, S3Store

from cbir.filesystem.azure import make_azure_config
from cbir.filesystem.connection import Connection, Store, get_retry_seconds
from cbir.filesystem.store_errors import summarize_error, translate_store_errors

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig, S3Credential


@cache
def get_connection(root: str) -> Connection:
    """Return the connection to `root` (`scheme://bucket`), cached so that sockets are reused."""
    return Connection(partial(_create_store, root))


@contextmanager
def open_store(root: str, key: str, url: str) -> Iterator[Store]:
    """Yield the client for requests about `key`. A failure is an `OSError` that names `url`."""
    # The outer translation covers the probe. The inner one gives `acquire_store` the block's errno.
    with (
        translate_store_errors(url),
        get_connection(root).acquire_store(key) as store,
        translate_store_errors(url),
    ):
        yield store


def _create_store(root: str, retry_config: RetryConfig) -> Store:
    try:
        if root.startswith("s3:"):
            return _create_s3_store(root, retry_config)
        if root.startswith("gs:"):
            client_options = _make_client_options(os.getenv("GOOGLE_BASE_URL"))
            return GCSStore.from_url(root, client_options=client_options, retry_config=retry_config)
        config: Any = make_azure_config(root)
        client_options = _make_client_options(config.get("endpoint"))
        return AzureStore(config=config, client_options=client_options, retry_config=retry_config)
    except BaseError as error:  # no request was sent, so this is not transient
        cause = summarize_error(error)
        if unknown_type := re.search(r"unknown variant `(\w+)`", cause):
            cause = (
                f"GCS credential files of type {unknown_type[1]} are not supported; use a service "
                "account key, `gcloud auth application-default login` or the machine's service "
                "account"
            )
        raise PermissionError(errno.EACCES, cause) from error


@cache
def get_s3_client() -> Any:
    """Return botocore's client. obstore supports no profiles, `~/.aws` files or single sign-on."""
    import botocore.session

    # botocore counts attempts, not seconds. Its delay doubles from 50 ms, and levels off at 10 s
    # on average.
    attempt_count = 4 + round(get_retry_seconds() / 7.5)
    config = botocore.client.Config(
        signature_version=botocore.UNSIGNED if _is_anonymous() else None,
        retries={"mode": "standard", "total_max_attempts": attempt_count},
    )
    session = botocore.session.get_session()
    return session.create_client("s3", os.environ.get("AWS_REGION"), config=config)


def is_amazon_s3() -> bool:
    """Return whether the S3 endpoint is Amazon's, rather than a compatible store's."""
    host = urlsplit(get_s3_client().meta.endpoint_url).hostname or ""
    return host.endswith((".amazonaws.com", ".amazonaws.com.cn"))


def is_directory_bucket(root: str) -> bool:
    return root.endswith("--x-s3")


def _is_anonymous() -> bool:
    return os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y")


def _create_s3_store(root: str, retry_config: RetryConfig) -> S3Store:
    client = get_s3_client()
    credentials = client._get_credentials()
    if credentials is None and not _is_anonymous():
        raise PermissionError(
            errno.EACCES,
            "No AWS credentials; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
        )

    def get_current_credentials() -> S3Credential:
        frozen_credentials = credentials.get_frozen_credentials()
        return {
            "access_key_id": frozen_credentials.access_key,
            "secret_access_key": frozen_credentials.secret_key,
            "token": frozen_credentials.token,
            # botocore refreshes credentials 10 minutes before expiry, and obstore 5 minutes before.
            "expires_at": datetime.now(UTC) + timedelta(minutes=9),
        }

    region = client.meta.region_name
    config: Any = {"region": "us-east-1" if region == "aws-global" else region}
    if is_directory_bucket(root) and is_amazon_s3():
        config["s3_express"] = True  # obstore derives the zonal endpoint, and creates the sessions
    else:
        config["endpoint"] = client.meta.endpoint_url
    return S3Store.from_url(
        root,
        config=config,
        credential_provider=None if _is_anonymous() else get_current_credentials,
        client_options=_make_client_options(client.meta.endpoint_url),
        retry_config=retry_config,
    )


def _make_client_options(endpoint: str | None) -> ClientConfig:
    # By default a whole transfer must end within 30 s, which a large file would not. A stalled
    # request times out within the default retry period, so that it is retried.
    is_plain_http = (endpoint or "").startswith("http://")
    return {"allow_http": is_plain_http, "timeout": "1h", "read_timeout": "110s"}
