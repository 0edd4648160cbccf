"""Refuse a request at once if it is too large, or if too many are pending."""

import asyncio

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cbir.server import limits
from cbir.server.errors import create_error_response


def _create_size_error(max_bytes: int) -> HTTPException:
    return HTTPException(
        413, f"the upload is over the limit of {max_bytes / 1e6:g} MB; send a smaller one"
    )


def _create_overload_error(cause: str) -> HTTPException:
    return HTTPException(503, f"the server is busy: {cause}; retry shortly", {"Retry-After": "1"})


class AdmissionMiddleware:
    """Applies to `/api` alone, so that health checks and metrics are answered under any load."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._pending_count = self._buffered_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith("/api/"):
            return await self._app(scope, receive, send)
        is_selection = scope["path"].startswith("/api/duplicates")
        max_bytes = limits.MAX_SELECTION_BYTES if is_selection else limits.MAX_UPLOAD_BYTES
        if error := self._check_request(Headers(scope=scope), max_bytes):
            response = create_error_response(error.status_code, error.detail, error.headers)
            return await response(scope, receive, send)
        received_bytes = 0

        async def receive_within_limits() -> Message:
            nonlocal received_bytes
            try:
                async with asyncio.timeout(limits.UPLOAD_TIMEOUT_SECONDS):
                    message = await receive()
            except TimeoutError:
                cause = f"the upload stalled for {limits.UPLOAD_TIMEOUT_SECONDS} seconds"
                raise HTTPException(408, cause, {"Connection": "close"}) from None
            received_bytes += (byte_count := len(message.get("body", b"")))
            self._buffered_bytes += byte_count
            if received_bytes > max_bytes:
                raise _create_size_error(max_bytes)
            if self._buffered_bytes > limits.MAX_BUFFERED_UPLOAD_BYTES:
                raise _create_overload_error("too many large uploads are pending")
            return message

        self._pending_count += 1
        try:
            await self._app(scope, receive_within_limits, send)
        finally:
            self._pending_count -= 1
            self._buffered_bytes -= received_bytes

    def _check_request(self, headers: Headers, max_bytes: int) -> HTTPException | None:
        if int(headers.get("content-length", 0)) > max_bytes:
            return _create_size_error(max_bytes)
        if self._pending_count >= limits.MAX_PENDING_REQUEST_COUNT:
            return _create_overload_error(f"{self._pending_count} requests are pending")
        return None
