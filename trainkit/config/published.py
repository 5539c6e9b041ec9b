"""A config as others may see it, in a model card or a tracker: with no path, address, note or password."""

import re
from pathlib import PureWindowsPath
from typing import Any

from trainkit.base.credentials import masked_value
from trainkit.config.train import TRACKER_KEYS


def published(config: dict[str, Any]) -> Any:
    kept = {key: masked_value(key, value) for key, value in config.items() if key not in ("mirror", "notes", "device")}
    if "train" in kept:
        kept["train"] = {key: value for key, value in kept["train"].items() if key not in TRACKER_KEYS}
    return without_paths(kept)


def without_paths(value: Any) -> Any:
    """Reduce every absolute path or URL, at any depth, to its file name."""
    if isinstance(value, dict):
        return {without_paths(key): without_paths(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(without_paths, value))
    if isinstance(value, str) and re.match(r"[/\\]|~\w*[/\\]|[A-Za-z]:[/\\]|[\w+.-]+://", value):
        place = re.split(r"\?|#(?=sha256=|md5=)", value, flags=re.IGNORECASE)[0].rpartition("@")[2]
        return PureWindowsPath(place).name  # it knows both kinds of slash
    return value
