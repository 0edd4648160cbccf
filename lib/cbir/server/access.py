"""Decide who may use the server, and what a browser may do with its responses."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from hmac import compare_digest
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from cbir.errors import UsageError
from cbir.formatting import shorten_text
from cbir.server.errors import create_error_response
from cbir.server.headers import add_response_headers

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_RESPONSE_HEADERS = [
    (b"cache-control", b"private, no-cache"),
    # Otherwise another site could embed a thumbnail, and so learn that its path exists.
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
]
_PAGE_HEADERS = [
    *_RESPONSE_HEADERS,
    (b"content-security-policy", _CONTENT_SECURITY_POLICY.encode()),
    (b"referrer-policy", b"no-referrer"),
]
_PUBLIC_PATH = re.compile(r"/|/healthz|/static/[\w.-]+")  # these disclose nothing of the index


def parse_host_name(host: str) -> str:
    """Return the name or address in a value of the Host header, or "" if that is malformed."""
    match = re.fullmatch(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?", host.lower())
    return match[1] or match[2] if match else ""


@dataclass(frozen=True)
class AccessPolicy:
    """A site can rebind its own DNS name to this server, so only known names are accepted."""

    token: str | None = None
    host_names: frozenset[str] = frozenset({"localhost"})
    is_loopback: bool = True

    @classmethod
    def create(
        cls, token: str | None, host_names: Iterable[str], is_loopback: bool
    ) -> AccessPolicy:
        if token is not None and not re.fullmatch(r"[!-~]+", token):
            raise UsageError("the token is empty, or has a space or a character outside ASCII")
        parsed_names = {name: parse_host_name(name) for name in host_names}
        if invalid_names := [name for name, parsed in parsed_names.items() if not parsed]:
            raise UsageError(
                f"--allow-host is {invalid_names[0]!r}; give a name such as photos.example.com"
            )
        return cls(token, cls.host_names.union(parsed_names.values()), is_loopback)

    def check_request(self, path: str, headers: Headers) -> Response | None:
        """Return the response that refuses the request, if any."""
        if not _accepts_host(self, host := headers.get("host", "")):
            message = (
                f"the Host header names {shorten_text(host)!r}, which this server does not accept; "
                "add that with `cbir serve --allow-host`"
            )
            return create_error_response(400, message)
        if _PUBLIC_PATH.fullmatch(path):
            return None
        # Another site's script cannot read a response, but it could time one.
        is_link = headers.get("sec-fetch-dest") == "document"
        if headers.get("sec-fetch-site") == "cross-site" and not is_link:
            return create_error_response(403, "a page of another site may not call this server")
        if self.token is None:
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and compare_digest(
            token.strip().encode(), self.token.encode()
        ):
            return None
        message = "the token is missing or wrong; send the header `Authorization: Bearer TOKEN`"
        return create_error_response(401, message, {"WWW-Authenticate": "Bearer"})


@lru_cache(16)
def _accepts_host(policy: AccessPolicy, host: str) -> bool:
    name = parse_host_name(host)
    with suppress(ValueError):
        if ip_address(name).is_loopback or not policy.is_loopback:
            return True
    return name in policy.host_names


class AccessMiddleware:
    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self._app, self._policy = app, policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None
        if scope["type"] == "http":
            refusal = self._policy.check_request(scope["path"], Headers(scope=scope))
        headers = _RESPONSE_HEADERS if scope.get("path", "").startswith("/api/") else _PAGE_HEADERS
        await (refusal or self._app)(scope, receive, add_response_headers(send, headers))
