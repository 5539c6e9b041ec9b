"""The checks that every request passes before a route sees it: its host, its origin, its token and its size."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trainkit.base import units
from trainkit.web.address import Address, is_loopback
from trainkit.web.secrets import matches

TOKEN = "TRAINKIT_TOKEN"  # the environment variable

# A page can load and send nothing beyond its own server.
_POLICY = (
    "default-src 'self'; img-src 'self' data:; media-src 'self' data:; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


@dataclass(frozen=True)
class Rules:
    token: str | None = None  # if set, every route but the health check needs it
    is_private: Callable[[str], bool] = lambda _: True  # narrows the routes that need the token, by path
    max_body: Callable[[str], int] = lambda _: 1 << 20  # bytes, by path
    any_origin: bool = False  # for routes that take no cookie: a cross-site request has no credentials to use
    runs_wasm: bool = False  # its pages may compile WebAssembly
    error_body: Callable[[int, str], Any] = lambda _, text: {"error": text}  # each protocol has its own

    def refusal(self, status: int, text: str, headers: dict[str, str] | None = None) -> Response:
        return JSONResponse(self.error_body(status, text.encode(errors="backslashreplace").decode()), status, headers)


def presented(connection: HTTPConnection) -> str | None:
    """The bearer token that a request carries."""
    scheme, _, value = connection.headers.get("authorization", "").partition(" ")
    return value.strip() if scheme.lower() == "bearer" else None


class Guard:
    def __init__(self, app: ASGIApp, address: Address, rules: Rules) -> None:
        self._app, self._rules, self._is_exposed = app, rules, address.is_exposed
        self._public = urlsplit(address.public_url or "")
        self._cookie = f"trainkit_{address.port}"  # browsers share cookies between the ports of a host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await (self._refusal(HTTPConnection(scope)) or self._app)(scope, receive, send)
        connection, limit = HTTPConnection(scope), self._rules.max_body(scope["path"])
        too_large = HTTPException(413, f"The request is larger than {units.size(limit)}, the most that it may be.")
        received = 0

        async def capped() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:
                raise too_large
            return message

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._add_headers(MutableHeaders(scope=message), connection)
            await send(message)

        refusal = self._refusal(connection)
        if not refusal and int(connection.headers.get("content-length", 0)) > limit:
            refusal = self._rules.refusal(413, too_large.detail)
        return await (refusal or self._app)(scope, capped, with_headers)

    def _refusal(self, connection: HTTPConnection) -> Response | None:
        rules, path, host = self._rules, connection.scope["path"], connection.headers.get("host", "").lower()
        # With no token, checking the Host header is the only defence against DNS rebinding.
        if not self._is_exposed and not is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
            return rules.refusal(
                403, f"This server answers on localhost, not as {host}. For a proxy, add --public-url."
            )
        origin, changes = connection.headers.get("origin"), connection.scope.get("method") not in ("GET", "HEAD")
        is_foreign = origin is not None and origin.partition("://")[2].lower() not in (
            host,
            self._public.netloc or host,
        )
        if changes and is_foreign and not rules.any_origin:
            return rules.refusal(403, f"A page at {origin} may not change anything here.")
        if rules.token is None or path == "/healthz" or not rules.is_private(path):
            return None
        given = [presented(connection), connection.query_params.get("token"), connection.cookies.get(self._cookie)]
        if any(matches(token, rules.token) for token in given):
            return None
        cause = "This needs the token."
        if any(given[:2]):
            cause = "That token is wrong: it may be cut short, or another server's."
        elif given[2]:
            cause = "The token that this browser remembers is no longer the server's."
        advice = f"{cause} Open the whole address that the server printed, with its ?token= part."
        if "text/html" in connection.headers.get("accept", ""):
            return PlainTextResponse(advice, 401)
        return rules.refusal(401, advice, {"www-authenticate": "Bearer"})

    def _add_headers(self, headers: MutableHeaders, connection: HTTPConnection) -> None:
        if self._rules.runs_wasm:
            headers.setdefault("content-security-policy", f"{_POLICY}; script-src 'self' 'wasm-unsafe-eval'")
        for name, value in _HEADERS.items():
            headers.setdefault(name, value)
        token = self._rules.token
        if token and matches(
            connection.query_params.get("token"), token
        ):  # so that the page can drop it from its address
            carrier = Response()
            secure = self._public.scheme == "https" and not is_loopback(connection.url.hostname or "")
            carrier.set_cookie(self._cookie, token, max_age=365 * 86400, httponly=True, secure=secure)
            headers.append("set-cookie", carrier.headers["set-cookie"])
