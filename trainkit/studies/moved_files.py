"""A config's paths are absolute, so on another machine the same experiment may have other ones."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from trainkit.config.changes import flatten
from trainkit.config.load import DATA_PLACES

# A run has the hashes of the files under these keys, and of its code. Test data changes no weight.
MOVABLE = [*(f"data.{key}" for key in DATA_PLACES), "model.pretrained"]


def without_folders(config: Mapping[str, Any]) -> dict[str, Any]:
    """Its dotted keys, with only the file's name in each path to data, code or a pretrained model."""
    return {key: _names(value) if _is_hashed(key, value) else value for key, value in flatten(config).items()}


def code_folders(config: Mapping[str, Any]) -> set[Path]:
    """Those of the files of the user's code that a config names."""
    named = (value for key, value in flatten(config).items() if _is_code(key, value))
    specs = (spec for value in named for spec in (value if isinstance(value, list) else [value]))
    return {Path(str(spec).rpartition(":")[0]).parent for spec in specs if ".py:" in str(spec)}


def _is_hashed(key: str, value: Any) -> bool:
    return key in MOVABLE or _is_code(key, value)


def _is_code(key: str, value: Any) -> bool:
    """What is passed to the user's code may be any text."""
    return ".py:" in str(value) and not any(name.endswith("args") for name in key.split("."))


def _names(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_names, value))
    paths = (PurePosixPath(value), PureWindowsPath(value)) if isinstance(value, str) else ()
    return next((path.name for path in paths if path.is_absolute()), value)
