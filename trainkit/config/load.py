"""From a file, the files it extends and KEY=VALUE overrides to one checked `Config`."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from pydantic import ValidationError

from trainkit.base.credentials import masked_urls
from trainkit.base.errors import InputError, suggestion
from trainkit.config.model import PARTS
from trainkit.config.refusals import describe
from trainkit.config.schema import SECTIONS, Config
from trainkit.config.section import as_list
from trainkit.config.yaml_text import KeyPath, Unquoted, parse, read_document

MAX_EXTENDS = 16
DATA_PLACES = [f"{split}{key}" for split in ("", "val_", "test_") for key in ("path", "labels")]
PATH_KEYS = [("mirror",), *(("data", key) for key in (*DATA_PLACES, "chat_template"))]
CODE_KEYS = [("task",), ("model", "kind"), ("train", "score"), ("train", "reward"), ("optim", "kind")]
# Each of these has its arguments beside it, as model.mlp has model.mlp_args.
_ARGUMENTS_OF = {
    key: (key[0], f"{key[1]}_args") for key in [("optim", "schedule"), *(("model", part) for part in PARTS)]
}
CODE_KEYS += _ARGUMENTS_OF
_NULLS = ("", "null", "~")
_JOB = ("federated",)
_PRETRAINED = ("model", "pretrained")
_TEST_PATH = ("data", "test_path")
_SITE_PATHS = ("federated", "site_paths")
# Keys with keys under them.
BLOCK_KEYS = [("args",), ("model", "args"), ("model", "lora"), ("model", "rope_scaling"), ("federated", "privacy")]
BLOCK_KEYS += [("optim", "args"), *_ARGUMENTS_OF.values()]

# Setting the first key drops the others, if an earlier layer set them: they belonged to its old value.
_DROPS: dict[KeyPath, list[KeyPath]] = {
    ("data", "path"): [("data", "sha256"), ("data", "labels")],
    ("data", "val_path"): [("data", "val_labels")],
    ("data", "test_path"): [("data", "test_labels")],
    ("data", "tokenizer"): [("data", "vocab_size")],
    ("data", "val_fraction"): [("data", "val_size")],
    ("federated", "compress"): [("federated", "density")],
    _PRETRAINED: [("model", "revision")],
    ("train", "steps"): [("train", "epochs"), ("federated", "rounds")],
    ("train", "epochs"): [("train", "steps"), ("federated", "rounds")],
    **{key: [arguments] for key, arguments in _ARGUMENTS_OF.items()},
}

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]


@dataclass
class _Layer:
    """The keys from one file, or from the overrides, as flat paths: ("optim", "lr")."""

    folder: Path  # what its paths are relative to
    values: dict[KeyPath, Any] = field(default_factory=dict)
    places: dict[KeyPath, str] = field(default_factory=dict)
    file: Path | None = None

    def set(self, path: KeyPath, value: Any, place: str) -> None:
        self.values[path] = value
        self.places[path] = place


def load_config(source: ConfigSource, overrides: Overrides = (), folder: Path | None = None) -> Config:
    """Read a YAML file, or take a dict whose paths are relative to `folder`; apply the overrides; check the result."""
    if isinstance(source, Mapping):
        layers = [_layer_from(source, (folder or Path()).absolute(), "config", {})]
    else:
        path = Path(source).expanduser()
        layers = [_layer_from({"name": path.stem}, Path.cwd(), str(path), {}), *_file_layers(path, [])]
    merged = _Layer(Path.cwd())
    for layer in [*layers, _override_layer(overrides)]:
        _apply(layer, merged)
    try:
        return Config.model_validate(_nest(merged.values))
    except ValidationError as error:
        raise InputError(describe(error, merged.values, merged.places)) from None


def config_files(source: ConfigSource) -> list[Path]:
    """A config's file, and those that it extends."""
    layers = [] if isinstance(source, Mapping) else _file_layers(Path(source).expanduser(), [])
    return [layer.file for layer in layers if layer.file]


