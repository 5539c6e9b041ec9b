"""Reading and writing YAML, keeping what a plain loader throws away: line numbers, and scalars as they were typed."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from trainkit.base.encodings import encoding_of
from trainkit.base.errors import InputError, explain

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000  # counted with aliases expanded

KeyPath = tuple[str, ...]


class Unquoted(str):
    """A scalar typed without quotes. The key decides its type: `name: no` is a name, `compile: no` is false."""


@dataclass(frozen=True)
class Document:
    value: Any
    lines: dict[KeyPath, int]


class _Loader(yaml.SafeLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"more than {MAX_DEPTH} levels deep", problem_mark=self.get_mark())
        try:
            return super().compose_node(parent, index)
        finally:
            self.depth -= 1


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def choose_scalar_style(self) -> Any:
        """Unicode's own line breaks are read back as spaces, unless they are escaped in double quotes."""
        event: Any = self.event
        return '"' if re.search("[\x85\u2028\u2029]", event.value) else super().choose_scalar_style()


# YAML 1.1 reads 3e-4 as a string. People mean a number.
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )


def load_yaml(path: str | Path) -> dict[str, Any]:
    """A YAML file as a dict. `3e-4` is a number, and a key given twice is an error."""
    mapping: dict[str, Any] = typed(read_document(Path(path)).value)
    return mapping


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def typed(value: Any) -> Any:
    """Give unquoted scalars the types that YAML sees in them, for keys that have no schema."""
    if isinstance(value, dict):
        return {typed(key): typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    loader = _Loader("")
    tag = loader.resolve(yaml.ScalarNode, value, (True, False))
    if tag.endswith((":int", ":float", ":bool")):
        return loader.construct_object(yaml.ScalarNode(tag, value))
    return str(value)


def read_document(path: Path) -> Document:
    """Parse a file that holds one mapping."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path} is larger than a config may be ({MAX_BYTES:,} bytes). Is it the right file?")
        text = content.decode(encoding_of(content))
    except OSError as error:
        raise InputError(f"Cannot read {explain(error)}") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    document = parse(text, str(path))
    if document.value is None:
        return Document({}, {})
    if not isinstance(document.value, dict):
        raise InputError(f"{path} is not a config: it should hold `key: value` lines.")
    return document


def parse(text: str, origin: str) -> Document:
    try:
        root = yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        advice = "Indent with spaces, not tabs." if "\\t" in problem else "Check the indentation and the quotes."
        raise InputError(f"{origin}:{line}: invalid YAML ({problem}). {advice}") from None
    except yaml.YAMLError:
        raise InputError(f"{origin} holds control characters. Save it as plain UTF-8 text.") from None
    builder = _Builder(origin)
    return Document(None if root is None else builder.build(root, ()), builder.lines)


class _Builder:
    """Turns YAML nodes into dicts, lists and strings, noting the line of each key."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.lines: dict[KeyPath, int] = {}
        self.values = 0

    def build(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        self.values += 1
        if self.values > MAX_VALUES or depth > MAX_DEPTH:
            raise self._error(node, f"the file expands past {MAX_VALUES:,} values or {MAX_DEPTH} levels.")
        if node.tag not in _Loader.yaml_constructors and not node.tag.endswith((":merge", ":value")):
            raise self._error(node, f"the tag {node.tag} is not supported. Write plain values.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*path, str(index)), depth + 1) for index, item in enumerate(node.value)]
        if node.tag.endswith(":null"):
            return None
        return node.value if getattr(node, "style", None) else Unquoted(node.value)

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        seen: dict[str, int] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._error(key_node, "a key must be a plain word.")
            if key_node.tag.endswith(":merge"):  # `<<: *anchor`
                for source in value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                    if not isinstance(source, yaml.MappingNode):
                        raise self._error(source, "`<<` takes a block of keys.")
                    merged = self.build(source, path, depth) | merged
                continue
            key = key_node.value if key_node.style else Unquoted(key_node.value)
            if key in seen:
                name = ".".join((*path, key))
                raise self._error(key_node, f"{name} is given twice, here and on line {seen[key]}. Keep one.")
            seen[key] = self.lines[*path, key] = key_node.start_mark.line + 1
            own[key] = self.build(value_node, (*path, key), depth)
        return merged | own

    def _error(self, node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{self.origin}:{node.start_mark.line + 1}: {problem}")
