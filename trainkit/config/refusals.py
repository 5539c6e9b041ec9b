"""Messages for a config that fails validation: the file and line, the key, the cause and the fix."""

from typing import Any

from pydantic import ValidationError

from trainkit.base.errors import suggestion
from trainkit.config.model import Lora, RopeScaling
from trainkit.config.schema import SECTIONS, Config, all_keys
from trainkit.config.section import Conflict, Section
from trainkit.config.yaml_text import KeyPath

MAX_SHOWN = 10
_NESTED_SECTIONS: dict[KeyPath, type[Section]] = {("model", "lora"): Lora, ("model", "rope_scaling"): RopeScaling}

_MESSAGES = {
    "int_parsing": "should be a whole number",
    "int_from_float": "should be a whole number",
    "int_type": "should be a whole number",
    "float_parsing": "should be a number",
    "float_type": "should be a number",
    "bool_parsing": "should be true or false",
    "bool_type": "should be true or false",
    "string_type": "should be one word or phrase",
    "model_type": "should be a block of keys, indented under it",
    "dict_type": "should be a block of keys, indented under it",
    "missing": "needs more values",
}


def describe(error: ValidationError, values: dict[KeyPath, Any], places: dict[KeyPath, str]) -> str:
    """One line for each key that was refused."""
    problems: dict[KeyPath, str] = {}
    for item in error.errors():
        parts = [str(part) for part in item["loc"]]
        depth = 3 if tuple(parts[:2]) in _NESTED_SECTIONS else 2 if parts and parts[0] in SECTIONS else 1
        path = tuple(".".join(parts[:depth]).split("."))
        cause = item.get("ctx", {}).get("error")
        if isinstance(cause, Conflict):
            path = tuple(".".join([*parts, cause.key]).split("."))
            problem = f"{'.'.join(path)} {cause}"
        elif item["type"] == "extra_forbidden":
            problem = f"unknown key {'.'.join(path)}.{_nearest_key(path)}"
        elif item["type"] == "missing" and depth == 3:
            problem = f"{'.'.join(path)} is needed."
        else:
            wanted = str(cause or _MESSAGES.get(item["type"], item["msg"].replace("Input ", "").replace("String ", "")))
            value = values.get(path, item["input"])
            if path == ("train", "keep"):
                wanted = "should be a whole number from 1, or all"
            problem = f"{'.'.join(path)} {wanted[0].lower()}{wanted[1:]}, not {str(value)[:80]!r}."
        problems.setdefault(path, f"{_place(path, places)}: {problem}")
    return "\n".join(list(problems.values())[:MAX_SHOWN])


def _place(path: KeyPath, places: dict[KeyPath, str]) -> str:
    """Where the key was set or, for a default that conflicts with another key, the latest place in its block."""
    in_block = [place for other, place in places.items() if other[0] == path[0]]
    return places.get(path) or (in_block[-1] if in_block else "config")


def _nearest_key(path: KeyPath) -> str:
    if inner := _NESTED_SECTIONS.get(path[:2]):
        return suggestion(path[-1], inner.model_fields) or f" The keys here are {', '.join(inner.model_fields)}."
    in_another_block = [key for key in all_keys() if key.rpartition(".")[2] == path[-1]]
    if in_another_block:
        return f" Did you mean {' or '.join(in_another_block)}?"
    in_block = path[0] in SECTIONS and len(path) > 1
    siblings = list((SECTIONS[path[0]] if in_block else Config).model_fields)
    nearest = suggestion(path[-1], siblings)
    if nearest and in_block:
        return nearest.replace("mean ", f"mean {path[0]}.")
    everywhere = "" if in_block else suggestion(".".join(path), all_keys())
    return nearest or everywhere or f" The keys here are {', '.join(siblings)}."
