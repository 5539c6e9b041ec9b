"""Fetching a URL whose content is pinned by a hash."""

import hashlib
import re
import time
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from trainkit.base import units
from trainkit.base.console import Progress, say
from trainkit.base.credentials import masked_urls
from trainkit.base.errors import InputError, TrainkitError
from trainkit.data.io.cache import cached

RETRY_DELAYS = (0.5, 1.0, 2.0)  # seconds
TIMEOUT = 20.0  # seconds without data


def download(location: str, key: str, sha256: str | None) -> Path:
    """The local copy of a URL. The hash is `sha256`, or ends the URL as `#sha256=...` or `#md5=...`."""
    url, _, fragment = location.partition("#")
    if not url.lower().startswith(("http://", "https://")):
        raise InputError(f"data.{key} is {url}, but only http, https and hf://datasets addresses can be downloaded.")
    pin = re.fullmatch(r"(sha256|md5)=([0-9a-f]{32,64})", f"sha256={sha256}" if sha256 else fragment.lower())
    if pin is None:
        where = "Set data.sha256" if key == "path" else "End it with #sha256=HASH"
        raise InputError(f"data.{key} is a URL, so its content must be pinned. {where}, or give a local file.")
    name = re.sub(r"[^\w.-]", "_", unquote(urlsplit(url).path).rpartition("/")[2]).strip(".")[-100:] or "download"

    def build(folder: Path) -> dict[str, Any]:
        _fetch_with_retries(url, folder / name, key)
        with (folder / name).open("rb") as file:
            found = hashlib.file_digest(file, lambda: hashlib.new(pin[1], usedforsecurity=False)).hexdigest()
        if found != pin[2]:
            raise InputError(
                f"{url} has the {pin[1]} {found}, not {pin[2]}. The file has changed, or the network answered with "
                f"another page. Check the address and the hash, or give a local file: data.{key}=FILE"
            )
        return {"name": name}

    folder, facts = cached("downloads", pin[0], build, is_private=masked_urls(url) != url)
    return folder / str(facts["name"])


def _fetch_with_retries(url: str, target: Path, key: str) -> None:
    import httpx

    for delay in (*RETRY_DELAYS, None):
        try:
            return _fetch(url, target)
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            cause, is_transient = (
                f"the server answered {status} {error.response.reason_phrase}",
                status in (408, 429) or status >= 500,
            )
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause, is_transient = str(error) or type(error).__name__, isinstance(error, httpx.TransportError)
        if delay is None or not is_transient:
            break
        say(f"The download failed ({cause}). Trying again in {delay:g} s.")
        time.sleep(delay)
    raise TrainkitError(
        f"Cannot download {url}: {cause}.\n"
        f"With no network, fetch the file elsewhere and add this to the command: data.{key}=PATH/TO/{target.name}"
    )


def _fetch(url: str, target: Path) -> None:
    import httpx

    headers = {"Accept-Encoding": "identity"}  # the hash is of the file as it is stored
    with httpx.stream("GET", url, headers=headers, timeout=TIMEOUT, follow_redirects=True) as response:
        response.raise_for_status()
        length = response.headers.get("Content-Length", "")
        total = int(length) if length.isdecimal() else None
        say(f"Downloading {masked_urls(url)}" + (f" ({units.size(total)})" if total else ""))
        with target.open("wb") as file, Progress("download", total, unit=units.size) as progress:
            for chunk in response.iter_raw():
                progress.advance(file.write(chunk))
