"""Who may use which routes of a head or a worker. The cluster's token opens all of them."""

import re

from trainkit.serving import speech as transcriptions
from trainkit.serving.api_keys import API_KEYS, ApiKeys
from trainkit.serving.cluster import testmodel
from trainkit.serving.cluster.messages import TOKEN
from trainkit.serving.openai.completion_response import error_body
from trainkit.web.guard import Credential, Rules
from trainkit.web.secrets import where_kept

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
    return MAX_PROMPT if path.startswith("/v1/") and path != transcriptions.ROUTE else testmodel.MAX_BODY
