"""Talking to a coordinator. No torch."""

import time
from contextlib import suppress
from typing import Any, Self
from urllib.parse import parse_qs, quote, urlsplit

import httpx

from trainkit.base.console import printable, say
from trainkit.base.errors import TrainkitError
from trainkit.federated.wire import Refusal
from trainkit.web.address import checked_url

LONGEST_WAIT = 10.0  # seconds between tries


class Client:
    """`link` is a coordinator's address or an invite link. A request that fails is repeated for `patience` seconds."""

    def __init__(self, link: str, patience: float = 0) -> None:
        parts = urlsplit(checked_url(link if "://" in link else f"http://{link}", "The coordinator's address"))
        query = {name: values[0] for name, values in parse_qs(parts.query).items()}
        self.url, self.patience = parts._replace(query="", fragment="").geturl().rstrip("/"), patience
        self.invite, self.job = query.get("invite"), query.get("job")
        self._http = httpx.Client(timeout=httpx.Timeout(300, connect=10))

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
        """Every request of the protocol may be repeated, so a lost reply does no harm. A 4xx raises `Refusal`."""
        url, headers = self._url_of(path), (headers or {}) | self._invite_header
        start, wait, is_lost = time.monotonic(), 0.2, False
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
                    f"No success from the coordinator at {self.url} ({cause}). Is `trainkit serve coordinator` running?"
                )
            if not is_lost:
                say(f"No success from the coordinator ({cause}). Trying again until there is.")
            time.sleep(wait)
            wait, is_lost = min(1.5 * wait, LONGEST_WAIT), True
        if is_lost:
            say("The coordinator answers.")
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
