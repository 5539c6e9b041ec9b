"""What the schema is built from: the types of values, and a block of keys that may depend on its `kind`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

from trainkit.config.yaml_text import typed


def _whole_number(value: Any) -> Any:
    """Accept scientific notation for a count, as in `steps: 1e4`."""
    return float(value) if isinstance(value, str) and re.fullmatch(r"\d+\.?\d*[eE]\+?\d\d?", value) else value


def as_list(value: Any) -> Any:
    """Accept `a,b` or a single value where a list is expected."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int) else value


def _is_a_hash(value: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", value):
        raise ValueError("should be 64 hexadecimal digits")
    return value.lower()


# With `lt`, because an `le` here would override a key's own `le`.
Count = Annotated[int, Field(ge=1, lt=10**12), BeforeValidator(_whole_number)]
CountOrZero = Annotated[int, Field(ge=0, lt=10**12), BeforeValidator(_whole_number)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Location = Annotated[str, Field(min_length=1)]  # a file, a folder, a glob or a URL
Sha256 = Annotated[str, AfterValidator(_is_a_hash)]
Names = Annotated[list[str], BeforeValidator(as_list, json_schema_input_type=list[str] | str)]
Widths = Annotated[list[Annotated[int, Field(ge=1, le=2**14)]], Field(max_length=64), BeforeValidator(as_list)]
Arguments = Annotated[dict[str, JsonValue], BeforeValidator(typed)]

Kinds = Mapping[str, Mapping[str, Any]]
OWN = "your own"  # the kind of every model or optimizer that is named as file.py:name


@dataclass(frozen=True)
class Fixed:
    """Marks a key, or a whole block, that cannot change once a run has started."""

    reason: str | None  # None: this key may change, although its block is fixed


MAY_CHANGE = Fixed(None)


class Sent(Enum):
    """Marks a key, or a whole block, that a job's coordinator sends out. All others stay on its machine."""

    TO_ALL = auto()
    TO_SITES = auto()  # which read files of their own


def names_code(value: str) -> bool:
    """Whether a value is `file.py:name` or `package.module:name`."""
    return bool(re.fullmatch(r"(.+\.py|[\w.]+):[^\W\d]\w*", value))


def family(kind: str) -> str:
    return OWN if names_code(kind) else kind


def own_code(value: str | None) -> str | None:
    if value is not None and not names_code(value):
        raise ValueError("should be file.py:Name or package.module:Name")
    return value


def key(default: Any, meaning: str, **limits: Any) -> Any:
    return Field(default, description=meaning, **limits)


def derived(meaning: str, **limits: Any) -> Any:
    """A key whose default depends on other keys or on the data, and whose type is the one that it has once resolved.

    It holds None until validation or `Config.resolved` sets it, and stays so in a block whose `kind` has no such key.
    """
    return Field(None, description=meaning, json_schema_extra=_allow_null, **limits)


def _allow_null(schema: dict[str, Any]) -> None:
    """In a file, null asks for a key's default."""
    constraints = {name: schema.pop(name) for name in list(schema) if name not in ("default", "description", "title")}
    schema["anyOf"] = [constraints, {"type": "null"}]


class Conflict(ValueError):
    """Keys that are each valid but do not fit together. `key` is the one that the error names."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True)

    # For each `kind`: the keys that not every kind has, with their defaults.
    KINDS: ClassVar[Kinds] = {}

    @classmethod
    def keys_of_other_kinds(cls, kind: str) -> set[str]:
        """The keys that only other kinds have."""
        return {name for keys in cls.KINDS.values() for name in keys} - set(cls.KINDS.get(family(kind), ()))

    def to_dict(self) -> dict[str, Any]:
        """The keys that apply, as plain values."""
        return self.model_dump(
            mode="json", exclude_none=True, exclude=self.keys_of_other_kinds(getattr(self, "kind", ""))
        )

    def fill_in(self, kind: str) -> None:
        for name in sorted(self.keys_of_other_kinds(kind)):
            if name in self.model_fields_set:
                owners = " or ".join(other for other, keys in self.KINDS.items() if name in keys)
                advice = ", or pass it under `args`" if names_code(kind) else ""
                raise Conflict(name, f"belongs to kind {owners}, not to {kind}. Remove it{advice}.")
        for name, default in self.KINDS[family(kind)].items():
            if getattr(self, name) is None:
                setattr(self, name, default)
