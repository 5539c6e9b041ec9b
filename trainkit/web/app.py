"""The base FastAPI app of every server: the request guard, the health check, one error format, and static files."""

import json
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import FileResponse, Response

import trainkit
from trainkit.base.errors import InputError, TrainkitError, explain
from trainkit.web.address import Address
from trainkit.web.guard import Guard, Rules
from trainkit.web.peer import kernel_tells

_SHARED = Path(__file__).parent / "static"
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}  # Windows' own table can be wrong


def new_app(title: str, address: Address, rules: Rules, static: Path) -> FastAPI:
    """`static` holds this server's own scripts and styles. They are served beside the shared ones."""
    if rules.token and not address.is_exposed:
        kernel_tells()  # now, since a flood of connections could later make the trial fail, which would let everyone in
    app = FastAPI(title=title, version=trainkit.__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.add_middleware(Guard, address=address, rules=rules)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            text = f"There is no route {request.url.path[:200]} here." if error.detail == "Not Found" else error.detail
            return rules.refusal(error.status_code, text, dict(error.headers or {}))
        if isinstance(error, RequestValidationError):
            return rules.refusal(400, _problem(error.errors()[0]))
        return rules.refusal(400 if isinstance(error, InputError | ClientDisconnect) else 503, explain(error))

    for kind in (HTTPException, RequestValidationError, TrainkitError, OSError, ClientDisconnect):
        app.add_exception_handler(kind, refuse)

    @app.get("/healthz")
    async def health() -> Response:
        return reply({"ok": True})

    served = {path.name: path for folder in (_SHARED, static) for path in folder.iterdir() if path.suffix in _TYPES}

    @app.get("/static/{name}", include_in_schema=False)
    async def static_file(name: str) -> Response:
        if name not in served:
            raise HTTPException(404, "There is no such file.")
        return FileResponse(served[name], media_type=_TYPES[served[name].suffix])

    return app


def _problem(error: dict[str, Any]) -> str:
    if error["type"] == "json_invalid" or len(error["loc"]) == 1:
        return "The body should be a JSON object, sent with Content-Type: application/json."
    return f"{error['loc'][1]}: {error['msg']}."


def reply(value: Any) -> Response:
    """Strict JSON, without the framework's walk over every value."""
    return Response(json.dumps(value, allow_nan=False, separators=(",", ":")), media_type="application/json")


def page(static: Path) -> Response:
    return FileResponse(static / "index.html", media_type="text/html")
