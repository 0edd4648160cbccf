"""Endpoint and credential selection for a URL. Only the mock server receives requests."""

import json

import pytest

from cbir.errors import UsageError
from cbir.filesystem import clients, open_directory
from cbir.filesystem.azure import make_azure_config

SAS = "sv=2025-01-05&sig=c2ln%3D"
FIRST_ENDPOINT = "https://first.blob.core.windows.net/"
SECOND_ACCOUNT = "abfs://container@second.dfs.core.windows.net"


@pytest.mark.parametrize("path", ["", "/first"])
@pytest.mark.parametrize(
    "root", ["abfs://container", "abfss://container@first.dfs.core.windows.net"]
)
def test_sas_connection_string_needs_no_account_name(mock_store, monkeypatch, path, root):
    connection_string = f"BlobEndpoint={mock_store.url}{path};SharedAccessSignature={SAS}"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string)
    monkeypatch.setenv("AZURE_STORAGE_KEY", "a2V5")
    assert open_directory(root).read("a") == b"content"
    request = mock_store.requests[-1]
    assert request.path == f"{path}/container/a?{SAS}"
    assert "Authorization" not in request.headers


@pytest.mark.parametrize(
    "variables",
    [
        {"CONNECTION_STRING": "AccountName=first;AccountKey=a2V5"},
        {"CONNECTION_STRING": f"BlobEndpoint={FIRST_ENDPOINT};SharedAccessSignature={SAS}"},
        {"ACCOUNT": "first", "KEY": "a2V5"},
        {"ACCOUNT_NAME": "first", "SAS_TOKEN": SAS},
    ],
)
def test_secret_of_one_account_is_not_used_for_another(mock_store, monkeypatch, variables):
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    for name, value in variables.items():
        monkeypatch.setenv(f"AZURE_STORAGE_{name}", value)
    with pytest.raises(PermissionError, match=r"account second, but .* is for first"):
        make_azure_config(SECOND_ACCOUNT)


def test_variables_configure_a_second_account(mock_store, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "second")
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", f"{mock_store.url}/second")
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", SAS)
    open_directory(SECOND_ACCOUNT).read("a")
    request = mock_store.requests[-1]
    assert (request.path, request.headers["Authorization"]) == (f"/second/container/a?{SAS}", None)


def test_other_account_uses_the_service_principal(mock_store, monkeypatch):
    for name in ("CLIENT_ID", "CLIENT_SECRET", "TENANT_ID"):
        monkeypatch.setenv(f"AZURE_{name}", "dummy")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "a2V5")  # obstore reads this one itself
    config = make_azure_config(SECOND_ACCOUNT)
    assert config["endpoint"] == "https://second.blob.core.windows.net"

    mock_config = config | {"endpoint": f"{mock_store.url}/second"}
    monkeypatch.setattr(clients, "make_azure_config", lambda root: mock_config)
    token = json.dumps({"access_token": "token", "expires_in": 3600}).encode()
    mock_store.respond = lambda request: (200, token)
    open_directory(SECOND_ACCOUNT).read("a")
    request = mock_store.requests[-1]
    assert request.path == "/second/container/a"
    assert request.headers["Authorization"] == "Bearer token"


@pytest.mark.parametrize("host", ["", "@first.dfs.local.azurestack.external"])
def test_endpoint_suffix_is_applied(mock_store, monkeypatch, host):
    connection_string = "AccountName=first;AccountKey=a2V5;EndpointSuffix=local.azurestack.external"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string)
    config = make_azure_config(f"abfs://container{host}")
    assert config["endpoint"] == "https://first.blob.local.azurestack.external"


def test_unknown_host_and_missing_account_are_rejected(mock_store, monkeypatch):
    with pytest.raises(UsageError, match="not an Azure storage host"):
        make_azure_config("abfs://container@first.dfs.example.com")
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    with pytest.raises(UsageError, match="names no Azure storage account"):
        make_azure_config("abfs://container")


def test_rejected_service_principal_is_a_permission_error(mock_store, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"BlobEndpoint={mock_store.url}/first")
    for name in ("CLIENT_ID", "CLIENT_SECRET", "TENANT_ID"):
        monkeypatch.setenv(f"AZURE_{name}", "dummy")
    mock_store.respond = lambda request: (400, b'{"error": "invalid_client"}')
    with pytest.raises(PermissionError, match="token service answered 400"):
        open_directory("abfs://container").read("a")


def test_unsupported_gcs_credential_type_is_reported(mock_store, monkeypatch, tmp_path):
    credentials = {"type": "external_account", "token_url": mock_store.url}
    (tmp_path / "credentials.json").write_text(json.dumps(credentials))
    monkeypatch.delenv("GOOGLE_SKIP_SIGNATURE")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "credentials.json"))
    with pytest.raises(PermissionError, match="type external_account are not supported"):
        clients._create_store("gs://bucket", {})


def test_directory_bucket_uses_its_zonal_endpoint(mock_store, monkeypatch):
    monkeypatch.setenv("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "true")
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name)
    config = clients._create_store("s3://photos--use1-az4--x-s3", {}).config
    assert (config["s3_express"], config.get("endpoint")) == ("true", None)
    assert "s3_express" not in clients._create_store("s3://photos", {}).config
