"""Add headers to every response of an application."""

from collections.abc import Iterable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cbir.index import Index


def add_response_headers(send: Send, headers: Iterable[tuple[bytes, bytes]]) -> Send:
    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], *headers]
        await send(message)

    return send_with_headers


class SnapshotHeaderMiddleware:
    """`Cbir-Snapshot` tells a client whether the pages that it has are of one snapshot."""

    def __init__(self, app: ASGIApp, index: Index) -> None:
        self._app, self._index = app, index

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path", "").startswith("/api/"):
            number = self._index.snapshot.manifest.snapshot_number
            send = add_response_headers(send, [(b"cbir-snapshot", b"%d" % number)])
        await self._app(scope, receive, send)
