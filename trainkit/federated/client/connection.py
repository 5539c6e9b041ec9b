"""The HTTP client of a coordinator. It does not import torch."""

import time
from contextlib import suppress
from typing import Any, Self
from urllib.parse import parse_qs, quote, urlsplit

import httpx

from trainkit.base.console import printable, say
from trainkit.base.errors import TrainkitError
from trainkit.federated.protocol.wire import Refusal
from trainkit.web.address import checked_url, is_loopback

MAX_RETRY_DELAY = 10.0  # seconds between tries


class Client:
    """`link` is a coordinator's address or an invite link. A failed request is retried for `patience` seconds."""

    def __init__(self, link: str, patience: float = 0) -> None:
        parts = urlsplit(checked_url(link if "://" in link else f"http://{link}", "The coordinator's address"))
        query = {name: values[0] for name, values in parse_qs(parts.query).items()}
        self.url = parts._replace(query="", fragment="").geturl().rstrip("/")
        self.patience = patience
        self.invite = query.get("invite")
        self.job = query.get("job")
        self._http = httpx.Client(timeout=httpx.Timeout(300, connect=10))

    @property
    def is_plain_http(self) -> bool:
        """Whether its requests cross a network unencrypted."""
        parts = urlsplit(self.url)
        return parts.scheme == "http" and not is_loopback(parts.hostname or "")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def json(self, method: str, *path: object, **options: Any) -> Any:
        try:
            return self.request(method, *path, **options).json()
        except ValueError:
            raise TrainkitError(f"What answers at {self.url} is not a trainkit coordinator.") from None

    def request(
        self, method: str, *path: object, headers: dict[str, str] | None = None, **options: Any
    ) -> httpx.Response:
        """Every request of the protocol is idempotent, so retrying is safe. A 4xx raises `Refusal`."""
        url = self._url_of(path)
        headers = (headers or {}) | self._invite_header
        start = time.monotonic()
        wait = 0.2
        has_failed = False
        while True:
            try:
                response = self._http.request(method, url, headers=headers, **options)
                if response.status_code < 500 and response.status_code != 429:
                    break
                cause = _detail(response)
            except httpx.TransportError as error:
                cause = str(error) or type(error).__name__
            if time.monotonic() - start + wait > self.patience:
                raise TrainkitError(
                    f"The request to the coordinator at {self.url} failed ({cause}). "
                    "Is `trainkit serve coordinator` running?"
                )
            if not has_failed:
                say(f"The request to the coordinator failed ({cause}). Retrying.")
            time.sleep(wait)
            wait = min(1.5 * wait, MAX_RETRY_DELAY)
            has_failed = True
        if has_failed:
            say("The coordinator answers again.")
        if not response.is_success:
            raise Refusal(response.status_code, _detail(response))
        return response

    def notify(self, *path: object, json: object) -> None:
        """POST once, and ignore the outcome. It may be called from another thread."""
        with suppress(httpx.HTTPError):
            self._http.post(self._url_of(path), headers=self._invite_header, json=json, timeout=5)

    @property
    def _invite_header(self) -> dict[str, str]:
        return {"x-invite": quote(self.invite)} if self.invite else {}

    def _url_of(self, path: tuple[object, ...]) -> str:
        return "/".join([self.url, *(quote(str(part), safe="") for part in path)])


def _detail(response: httpx.Response) -> str:
    try:
        return printable(response.json()["detail"])
    except (ValueError, KeyError, TypeError):
        return f"{response.status_code} {response.reason_phrase}"
