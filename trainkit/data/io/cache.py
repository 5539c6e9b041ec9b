"""The cache of prepared data, keyed by a hash of its inputs."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from trainkit.base import files
from trainkit.base.console import say
from trainkit.base.hashing import sha256_file, sha256_json
from trainkit.base.permissions import EVERYONE, OWNER, restrict_like

SCHEMA = 1  # part of every key: raise it when a builder's output changes
INDEX = "prepared.json"


def data_root() -> Path:
    folder = os.environ.get("TRAINKIT_DATA") or "experiments/data"
    files.refuse_url(folder, "TRAINKIT_DATA", "It is the cache of prepared data. Give a local folder.")
    return Path(folder).expanduser().absolute()


def cached(
    kind: str,
    inputs: Any,
    build: Callable[[Path], dict[str, Any]],
    sources: Collection[Path] = (),
    is_private: bool = False,
) -> tuple[Path, dict[str, Any]]:
    """The folder that `build` fills for these inputs, and the metadata that it returned, with `files` (name to hash).

    Of several processes that want the same entry, one builds it and the others wait. Only those who may read
    the `sources` that it is made from may open it, and only its owner if `is_private`.
    """
    folder = data_root() / kind / sha256_json([SCHEMA, inputs])[:24]
    if folder.exists() and not os.access(folder, os.R_OK | os.X_OK):  # another account's private entry
        folder = folder.with_name(f"{folder.name}-{os.getuid()}")
    if metadata := _valid_entry(folder):
        restrict_like(folder, sources)  # they may have been made private since
        return folder, metadata
    import filelock

    files.make_folder(folder.parent)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if metadata := _valid_entry(folder):
            return folder, metadata
        if folder.exists():
            say(f"The prepared data in {folder} is damaged. Building it again.")
        for stale in [folder, *folder.parent.glob(f"{files.UNFINISHED}*-{folder.name}")]:
            files.remove(stale)
        with files.replacing(folder) as scratch:
            scratch.mkdir(OWNER if is_private else EVERYONE)
            restrict_like(scratch, sources)
            metadata = {"schema": SCHEMA, **build(scratch)}
            written = filter(Path.is_file, sorted(scratch.rglob("*")))
            metadata["files"] = {path.relative_to(scratch).as_posix(): sha256_file(path) for path in written}
            (scratch / INDEX).write_bytes(files.json_bytes(metadata))
    return folder, metadata


def _valid_entry(folder: Path) -> dict[str, Any]:
    metadata = files.read_json(folder / INDEX)
    try:
        is_whole = all(sha256_file(folder / name) == sha256 for name, sha256 in metadata["files"].items())
    except (KeyError, FileNotFoundError):
        return {}
    return metadata if is_whole else {}
