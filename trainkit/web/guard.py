"""The checks that every request passes before a route sees it: its host, its origin, its caller and its size."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trainkit.base import units
from trainkit.web.address import Address, is_loopback
from trainkit.web.peer import is_own_user
from trainkit.web.secrets import matches, where_kept

TOKEN = "TRAINKIT_TOKEN"  # the environment variable

# A page can load and send nothing beyond its own server.
_POLICY = (
    "default-src 'self'; img-src 'self' data:; media-src 'self' data: blob:; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


@dataclass(frozen=True)
class Caller:
    """Who sent a request. All who gave no valid secret are one caller."""

    holds: Literal["token", "key", "nothing"]
    secret: str = field(default="", repr=False)


@dataclass(frozen=True)
class Credential:
    """How a refusal speaks of the secret that a route needs."""

    name: str
    advice: str  # where to get it


_TOKEN = Credential(
    "token",
    "Open the whole address that the server printed, with its ?token= part. If it has none, add ?token=TOKEN: "
    f"the user who started the server has the token in {where_kept(TOKEN)}.",
)


@dataclass(frozen=True)
class Rules:
    token: str | None = None  # opens every route. Without one, the routes are open to all.
    api_keys: Callable[[], Sequence[str]] = list  # those that are valid now
    is_open_to_keys: Callable[[str], bool] = lambda _: False  # by path
    is_open_to_own_user: Callable[[str], bool] = lambda _: True  # on loopback and with no secret, by path
    credential: Callable[[str], Credential] = lambda _: _TOKEN  # by path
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


def caller_of(connection: HTTPConnection) -> Caller:
    """As the guard identified it."""
    caller: Caller = connection.scope["trainkit.caller"]
    return caller


class Guard:
    def __init__(self, app: ASGIApp, address: Address, rules: Rules) -> None:
        self._app, self._rules, self._is_exposed = app, rules, address.is_exposed
        self._public = urlsplit(address.public_url or "")
        self._cookie = f"trainkit_{address.port}"  # browsers share cookies between the ports of a host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = HTTPConnection(scope)
        scope["trainkit.caller"] = self._identify(connection)
        if scope["type"] == "websocket":
            return await (self._refusal(connection) or self._app)(scope, receive, send)
        limit = self._rules.max_body(scope["path"])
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

    def _secrets(self, connection: HTTPConnection) -> list[str | None]:
        """What a request gives in its header, in its address and in its cookie."""
        return [presented(connection), connection.query_params.get("token"), connection.cookies.get(self._cookie)]

    def _identify(self, connection: HTTPConnection) -> Caller:
        """The first valid secret decides, so a link with a key overrides the token that a browser remembers."""
        rules = self._rules
        for given in filter(None, self._secrets(connection)):
            if rules.token and matches(given, rules.token):
                return Caller("token", given)
            if any(matches(given, key) for key in rules.api_keys()):
                return Caller("key", given)
        return Caller("nothing")

    def _refusal(self, connection: HTTPConnection) -> Response | None:
        rules = self._rules
        host = connection.headers.get("host", "").lower()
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
        wants_page = "text/html" in connection.headers.get("accept", "")
        # A page would open with less than its link promises, and then ask for the token that it was given.
        given = connection.query_params.get("token")
        has_wrong_link = bool(wants_page and rules.token and given and given != caller_of(connection).secret)
        if self._is_allowed(connection) and not has_wrong_link:
            return None
        text = self._explain_refusal(connection, has_wrong_link)
        if wants_page:
            return PlainTextResponse(text, 401)
        return rules.refusal(401, text, {"www-authenticate": "Bearer"})

    def _is_allowed(self, connection: HTTPConnection) -> bool:
        rules = self._rules
        scope = connection.scope
        holds = caller_of(connection).holds
        if rules.token is None or scope["path"] == "/healthz" or holds == "token":
            return True
        if holds == "key":
            return rules.is_open_to_keys(scope["path"])
        if self._is_exposed or not rules.is_open_to_own_user(scope["path"]):
            return False
        return bool(scope["client"]) and is_own_user(scope["client"], scope["server"])

    def _explain_refusal(self, connection: HTTPConnection, has_wrong_link: bool) -> str:
        path = connection.scope["path"]
        needed = self._rules.credential(path)
        in_header, in_address, in_cookie = self._secrets(connection)
        if caller_of(connection).holds == "key" and not has_wrong_link:
            cause = f"An API key opens only the model's routes and its page. Any other needs the {needed.name}."
        elif in_header or in_address:
            cause = f"That {needed.name} is wrong: it may be cut short, withdrawn, or another server's."
        elif in_cookie:
            cause = f"The {needed.name} that this browser remembers is no longer the server's."
        elif not self._is_exposed and self._rules.is_open_to_own_user(path):
            cause = f"Another account on this machine started this server, so you need the {needed.name}."
        else:
            cause = f"This needs the {needed.name}."
        return f"{cause} {needed.advice}"

    def _add_headers(self, headers: MutableHeaders, connection: HTTPConnection) -> None:
        if self._rules.runs_wasm:
            headers.setdefault("content-security-policy", f"{_POLICY}; script-src 'self' 'wasm-unsafe-eval'")
        for name, value in _HEADERS.items():
            headers.setdefault(name, value)
        secret = caller_of(connection).secret
        if secret and secret == connection.query_params.get("token"):  # so that the page can drop it from its address
            carrier = Response()
            secure = self._public.scheme == "https" and not is_loopback(connection.url.hostname or "")
            carrier.set_cookie(self._cookie, secret, max_age=365 * 86400, httponly=True, secure=secure)
            headers.append("set-cookie", carrier.headers["set-cookie"])
