"""A user's own code, named as `file.py:name` or `package.module:name`."""

import importlib
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainkit.base.errors import InputError, suggestion
from trainkit.base.hashing import sha256_bytes, sha256_file, sha256_json

MODULE_PREFIX = "trainkit_user_"  # of the name under which a user's file is run
# The modules and paths that loaded files have added. They are hidden while another file runs, so that it reuses
# nothing stale, and so that all that it imports is seen and copied.
_added_modules: list[str] = []
_added_paths: list[str] = []


@dataclass(frozen=True)
class Code:
    spec: str
    target: Callable[..., Any]
    files: dict[str, bytes]  # the file, and those beside it that it imports; none for an installed module
    sha256: str

    @property
    def identity(self) -> str:
        """An id that does not depend on the file's location."""
        return f"{self.sha256}:{self.spec.rpartition(':')[2]}" if self.files else self.spec

    def asks_for(self, name: str) -> bool:
        return name in inspect.signature(self.target).parameters

    def call(self, arguments: Mapping[str, Any] | None, offered: Mapping[str, Any], key: str, *first: Any) -> Any:
        """Call it with `first`, the config's `arguments`, and those of `offered` that it asks for by name."""
        parameters, arguments = inspect.signature(self.target).parameters, arguments or {}
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        for name in arguments:
            if name in offered:
                raise InputError(f"{key}.{name} cannot be set: trainkit passes {name} itself.")
            if name not in parameters and not takes_any:
                raise InputError(f"{key}.{name}: {self.spec} takes no such argument.{suggestion(name, parameters)}")
        given = {name: value for name, value in offered.items() if takes_any or name in parameters} | dict(arguments)
        try:
            inspect.signature(self.target).bind(*first, **given)
        except TypeError as error:
            on_offer = f", or name one of these, which trainkit passes: {', '.join(offered)}" if offered else ""
            if "too many positional" in str(error):
                raise InputError(f"{self.spec} takes no positional argument, and is given one. Add it.") from None
            raise InputError(f"{self.spec} is {error}. Set it under {key}{on_offer}.") from None
        return self.target(*first, **given)


def load_code(spec: str, copy: Path | None = None) -> Code:
    """Run the file or import the module. `copy` is a folder that holds a run's own copy of the file."""
    place, _, name = spec.rpartition(":")
    if place.endswith(".py"):
        module, files = _run_file(Path(place.replace("\\", "/")), copy)  # the run may come from Windows
        sha256 = sha256_json({file: sha256_bytes(content) for file, content in files.items()})
    else:
        module, files = _import(place), {}
        sha256 = sha256_file(module.__file__) if module.__file__ else ""
    target = getattr(module, name, None)
    if not callable(target):
        raise InputError(f"{place} has no function or class called {name}.{suggestion(name, vars(module))}")
    return Code(spec, target, files, sha256)


def _import(name: str) -> types.ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # something that the module itself imports
        raise InputError(f"There is no module {name}. Install it, or name a file: {name}.py:NAME") from None


def _run_file(original: Path, copy: Path | None) -> tuple[types.ModuleType, dict[str, bytes]]:
    folder = copy or original.parent
    if not (folder / original.name).is_file():
        nearby = [path.name for path in folder.glob("*.py")]
        raise InputError(f"There is no file {folder / original.name}.{suggestion(original.name, nearby)}")
    hidden = {name: sys.modules.pop(name) for name in _added_modules if name in sys.modules}
    hidden_paths = [path for path in sys.path if path in _added_paths]
    usual_paths = [path for path in sys.path if path not in _added_paths]
    own_paths = [path for path in dict.fromkeys([str(folder), str(original.parent)]) if path not in usual_paths]
    sys.path[:] = [*own_paths, *usual_paths]
    importlib.invalidate_caches()

    source, before = (folder / original.name).read_bytes(), set(sys.modules)
    module = sys.modules[MODULE_PREFIX + original.stem] = types.ModuleType(MODULE_PREFIX + original.stem)
    module.__file__ = str(original)  # also for the copy, so that it finds the data that is beside the original
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        exec(compile(source, folder / original.name, "exec", dont_inherit=True), vars(module))
    except SyntaxError as error:
        raise InputError(f"{error.filename}:{error.lineno} is not valid Python: {error.msg}. Fix it.") from None
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        neighbours = {name: path for name in sys.modules.keys() - before if (path := _file_in(folder, name))}
        _added_modules[:] = {module.__name__, *neighbours, *hidden}
        _added_paths[:] = dict.fromkeys([*own_paths, *hidden_paths])
        sys.modules.update(hidden | sys.modules)
        sys.path += _added_paths[len(own_paths) :]
    return module, {original.name: source} | {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in neighbours.values()
    }


def _file_in(folder: Path, module_name: str) -> Path | None:
    """The module's file, if it was imported from `folder` itself and not from an environment inside it."""
    stem = folder.joinpath(*module_name.split("."))
    file = getattr(sys.modules[module_name], "__dict__", {}).get("__file__")
    is_there = file in (f"{stem}.py", str(stem / "__init__.py")) and module_name.partition(".")[0] != "trainkit"
    return Path(str(file)) if is_there else None
