"""Making a new run folder. It appears atomically, so a kill at any moment leaves either no run or one that resumes."""

import itertools
import platform
import shutil
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import trainkit
from trainkit.base import files, machine
from trainkit.base.console import command_line
from trainkit.base.credentials import masked_arguments
from trainkit.base.hashing import sha256_json
from trainkit.base.permissions import restrict_like
from trainkit.config.yaml_text import dump_yaml
from trainkit.runs.code_changes import MAX_DIFF, code_changes
from trainkit.runs.folder import CONFIG, DIFF, LOG, MANIFEST, METRICS, SCHEMA, STATUS
from trainkit.runs.heartbeat import stamped
from trainkit.runs.manifest import Manifest
from trainkit.runs.run_ids import new_id


def create_run(
    root: Path,
    name: str,
    seed: int,
    config: dict[str, Any],
    manifest: Manifest,
    contents: Mapping[str, Path | bytes],
    used_files: Iterable[Path] = (),
    data_paths: Collection[Path] = (),
) -> Path:
    """Make the folder, with `manifest` added to the usual entries and `contents` (files or bytes) copied in.

    It keeps the uncommitted changes to `used_files` and to the imported modules. Only those who may read
    `data_paths` may open it.
    """
    files.make_folder(root)
    files.remove_abandoned(root)
    stem = new_id(name, seed)
    entries = _first_manifest(name, seed, config)
    changes = code_changes(entries["code_commit"], used_files)
    entries |= changes.manifest_entries() | manifest
    contents = {**contents, **({DIFF: changes.diff[:MAX_DIFF]} if changes.diff else {})}
    for number in itertools.count(1):
        path = root / (stem if number == 1 else f"{stem}-{number}")
        if path.exists():
            continue
        try:
            with files.replacing(path) as folder:
                folder.mkdir()
                restrict_like(folder, data_paths)
                written = {
                    MANIFEST: files.json_bytes(entries | {"run_id": path.name}),
                    STATUS: files.json_bytes(stamped({"phase": "starting", "step": 0}, folder)),
                    CONFIG: dump_yaml(config).encode(),
                    METRICS: b"",
                    LOG: b"",
                }
                _write_files(folder, written | dict(contents))
            break
        except OSError:
            if not path.exists():  # otherwise another process took the name first
                raise
    return path


def _write_files(folder: Path, contents: Mapping[str, Path | bytes]) -> None:
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            shutil.copyfile(content, folder / name)
        else:
            (folder / name).write_bytes(content)


def _first_manifest(name: str, seed: int, config: dict[str, Any]) -> Manifest:
    packages = machine.packages()
    return {
        "schema": SCHEMA,
        "kind": "script",
        "run_id": "",  # set once the folder has its name
        "name": name,
        "seed": seed,
        "state": "running",
        "started_at": machine.now(),
        "finished_at": None,
        "wall_seconds": 0.0,
        "peak_memory_bytes": 0,
        "code_commit": machine.git_sha(),
        "config_sha256": sha256_json(config),
        "command": command_line(_program(), *masked_arguments(sys.argv[1:])),
        "host": platform.node(),
        "python": platform.python_version(),
        "torch": packages.get("torch"),
        "trainkit": trainkit.__version__,
        "packages": packages,
    }


def _program() -> str:
    """Under `python -m`, the package's name."""
    path = Path(sys.argv[0])
    return path.parent.name if path.name == "__main__.py" else path.name
