"""A config's paths are absolute, so on another machine the same experiment may have other ones."""

from collections.abc import Mapping
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from trainkit.config.changes import flatten
from trainkit.config.load import DATA_PLACES

# A run has the hashes of the files under these keys, and of its code. Test data changes no weight.
MOVABLE = [*(f"data.{key}" for key in DATA_PLACES), "model.pretrained"]


def without_folders(config: Mapping[str, Any]) -> dict[str, Any]:
    """Its dotted keys, with only the file's name in each path to data, code or a pretrained model."""
    return {key: _names(value) if _is_hashed(key, value) else value for key, value in flatten(config).items()}


def _is_hashed(key: str, value: Any) -> bool:
    is_code = ".py:" in str(value) and "args" not in key.split(".")
    return is_code or any(f"{key}.".startswith(f"{movable}.") for movable in MOVABLE)


def _names(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_names, value))
    if isinstance(value, dict):
        return {key: _names(inner) for key, inner in value.items()}
    paths = (PurePosixPath(value), PureWindowsPath(value)) if isinstance(value, str) else ()
    return next((path.name for path in paths if path.is_absolute()), value)
