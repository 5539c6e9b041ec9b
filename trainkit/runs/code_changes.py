"""The uncommitted changes to the code and configs that a run uses. Other files may hold secrets."""

import os
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import trainkit
from trainkit.base import machine
from trainkit.base.credentials import masked_urls
from trainkit.base.hashing import sha256_bytes
from trainkit.base.user_code import MODULE_PREFIX
from trainkit.runs.manifest import Manifest

MAX_DIFF = 10_000_000  # bytes that a run keeps
_PACKAGE = Path(trainkit.__file__).resolve().parent
_DIFF = ("--literal-pathspecs", "diff", "--no-color", "--no-ext-diff", "--no-textconv", "--no-renames")


@dataclass(frozen=True)
class CodeChanges:
    diff: bytes = b""  # a patch that `git apply` takes
    modules: dict[str, str | None] = field(default_factory=dict)  # by path: its patch's hash, or None if unchanged

    def manifest_entries(self) -> Manifest:
        return {
            "code_dirty": bool(self.diff),
            "code_diff_sha256": sha256_bytes(self.diff) if self.diff else None,
            "code_modules": self.modules,
        }


def code_changes(commit: str, used_files: Iterable[Path] = (), known_modules: Collection[str] = ()) -> CodeChanges:
    """How `used_files` and the imported modules, except `known_modules`, differ from a commit.

    Only files that the working folder's repository tracks are looked at.
    """
    if not (top_level := machine.git("rev-parse", "--show-toplevel")):
        return CodeChanges()
    root = Path(os.fsdecode(top_level).rstrip("\r\n")).resolve()
    tracked = _listed(root, "ls-files", "-z")
    changed = _listed(root, *_DIFF, "--name-only", "-z", commit, "--")
    modules = (_names_in(root, _imported_files()) & tracked) - set(known_modules)
    others = _names_in(root, (path.resolve() for path in used_files))
    patches = {name: _patch(root, commit, name) for name in sorted((modules | others) & changed)}
    hashes = {name: sha256_bytes(patches[name]) if name in patches else None for name in sorted(modules)}
    return CodeChanges(b"".join(patches.values()), hashes)


def differing_modules(manifests: Iterable[Manifest]) -> list[str]:
    """The modules that several of these runs imported, with different uncommitted changes."""
    versions: dict[str, set[str | None]] = {}
    for manifest in manifests:
        for name, sha256 in manifest.get("code_modules", {}).items():
            versions.setdefault(name, set()).add(sha256)
    return sorted(name for name, hashes in versions.items() if len(hashes) > 1)


def is_whole_repository(manifest: Manifest) -> bool:
    """Whether the run's diff covers every tracked file, as in a run that does not list its modules."""
    return "code_modules" not in manifest


def _imported_files() -> set[Path]:
    """trainkit counts as one folder, since it imports lazily. The file of a user's model or task is hashed apart."""
    modules = (module for name, module in sys.modules.copy().items() if not name.startswith(MODULE_PREFIX))
    files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    own = (file for file in files if isinstance(file, str) and "site-packages" not in file)  # resolving is slow
    paths = (Path(file).resolve() for file in own)
    return {_PACKAGE if path.is_relative_to(_PACKAGE) else path for path in paths}


def _names_in(root: Path, paths: Iterable[Path]) -> set[str]:
    return {path.relative_to(root).as_posix() for path in paths if path.is_relative_to(root)}


def _listed(root: Path, *arguments: str) -> set[str]:
    """The files that a git command lists, and trainkit's folder if any of them is in it."""
    names = set(os.fsdecode(machine.git(*arguments, folder=root) or b"").split("\0"))
    package = _names_in(root, [_PACKAGE])
    return names | {folder for folder in package if any(name.startswith(f"{folder}/") for name in names)}


def _patch(root: Path, commit: str, name: str) -> bytes:
    patch = machine.git(*_DIFF, "--src-prefix=a/", "--dst-prefix=b/", commit, "--", name, folder=root) or b""
    is_config = name.endswith((".yaml", ".yml", ".json"))  # its data URL may hold a password
    return masked_urls(patch.decode("latin-1")).encode("latin-1") if is_config else patch
