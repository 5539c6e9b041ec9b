"""What can be done to a run without loading a model: describe, verify, pause, delete."""

import time
from typing import Any

from trainkit.base import files
from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_file
from trainkit.runs import rounds
from trainkit.runs.checkpoints.checkpoint import INFO, WEIGHTS
from trainkit.runs.folder import CONFIG, MANIFEST, METRICS, STOP, RunFolder
from trainkit.runs.lock import locked


def checkpoints(run: RunFolder) -> list[dict[str, Any]]:
    store = run.store
    lineage, best = store.lineage(), store.best()
    return [
        {
            "name": checkpoint.name,
            "step": checkpoint.step,
            **{key: checkpoint.info().get(key) for key in ("score", "saved_at", "weights_sha256")},
            "bytes": files.disk_use(checkpoint.path),
            "current": checkpoint in lineage[:1],
            "best": checkpoint == best,
            "set_aside": checkpoint not in lineage,
        }
        for checkpoint in store.checkpoints()
    ]


def describe(run: RunFolder) -> dict[str, Any]:
    return run.summary() | {
        "intervals": run.scores.get("intervals", {}),
        "error": run.manifest.get("error"),
        "disk_bytes": files.disk_use(run.path),
        "generations": checkpoints(run),
        "config": run.config,
        "manifest": run.manifest,
    }


def verify(run: RunFolder) -> dict[str, list[str]]:
    """Check every hash in the folder. For each thing checked, what is wrong with it."""
    if "state" not in run.manifest:
        report = {MANIFEST: ["it is damaged"]}
    else:
        copies = dict(run.checked_manifest().get("copies", {}))
        for key, listed in (run.listing() or {}).items():
            if (run.path / "data" / key).is_dir():  # large data is not copied
                copies |= {f"data/{key}/{name}": sha256 for name, sha256, _ in listed}
        report = {name: _copy_problems(run, name, sha256) for name, sha256 in copies.items()}
    if problem := run.config_problem():
        report[CONFIG] = [f"it {problem}" + ("; `trainkit resume` restores it" if run.can_resume else "")]
    store = run.store
    if store.pointer_is_damaged():
        report["checkpoints/CURRENT"] = ["it names no checkpoint"]
    for checkpoint in store.checkpoints():
        problems = checkpoint.problems(store.binding)
        if checkpoint.path.exists():  # a live run may have pruned it meanwhile
            report[f"checkpoints/{checkpoint.name}"] = problems
    if run.kind == "federated" and (current := store.current()):
        for folder in (rounds.RoundFolder.of(run.path, number) for number in range(current.step)):
            if folder.number < current.step - 1 or (folder.path / rounds.RECORD).exists():  # written after the save
                report[f"{rounds.FOLDER}/{folder.path.name}"] = folder.problems()
    for info in sorted(run.path.rglob(INFO)) if run.kind == "script" else []:  # written by `save_checkpoint`
        name = info.with_name(WEIGHTS).relative_to(run.path).as_posix()
        report[name] = _copy_problems(run, name, files.read_json(info).get("weights_sha256"))
    return report


def _copy_problems(run: RunFolder, name: str, sha256: str | None) -> list[str]:
    path = run.path / name
    if not path.resolve().is_relative_to(run.path.resolve()) or not path.is_file():
        return ["it is missing"]
    return [] if sha256_file(path) == sha256 else ["it does not match its hash"]


def pause(run: RunFolder, wait: float) -> RunFolder:
    """Ask the writer to save and exit, wait up to `wait` seconds for it, and return the run's new state."""
    if run.state != "running":
        raise InputError(f"{run.id} is {run.state}, not running, so there is nothing to pause.")
    if run.kind == "learner":
        raise InputError(f"{run.id} is a learner, which its own program opens and closes. Stop that program.")
    files.write_bytes(run.path / STOP, b"")
    deadline = time.monotonic() + wait
    while (run := RunFolder(run.path)).state == "running" and time.monotonic() < deadline:
        time.sleep(0.05)
    return run


def check_removable(run: RunFolder) -> None:
    if run.state == "running":
        raise InputError(f"{run.id} is running. Stop it first: trainkit pause {run.id}")
    if "run_id" not in run.manifest and not (run.path / METRICS).exists():  # manifest.json is a common name
        raise InputError(f"{run.path} does not look like a run folder, so it is left alone.")


def delete(run: RunFolder) -> None:
    check_removable(run)
    with locked(run.path):
        manifest = (run.path / MANIFEST).read_bytes()
        (run.path / MANIFEST).unlink()  # from here on it is not a run, so nothing can reopen it
    try:
        files.remove(run.path)
    except OSError:
        if run.path.exists():  # the rename failed, as on Windows while a file is open, so the run is still intact
            files.write_bytes(run.path / MANIFEST, manifest)
        raise
