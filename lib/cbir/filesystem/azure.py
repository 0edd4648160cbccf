"""Choose the account, endpoint and credentials for an `abfs://` URL.

obstore reads its own `AZURE_*` variables, but not the connection string or the names that Azure's
tools use, and it applies a key or SAS to whichever account a URL names.
"""

import errno
import os
import re
from typing import Any
from urllib.parse import urlsplit

from cbir.errors import UsageError

_PUBLIC_SUFFIX = "core.windows.net"
# Tokens go only to Microsoft's own hosts, or to the suffix that the user has configured.
_KNOWN_SUFFIXES = (
    _PUBLIC_SUFFIX,
    "core.chinacloudapi.cn",
    "core.usgovcloudapi.net",
    "fabric.microsoft.com",
)
_HOST_PATTERN = re.compile(r"([^.]+)\.(?:privatelink\.)?(?:blob|dfs)\.(.+)")
_KEY_VARIABLES = ("KEY", "ACCOUNT_KEY", "ACCESS_KEY", "MASTER_KEY")


def make_azure_config(root: str) -> dict[str, Any]:
    """Return obstore's `AzureConfig` for `root`: `abfs://CONTAINER[@ACCOUNT.dfs.SUFFIX]`."""
    container, _, host = root.removeprefix("abfs://").partition("@")
    fields = _parse_connection_string()
    config = _read_configured_account(fields)
    if host:
        config = _select_account(config, host.lower(), fields.get("endpointsuffix"))
    elif "account_name" not in config:
        if "endpoint" not in config:
            raise UsageError(
                f"{root} names no Azure storage account; set AZURE_STORAGE_CONNECTION_STRING or "
                f"AZURE_STORAGE_ACCOUNT, or use {root}@ACCOUNT.dfs.{_PUBLIC_SUFFIX}"
            )
        config["account_name"] = "unknown"  # required by obstore, but used only with a key
    return config | {"container_name": container}


def _parse_connection_string() -> dict[str, str]:
    """Return the fields of `AZURE_STORAGE_CONNECTION_STRING`, keyed by lowercase name."""
    fields = os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";")
    pairs = (field.partition("=") for field in fields)
    return {name.strip().lower(): value.strip() for name, _, value in pairs if value}


def _get_variable(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(f"AZURE_STORAGE_{name}") for name in names)), None)


def _read_configured_account(fields: dict[str, str]) -> dict[str, Any]:
    """Return the account configured by the connection string's `fields`, or else the variables."""
    endpoint = fields.get("blobendpoint")
    account = fields.get("accountname") or _parse_account(endpoint)
    if not endpoint and account and (suffix := fields.get("endpointsuffix")):
        protocol = fields.get("defaultendpointsprotocol", "https")
        # The portal writes the public suffix into every string, so it overrides no variable.
        endpoint = None if suffix == _PUBLIC_SUFFIX else f"{protocol}://{account}.blob.{suffix}"
    endpoint = endpoint or _get_variable("ENDPOINT")
    key, sas = fields.get("accountkey"), fields.get("sharedaccesssignature")
    credential_type = "access_key" if key else "sas_token" if sas else None
    config = {
        "account_name": account
        or _get_variable("ACCOUNT", "ACCOUNT_NAME")
        or _parse_account(endpoint),
        "endpoint": endpoint,
        "account_key": key or _get_variable(*_KEY_VARIABLES),
        "sas_key": sas or _get_variable("SAS_TOKEN", "SAS_KEY"),
        "credential_type": credential_type,  # the connection string overrides the variables
    }
    return {name: value for name, value in config.items() if value}


def _parse_account(endpoint: str | None) -> str | None:
    """Return ACCOUNT of `https://ACCOUNT.blob.SUFFIX`, or of an emulator's `http://HOST/ACCOUNT`."""
    url = urlsplit(endpoint or "")
    host = _HOST_PATTERN.fullmatch(url.hostname or "")
    return host[1] if host else url.path.strip("/").rpartition("/")[2] or None


def _select_account(
    config: dict[str, Any], host: str, configured_suffix: str | None
) -> dict[str, Any]:
    """Return the configuration for the account at `host`. `config` is the configured account's."""
    match = _HOST_PATTERN.fullmatch(host)
    if not match or match[2] not in (*_KNOWN_SUFFIXES, configured_suffix):
        raise UsageError(
            f"{host} is not an Azure storage host; expected ACCOUNT.dfs.{_PUBLIC_SUFFIX}, or a "
            "host with the connection string's EndpointSuffix"
        )
    account, suffix = match.groups()
    host_config = {"account_name": account, "endpoint": f"https://{account}.blob.{suffix}"}
    if str(config.get("account_name", account)).lower() == account:
        return host_config | config
    if _get_variable("ACCOUNT", "ACCOUNT_NAME") == account:  # not the connection string's account
        return host_config | _read_configured_account({})
    if not config.keys() & {"account_key", "sas_key"}:
        return host_config
    if credential_type := _find_identity_type():
        return host_config | {"credential_type": credential_type}
    raise PermissionError(
        errno.EACCES,
        f"The URL names the Azure account {account}, but the key or SAS in the environment is for "
        f"{config['account_name']}; set credentials for {account}, or a service principal",
    )


def _find_identity_type() -> str | None:
    """Return obstore's `credential_type` for the configured identity, valid for any account."""
    environment = {name.replace("_STORAGE_", "_"): value for name, value in os.environ.items()}
    if environment.get("AZURE_FEDERATED_TOKEN_FILE"):
        return "workload_identity"
    if environment.get("AZURE_CLIENT_SECRET"):
        return "client_secret"
    if environment.get("AZURE_USE_AZURE_CLI", "").lower() == "true":
        return "azure_cli"
    is_managed = environment.get("AZURE_CREDENTIAL_TYPE") == "managed_identity"
    return "managed_identity" if is_managed or environment.get("AZURE_CLIENT_ID") else None
