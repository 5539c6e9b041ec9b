"""How two resolved configs differ."""

from collections.abc import Mapping, Sequence
from typing import Any


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as dotted ones."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return flat


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """For each dotted key that differs, its old and its new value."""
    before = flatten(old)
    after = flatten(new)
    return {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}


def overridden(overrides: Sequence[str] | Mapping[str, Any], resolved: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that overrides named, with their resolved values."""
    names = (
        flatten(overrides) if isinstance(overrides, Mapping) else [text.partition("=")[0].strip() for text in overrides]
    )
    values = flatten(resolved)
    return {name: values.get(name, resolved.get(name)) for name in names}


def value_at(config: Mapping[str, Any], key: str) -> Any:
    """The value or the block that a dotted key names, or None."""
    value: Any = config
    for name in key.split("."):
        value = value.get(name) if isinstance(value, Mapping) else None
    return value
