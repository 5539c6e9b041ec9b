"""A model server's API keys: from the environment, or from a file that may be edited while the server runs."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trainkit.base.console import say
from trainkit.base.errors import InputError, explain
from trainkit.serving.cluster.messages import TOKEN
from trainkit.web.secrets import new_secret, secret_file

API_KEYS = "TRAINKIT_API_KEYS"  # the environment variable

ApiKeys = Callable[[], list[str]]  # gives the keys that are valid now


def open_api_keys(token: str) -> tuple[ApiKeys, Path | None]:
    """The keys, of which there is at least one, and their file if they have one. `token` is the cluster's."""
    if listed := os.environ.get(API_KEYS, "").strip():
        keys = [key.strip() for key in listed.split(",") if key.strip()]
        if not keys:
            raise InputError(f"{API_KEYS} holds no key. List the keys with commas between them, or unset it.")
        _check(keys, token, API_KEYS, "Put commas between the keys.")
        return lambda: keys, None
    try:
        path = secret_file(API_KEYS)
    except OSError as error:  # as in a container whose home folder is read-only
        say(f"note   The API key lasts until this server stops. To keep one, set {API_KEYS}. {explain(error)}")
        keys = [new_secret()]
        return lambda: keys, None
    with suppress(OSError):
        path.chmod(0o600)  # a file that was written by hand is readable by all
    if not (keys := _read(path)):
        raise InputError(f"{path} holds no key. Write one on each line, or delete the file to get a new key.")
    _check(keys, token, str(path), "Put each key on its own line, and a # before a comment.")
    return lambda: _read_or_none(path), path


def _read(path: Path) -> list[str]:
    lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    keys = [re.sub(r"(^|\s)#.*", "", line).strip() for line in lines]
    return [key for key in keys if key]


def _read_or_none(path: Path) -> list[str]:
    """Deleting the file withdraws every key."""
    try:
        return _read(path)
    except OSError:
        return []


def _check(keys: list[str], token: str, source: str, format_advice: str) -> None:
    for number, key in enumerate(keys, start=1):
        if key == token:
            raise InputError(
                f"Key {number} in {source} is the cluster's token ({TOKEN}), so its holder could join as a worker. "
                "Use another key."
            )
        if "," in key or not re.fullmatch(r"[!-~]+", key):
            raise InputError(
                f"Key {number} in {source} has a space, a comma or a character that is not ASCII. {format_advice}"
            )
