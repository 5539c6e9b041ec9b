"""Masking passwords and keys in what is stored or published: URLs, command lines and config values."""

import re
from collections.abc import Sequence
from typing import Any

MASK = "***"
# The patterns are compiled on first use, because every command imports this module.
_URL = r"([A-Za-z][\w+.-]{0,30})://([^\s/?#]*@)?((?:(?!,\w+://)[^\s\"'<>])*)"  # scheme, login, the rest
_PARAMETER = r"([?&][\w.-]+)=[^&#]+"
_SURELY_SECRET = (
    r"(^|_)(password|passwd|passphrase|secret|credentials?|apikey|authorization"
    r"|(api|access|secret|private|auth|bearer|admin|hf|hub|wandb|github)_(key|token))$"
)
_MAYBE_SECRET = r"(^|_)(key|token|auth|sig|signature|pwd)$"  # but also pad_token and sort_key


def masked_urls(text: str) -> str:
    """Each URL in the text loses its login, and has parameters such as `token` and `X-Amz-Signature` masked."""
    return re.sub(_URL, _masked_url, text)


def masked_arguments(arguments: Sequence[str]) -> list[str]:
    """A command line with its URLs masked, and the values in `--api-key VALUE` and `api_key=VALUE`."""
    masked = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        name, equals, _ = argument.partition("=")
        is_option_value = before.startswith("-") and "=" not in before and not argument.startswith("--")
        if is_option_value and _may_name_secret(before):
            masked.append(MASK)
        elif equals and "://" not in name and _may_name_secret(name):
            masked.append(f"{name}={MASK}")
        else:
            masked.append(masked_urls(argument))
    return masked


def masked_value(name: str, value: Any) -> Any:
    """A config key's value, with the URLs and the secret keys in it masked at any depth."""
    if isinstance(value, dict):
        return {key: masked_value(str(key), inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [masked_value(name, inner) for inner in value]
    if not isinstance(value, str):
        return value
    return MASK if _is_secret(name, value) else masked_urls(value)


def _is_secret(name: str, value: str) -> bool:
    """Whether a config key holds a secret. If its name leaves that open, the value has to look random."""
    looks_random = re.fullmatch(r"(?=.*\d)[\w.+/=-]{16,}", value)
    return _may_name_secret(name) if looks_random else bool(re.search(_SURELY_SECRET, _snake_case(name)))


def _masked_url(url: re.Match[str]) -> str:
    scheme, login, rest = url.groups("")
    if ":" in login or scheme.lower() in ("http", "https"):  # over HTTP, a user name alone is often a token
        login = ""
    rest = re.sub(_PARAMETER, lambda found: f"{found[1]}={MASK}" if _may_name_secret(found[1]) else found[0], rest)
    return f"{scheme}://{login}{rest}"


def _may_name_secret(name: str) -> bool:
    words = _snake_case(name)
    return bool(re.search(_SURELY_SECRET, words) or re.search(_MAYBE_SECRET, words))


def _snake_case(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
