"""Who may use which routes of a head or a worker. The cluster's token opens all of them, and an API key only some.

The keys come from the environment, or from a file that may be edited while the server runs.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trainkit.base.console import say
from trainkit.base.errors import InputError, explain
from trainkit.serving import speech
from trainkit.serving.cluster import testmodel
from trainkit.serving.cluster.messages import TOKEN
from trainkit.serving.openai.errors import error_body
from trainkit.web.guard import Credential, Rules
from trainkit.web.secrets import new_secret, secret_file, where_kept

ApiKeys = Callable[[], list[str]]  # gives the keys that are valid now

API_KEYS = "TRAINKIT_API_KEYS"  # the environment variable
MAX_PROMPT = 4 << 20  # bytes of a request under /v1

# All that an API key opens. Any other route is closed to keys until it is listed here.
_KEY_ROUTES = (
    "/",
    "/static/[^/]+",
    "/summary",
    "/predict",
    "/v1/models(/.*)?",
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/v1/audio/transcriptions",
)

_API_KEY = Credential(
    "API key",
    "Open the whole address that the server printed, with its ?token= part, or send that part as the API key. "
    f"The user who started the server has its keys in {where_kept(API_KEYS)}.",
)
_CLUSTER_TOKEN = Credential(
    "cluster's token",
    f"It is in the command for workers that the head printed, and in {where_kept(TOKEN)}. "
    "Add ?token=TOKEN to the address, or send the header Authorization: Bearer TOKEN.",
)


def node_rules(token: str, api_keys: ApiKeys | None) -> Rules:
    """A node that serves no model has no API keys."""
    return Rules(
        token,
        api_keys=api_keys or list,
        is_open_to_keys=_is_open_to_keys,
        is_open_to_own_user=lambda path: not path.startswith("/api/"),
        credential=lambda path: _API_KEY if api_keys and _is_open_to_keys(path) else _CLUSTER_TOKEN,
        max_body=_max_body,
        error_body=error_body,
    )


def _is_open_to_keys(path: str) -> bool:
    return any(re.fullmatch(route, path) for route in _KEY_ROUTES)


def _max_body(path: str) -> int:
    if path == speech.ROUTE:
        return speech.MAX_UPLOAD
    return MAX_PROMPT if path.startswith("/v1/") else testmodel.MAX_BODY


def open_api_keys(token: str) -> tuple[ApiKeys, Path | None]:
    """The keys, of which there is at least one, and their file if they have one. `token` is the cluster's."""
    if listed := os.environ.get(API_KEYS, "").strip():
        keys = [key.strip() for key in listed.split(",") if key.strip()]
        if not keys:
            raise InputError(f"{API_KEYS} holds no key. List the keys with commas between them, or unset it.")
        _check_keys(keys, token, API_KEYS, "Put commas between the keys.")
        return lambda: keys, None
    try:
        path = secret_file(API_KEYS)
    except OSError as error:  # as in a container whose home folder is read-only
        say(f"note   The API key lasts until this server stops. To keep one, set {API_KEYS}. {explain(error)}")
        keys = [new_secret()]
        return lambda: keys, None
    with suppress(OSError):
        path.chmod(0o600)  # a file that was written by hand is readable by all
    keys = _read_keys(path)
    if not keys:
        raise InputError(f"{path} holds no key. Write one on each line, or delete the file to get a new key.")
    _check_keys(keys, token, str(path), "Put each key on its own line, and a # before a comment.")
    return lambda: _read_keys_or_none(path), path


def _read_keys(path: Path) -> list[str]:
    lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    keys = [re.sub(r"(^|\s)#.*", "", line).strip() for line in lines]
    return [key for key in keys if key]


def _read_keys_or_none(path: Path) -> list[str]:
    """Deleting the file withdraws every key."""
    try:
        return _read_keys(path)
    except OSError:
        return []


def _check_keys(keys: list[str], token: str, source: str, format_advice: str) -> None:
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