def is_url(location: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", location))


def absolute(location: str, folder: Path) -> str:
    """A user's path as it will be stored: it means the same file from any working folder."""
    is_rooted = PureWindowsPath(location).is_absolute() or PurePosixPath(location).is_absolute()
    is_of_another_system = is_rooted and not Path(location).is_absolute()  # in a run that has been moved
    return (
        location if is_url(location) or is_of_another_system else os.path.normpath(folder / Path(location).expanduser())
    )


def _file_layers(path: Path, children: list[Path]) -> list[_Layer]:
    if not path.exists():
        nearby = [str(other) for folder in (path.parent, Path("configs")) for other in folder.glob("*.y*ml")]
        advice = suggestion(str(path), nearby) or " `trainkit init` writes example configs to start from."
        raise InputError(
            f"{children[-1]} extends {path}, which is not there." if children else f"There is no config {path}.{advice}"
        )
    if path.resolve() in map(Path.resolve, children) or len(children) > MAX_EXTENDS:
        chain = " -> ".join(map(str, [*children, path]))
        raise InputError(f"`extends` forms a circle, or is more than {MAX_EXTENDS} files deep: {chain}")
    document = read_document(path)
    parent = document.value.pop("extends", None)
    layer = _layer_from(document.value, path.resolve().parent, str(path), document.lines)
    layer.file = path.resolve()
    if parent is None:
        return [layer]
    if not isinstance(parent, str):
        raise InputError(f"{path}:{document.lines['extends',]}: extends should name one file.")
    inherited = _file_layers(path.parent / Path(parent).expanduser(), [*children, path])
    for ancestor in inherited:
        ancestor.values.pop(("name",), None)  # a variant is named after its own file
    return [*inherited, layer]


def _layer_from(mapping: Mapping[str, Any], folder: Path, origin: str, lines: dict[KeyPath, int]) -> _Layer:
    layer = _Layer(folder)
    for written, value in _leaves(mapping, ()):
        path = tuple(".".join(written).split("."))  # `optim.lr: 0.1` means the same as in a block
        place = f"{origin}:{lines[written]}" if written in lines else origin
        if path in layer.values:
            raise InputError(f"{place}: {'.'.join(path)} is given twice, here and at {layer.places[path]}. Keep one.")
        layer.set(path, value, place)
    return layer


def _leaves(mapping: Mapping[str, Any], prefix: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    for name, value in mapping.items():
        path = (*prefix, str(name))
        if path == _JOB and (value in (None, {}) or str(value).lower() in ("true", "false")):
            yield path, None if str(value).lower() == "false" else {}  # even an empty block makes a job
        elif isinstance(value, Mapping) and (".".join(path) in SECTIONS or (value and _block_of(path))):
            yield from _leaves(value, path)
        elif value is not None or ".".join(path) not in SECTIONS:  # a block with nothing under it changes nothing
            yield path, value


def _block_of(path: KeyPath) -> KeyPath | None:
    """The entry of BLOCK_KEYS that equals or contains a path."""
    path = tuple(".".join(path).split("."))
    return next((prefix for prefix in BLOCK_KEYS if path[: len(prefix)] == prefix), None)


def _override_layer(overrides: Overrides) -> _Layer:
    if isinstance(overrides, Mapping):
        return _layer_from(overrides, Path.cwd(), "overrides", {})
    layer = _Layer(Path.cwd())
    for override in overrides:
        name, equals, text = (part.strip() for part in override.partition("="))
        if not equals or not name:
            raise InputError(f"{override!r} is not an override. Write KEY=VALUE, as in optim.lr=3e-4.")
        text = "false" if (name,) == _JOB and text in _NULLS else text
        single = _layer_from(
            {name: _override_value(text, override)}, layer.folder, f"override {masked_urls(override)}", {}
        )
        layer.values |= single.values
        layer.places |= single.places
    return layer


def _override_value(text: str, override: str) -> Any:
    """Lists, blocks and quoted strings are YAML. Anything else is taken as typed, `#` and `:` included."""
    if text in _NULLS:
        return None
    if (text[0], text[-1]) in [("[", "]"), ("{", "}"), ('"', '"'), ("'", "'")]:
        return parse(text, f"override {masked_urls(override)}").value
    return Unquoted(text)


def _apply(layer: _Layer, merged: _Layer) -> None:
    values = {path: _with_absolute_path(path, value, layer.folder) for path, value in layer.values.items()}
    for path, value in values.items():
        if path not in merged.values or value != merged.values[path]:
            stale = [path, *_belonging_to_old_value(path, value)]
            if path == ("data", "path") and all(is_url(str(merged.values.get(key))) for key in (path, _TEST_PATH)):
                stale += [_TEST_PATH, *_DROPS[_TEST_PATH]]  # the test set of a published data set
            merged.values = {
                key: kept for key, kept in merged.values.items() if not any(key[: len(s)] == s for s in stale)
            }
    for path, value in values.items():
        merged.set(path, value, layer.places[path])


def _belonging_to_old_value(path: KeyPath, value: Any) -> list[KeyPath]:
    if path[0] in SECTIONS and path[1:] == ("kind",):
        others = SECTIONS[path[0]].keys_of_other_kinds(str(value)) | ({"args"} if path[0] == "optim" else set())
        return [(path[0], name) for name in others]
    if path == ("data", "path") and not (isinstance(value, list) and len(value) > 1):
        return [*_DROPS[path], ("data", "weights"), ("data", "names")]
    return _DROPS.get(path, [])


def _with_absolute_path(path: KeyPath, value: Any, folder: Path) -> Any:
    if path == _SITE_PATHS and isinstance(places := as_list(value), list):
        return [_with_absolute_path(("data", "path"), place, folder) for place in places]
    if path[0] == "train" and path in CODE_KEYS and isinstance(names := as_list(value), list):
        return [_with_absolute_path(("task",), name, folder) for name in names]
    if path in PATH_KEYS and isinstance(value, list):
        return [_with_absolute_path(path, place, folder) for place in value]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value:
        return value
    if "\0" in value:
        raise InputError(f"{'.'.join(path)} holds a NUL character. Remove it.")
    if path in CODE_KEYS and ".py:" in value:
        file, _, name = value.rpartition(":")
        return f"{absolute(file, folder)}:{name}"
    is_tokenizer_file = path == ("data", "tokenizer") and (
        value.endswith(".json") or (folder / value / "tokenizer.json").is_file()
    )
    is_model_folder = path == _PRETRAINED and (value.startswith((".", "~")) or os.path.exists(folder / value))  # noqa: PTH110
    return absolute(value, folder) if path in PATH_KEYS or is_tokenizer_file or is_model_folder else value


def _nest(values: dict[KeyPath, Any]) -> dict[str, Any]:
    """Flat keys as blocks. A null stands for the key's default."""
    is_job = any(path[:1] == _JOB and (path != _JOB or value is not None) for path, value in values.items())
    nested: dict[str, Any] = {name: {} for name in SECTIONS if (name,) != _JOB or is_job}
    known: set[KeyPath] = {(name,) for name in Config.model_fields}
    known |= {(name, key) for name, section in SECTIONS.items() for key in section.model_fields}
    for path, value in values.items():
        if (value is None and path in known) or (path == _JOB and value == {}):
            continue
        if _block_of(path) and (path[0] not in SECTIONS or isinstance(nested[path[0]], dict)):
            block = nested
            for name in path[:-1]:
                if not isinstance(block.get(name), dict):
                    block[name] = {}
                block = block[name]
            block[path[-1]] = value
        elif path[0] in SECTIONS and len(path) > 1:
            if isinstance(nested[path[0]], dict):  # otherwise validation refuses the block itself
                nested[path[0]][".".join(path[1:])] = value
        else:
            nested[".".join(path)] = value
    return nested
