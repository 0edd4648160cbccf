"""`cbir serve`."""

from importlib.util import find_spec
from typing import Annotated

from typer import Option

from cbir.cli import options
from cbir.cli.options import decode_argument
from cbir.cli.output import print_message
from cbir.errors import CbirError

_SERVER_MODULES = ("fastapi", "httptools", "prometheus_client", "python_multipart", "uvicorn")


def serve_index(
    index_location: options.IndexLocation,
    host: Annotated[
        str,
        Option(metavar="ADDRESS", help="Listen on this address; all but loopback need a token."),
    ] = "127.0.0.1",
    port: Annotated[
        int, Option(metavar="N", min=0, max=65535, help="Listen on this port; 0 picks a free one.")
    ] = 8000,
    duplicates: Annotated[
        str | None,
        Option(metavar="OUT", help="The output of `cbir duplicates`, to review on the page."),
    ] = None,
    token: Annotated[
        str | None,
        Option(
            "--token",
            metavar="SECRET",
            envvar="CBIR_TOKEN",
            help="Require this bearer token. The variable hides it from the process list.",
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Also accept this name in the Host header; may be repeated."),
    ] = None,
    cache_mb: Annotated[
        int, Option(metavar="N", min=16, help="The memory for cached index data, in MiB.")
    ] = 2048,
    snapshot_number: options.SnapshotNumber = None,
) -> None:
    """Serve an HTTP API and a web page for an index. It is read-only, and follows updates."""
    if missing_modules := [name for name in _SERVER_MODULES if not find_spec(name)]:
        raise CbirError(
            f"serve needs {missing_modules[0]}; run `pip install '.[server]'` in cbir's directory"
        )
    from cbir.index import Index
    from cbir.server.runner import run_server

    run_server(
        Index(decode_argument(index_location), snapshot_number, cache_bytes=cache_mb << 20),
        host,
        port,
        token=token,
        allowed_hosts=allow_host or (),
        duplicates=duplicates and decode_argument(duplicates),
        report=print_message,
    )
