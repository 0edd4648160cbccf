"""Assemble the ASGI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from threading import Thread
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from cbir import __version__
from cbir.server.access import AccessMiddleware, AccessPolicy
from cbir.server.admission import AdmissionMiddleware
from cbir.server.errors import add_error_handlers
from cbir.server.headers import SnapshotHeaderMiddleware
from cbir.server.metrics import MetricsMiddleware
from cbir.server.responses import Error, Health
from cbir.server.routes import collection, duplicates, pictures, search
from cbir.server.state import ServerState

_STATIC_DIRECTORY = Path(__file__).with_name("static")


def create_app(state: ServerState, policy: AccessPolicy) -> FastAPI:
    @asynccontextmanager
    async def follow_updates(_: FastAPI) -> AsyncIterator[None]:
        Thread(target=state.follow_updates, name="cbir-refresh", daemon=True).start()
        yield
        state.stop()

    app = FastAPI(
        title="cbir",
        version=__version__,
        summary="Search, match and browse one index of images. No route changes anything.",
        lifespan=follow_updates,
        docs_url=None,  # these two pages load their scripts from another site
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        generate_unique_id_function=lambda route: route.name,
    )
    for module in (search, collection, pictures, duplicates):
        # `include_router` would add a level of routing to each request.
        app.router.routes += module.create_router(state).routes
    _add_service_routes(app, state)
    add_error_handlers(app, state.index)
    document = app.openapi()
    _describe_errors_and_token(document, policy)
    # The last one added is the first to see a request.
    app.add_middleware(SnapshotHeaderMiddleware, state.index)
    app.add_middleware(AdmissionMiddleware)
    app.add_middleware(AccessMiddleware, policy)
    app.add_middleware(MetricsMiddleware, state.metrics, frozenset(document["paths"]))
    return app


def _add_service_routes(app: FastAPI, state: ServerState) -> None:
    @app.get("/healthz", tags=["service"])
    async def get_health() -> Health:
        """Succeed while the server answers requests. It needs no token."""
        return Health(status="stale" if state.refresh_error else "ok")

    @app.get("/metrics", tags=["service"], response_class=PlainTextResponse)
    async def get_metrics() -> Response:
        """Return metrics in the text format of Prometheus."""
        return Response(
            generate_latest(state.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4
        )

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        return FileResponse(_STATIC_DIRECTORY / "index.html")

    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))


def _describe_errors_and_token(document: dict[str, Any], policy: AccessPolicy) -> None:
    """Replace FastAPI's own error schema in the OpenAPI `document`, and add the bearer scheme."""
    schemas = document["components"]["schemas"]
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    schemas["Error"] = Error.model_json_schema()
    content = {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
    for operation in (each for item in document["paths"].values() for each in item.values()):
        operation["responses"].pop("422", None)
        operation["responses"]["4XX"] = {
            "description": "The request is refused.",
            "content": content,
        }
        operation["responses"]["503"] = {
            "description": "Busy, or storage failed.",
            "content": content,
        }
    if policy.token:
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
        document["paths"]["/healthz"]["get"]["security"] = []
