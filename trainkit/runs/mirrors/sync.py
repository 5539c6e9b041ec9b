"""A run that moves between machines through its mirror: which side is ahead, and bringing the other up to it."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainkit.base import files
from trainkit.base.console import Progress
from trainkit.base.errors import TrainkitError, explain
from trainkit.config.changes import value_at
from trainkit.config.yaml_text import parse
from trainkit.runs import sweeps
from trainkit.runs.checkpoints.checkpoint import RECEIPT
from trainkit.runs.folder import CONFIG, MANIFEST, MIRROR_MARK, UNTRUSTED, RunFolder
from trainkit.runs.lock import locked
from trainkit.runs.manifest import Manifest
from trainkit.runs.mirrors.mirror import POINTER, Mirror, address_of, download, name_writer, new_writer, runs_among
from trainkit.runs.mirrors.remote import Remote

Description = tuple[dict[str, Any], Manifest]  # a run's config and its manifest


def copies_at(url: str, known: Collection[str]) -> dict[str, Description | None]:
    """A mirror's runs by id. Those in `known` are not read, and have None, as do damaged ones."""
    with _reaching(url):
        remote = Remote.at(url)
        found: dict[str, Description | None] = dict.fromkeys(runs_among(remote.names()))
        unknown = [run_id for run_id in found if run_id not in known]
        with Progress("reading the mirror", len(unknown)) as progress:
            for run_id in progress.over(unknown):
                with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
                    found[run_id] = _described(remote, run_id)
    return found


def update(run: RunFolder, url: str) -> bool:
    """If the copy has trained further, bring the run up to it, and mark it as untrusted. Returns whether it had."""
    with _reaching(url):
        copy = Remote.at(address_of(url, run.id))
        if not _is_ahead(copy, RunFolder(run.path)):
            return False
        with locked(run.path):
            _take(copy, RunFolder(run.path))
    return True


def take_over(run: RunFolder, url: str) -> str:
    """Give the copy a new writer, so that the last one stops. Returns its name."""
    writer = new_writer()
    with _reaching(url):
        copy = Remote.at(address_of(url, run.id))
        if MIRROR_MARK in copy.names():
            name_writer(copy, writer)
    return writer


def upload(run: RunFolder, url: str, writer: str) -> None:
    """Make the copy equal to the run, for another machine to restore."""
    with _reaching(url), locked(run.path):
        run = RunFolder(run.path)
        current = run.store.current()
        if _state_of(Remote.at(address_of(url, run.id))) != (run.manifest, current.name if current else ""):
            Mirror(run.path, url, in_rounds=run.kind == "federated", writer=writer).upload_now()


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except TrainkitError:
        raise
    except Exception as error:  # every storage library has errors of its own
        raise TrainkitError(f"Cannot reach the mirror {url} ({explain(error).rstrip('.')}).") from error


def _described(remote: Remote, run_id: str) -> Description:
    manifest = json.loads(remote.read(f"{run_id}/{MANIFEST}"))
    if manifest["attempts"]:
        return manifest["attempts"][-1]["config"], manifest
    return parse(remote.read(f"{run_id}/{CONFIG}").decode(), CONFIG).value, manifest


def _state_of(copy: Remote) -> tuple[Manifest, str]:
    """Its manifest, and the name of its current checkpoint. They are empty if it has none."""
    manifest: Manifest = {}
    current = ""
    with suppress(FileNotFoundError, ValueError):
        copy.read(MIRROR_MARK)  # without it, the first upload was cut short
        manifest = json.loads(copy.read(MANIFEST))
        current = copy.read(POINTER).decode().strip()
    return manifest, current


def _is_ahead(copy: Remote, run: RunFolder) -> bool:
    """Whether it goes on from all that the run has done. A run that has gone its own way is never overwritten."""
    manifest, current = _state_of(copy)
    theirs = manifest.get("attempts", [])
    ours = run.manifest["attempts"]
    if theirs[: len(ours)] != ours or not theirs:
        return False
    newest = max((checkpoint.sequence for checkpoint in run.store.checkpoints()), default=0)
    their_progress = (len(theirs), int(current.partition("-")[0] or 0), bool(manifest["finished_at"]))
    return their_progress > (len(ours), newest, bool(run.manifest["finished_at"]))


def _take(copy: Remote, run: RunFolder) -> None:
    """Download aside, verify, and move the files in. The manifest comes last, so a kill leaves the copy ahead."""
    names = [name for name in copy.names() if name != sweeps.FILE]
    files.remove_unfinished(run.path)
    scratch = files.scratch_path(run.path / "download")
    try:
        for name in set(names) & _unchanging_files(run):
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            files.link_or_copy(run.path / name, scratch / name)
        download(copy, names, scratch)
        new = RunFolder(scratch)
        arrived = new.store.checkpoints()
        kept = {checkpoint.name for checkpoint in arrived}
        pruned = [checkpoint for checkpoint in run.store.lineage() if checkpoint.name not in kept]
        for path in scratch.rglob("*"):
            files.fsync(path)
        files.write_bytes(run.path / UNTRUSTED, b"")
        for checkpoint in arrived:
            _move_checkpoint(checkpoint.path, run.store.path / checkpoint.name)
        others = [name for name in names if not name.startswith("checkpoints/") and name != MANIFEST]
        for name in [*others, POINTER, MANIFEST]:
            if (scratch / name).is_file():
                files.make_folder((run.path / name).parent)
                files.rename(scratch / name, run.path / name)
        if arrived and value_at(run.config, "train.keep") != "all":
            for checkpoint in pruned:
                files.remove(checkpoint.path)
    finally:
        files.remove(scratch)


def _unchanging_files(run: RunFolder) -> set[str]:
    """Its data, code and base model, which need no second download."""
    data = (f"data/{key}/{name}" for key, listed in (run.listing() or {}).items() for name, _, _ in listed)
    return {name for name in (*data, *run.manifest["copies"]) if (run.path / name).is_file()}


def _move_checkpoint(source: Path, target: Path) -> None:
    if files.read_json(source / RECEIPT) != files.read_json(target / RECEIPT):
        files.remove(target)
        files.make_folder(target.parent)
        files.rename(source, target)
