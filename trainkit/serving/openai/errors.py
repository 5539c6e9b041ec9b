"""Errors in the shape that the OpenAI API gives them."""

from typing import Any

from starlette.responses import JSONResponse, Response

from trainkit.base.errors import InputError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class RequestError(InputError):
    def __init__(self, text: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(text)
        self.param = param
        self.code = code
        self.status = status


def error_body(status: int, text: str, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    code = code or ("invalid_api_key" if status == 401 else None)
    return {"error": {"message": text, "type": kind, "param": param, "code": code}}


def error_response(error: RequestError) -> Response:
    text = str(error).encode(errors="replace").decode()  # it may quote a lone surrogate from the request
    headers = {"retry-after": "1"} if error.status in (429, 503) else None
    return JSONResponse(error_body(error.status, text, error.param, error.code), error.status, headers)
