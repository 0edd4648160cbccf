"""Turn exceptions into JSON responses with the status for their cause."""

import json
import logging
from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from cbir import errors
from cbir.formatting import shorten_text
from cbir.index import Index
from cbir.report.rendering import get_basename

logger = logging.getLogger("cbir.server")

# The first type that matches applies. Any other error is the server's.
_STATUS_BY_ERROR_TYPE = {
    errors.NotIndexedError: 404,
    errors.MissingCapabilityError: 409,
    errors.UsageError: 400,
    errors.OversizedImageError: 413,
    errors.InsufficientMemoryError: 413,
    errors.UnreadableImageError: 422,
}


def create_error_response(
    status: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(json.dumps({"detail": message}), status, headers, "application/json")


def add_error_handlers(app: FastAPI, index: Index) -> None:
    async def handle_http_error(request: Request, error: HTTPException) -> Response:
        message, headers = str(error.detail), error.headers
        if error.status_code in (404, 405):
            message += "; /openapi.json lists the routes and their methods"
        if error.status_code == 405:  # Starlette lists the methods of only one route of the path
            methods = app.openapi()["paths"].get(request.scope["path"], ["get"])
            headers = {"Allow": ", ".join(sorted(methods)).upper()}
        return create_error_response(error.status_code, message, headers)

    async def handle_invalid_request(_: Request, error: RequestValidationError) -> Response:
        return create_error_response(400, _format_validation_error(error))

    async def handle_cbir_error(_: Request, error: errors.CbirError | OSError) -> Response:
        message, location = errors.format_error(error), index.snapshot.directory.location
        for error_type, status in _STATUS_BY_ERROR_TYPE.items():
            if isinstance(error, error_type):
                prefix = "cannot read the image: " * isinstance(error, errors.UnreadableImageError)
                return create_error_response(
                    status, prefix + message.replace(location, get_basename(location))
                )
        logger.error("%s", message)  # it names files, which a client is not told
        return create_error_response(503, "the server cannot read its data; its log has the cause")

    async def handle_disconnect(_: Request, error: ClientDisconnect) -> Response:
        return create_error_response(400, "the upload ended early")

    async def handle_unexpected_error(_: Request, error: Exception) -> Response:
        return create_error_response(500, "internal error; the server's log has the cause")

    app.exception_handler(HTTPException)(handle_http_error)
    app.exception_handler(RequestValidationError)(handle_invalid_request)
    app.exception_handler(ClientDisconnect)(handle_disconnect)
    app.exception_handler(errors.CbirError)(handle_cbir_error)
    app.exception_handler(OSError)(handle_cbir_error)
    app.exception_handler(Exception)(handle_unexpected_error)


def _format_validation_error(error: RequestValidationError) -> str:
    detail = error.errors()[0]
    name = shorten_text(str(detail["loc"][:2][-1]))
    if detail["type"] == "extra_forbidden":
        return f"unknown parameter {name!r}; /openapi.json lists those of each route"
    if detail["type"] == "missing":
        return f"the parameter `{name}` is required"
    if detail["type"] == "json_invalid" or name == "body":
        return "the body is not a JSON object; send one, with `Content-Type: application/json`"
    return f"{name} is {shorten_text(repr(detail['input']))}; {detail['msg'].lower()}"
