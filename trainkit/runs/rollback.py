"""Making an earlier checkpoint the current one."""

from typing import Any

from trainkit.base import files
from trainkit.base.errors import InputError
from trainkit.runs import requests, rounds
from trainkit.runs.folder import MANIFEST, METRICS, STATUS, RunFolder
from trainkit.runs.lock import locked
from trainkit.runs.metrics_log import MetricsWriter, read_metrics
from trainkit.runs.mirrors.mirror import catch_up
from trainkit.runs.trackers.senders import update_trackers


def rollback(run: RunFolder, to: str) -> dict[str, Any]:
    """Make another checkpoint the current one. Nothing is deleted, so a second rollback can undo it."""
    if run.kind == "script":
        raise InputError(f"{run.id} was written by a script of your own, which chooses the checkpoint that it loads.")
    if answer := requests.ask(run, {"do": "rollback", "to": to}):
        return answer
    with locked(run.path):
        report = move_back(RunFolder(run.path), to)
        if url := run.config.get("mirror"):  # or a restore would bring back what was undone
            catch_up(RunFolder(run.path), url)
        update_trackers(RunFolder(run.path))
        return report


def move_back(run: RunFolder, to: str) -> dict[str, Any]:
    """The work of `rollback`, for the holder of the run's lock."""
    manifest = run.checked_manifest()
    store = run.store
    store.finish_interrupted_save()
    target = store.find(to)
    target.check(store.binding)
    was_set_aside = target not in store.lineage()
    rows = read_metrics(run.path / METRICS, target.info()["metrics_bytes"])
    if target != store.current():
        # Write the state first, so that after a crash `resume` still accepts the run and rewinds its metrics.
        state = "completed" if run.kind == "learner" else "paused"  # a learner has no final step to resume to
        manifest |= {"state": state, "error": None, "diverged": None}
        if run.kind == "federated":  # a new count invalidates the tickets already issued
            manifest |= {"rollbacks": manifest.get("rollbacks", 0) + 1, "goes_on": False}
        files.write_json(run.path / MANIFEST, {**manifest, **target.result()})
        store.move_to(target)
    if run.kind == "federated":
        rounds.align(run.path, target)
    metrics = MetricsWriter(run.path / METRICS)
    metrics.rewind(0 if was_set_aside else target.step, run.seconds, "rollback")
    metrics.append(rows if was_set_aside else [])  # rows that an earlier rollback superseded count again
    metrics.sync()
    state = RunFolder(run.path).state
    latest = {
        "step": target.step,
        "loss": rows[-1].get("loss") if rows else None,
        "val_loss": target.result()["val_loss"],
    }
    lag = {"mirror": mirror | {"lag_steps": None}} if (mirror := run.status.get("mirror")) else {}
    files.write_json(run.path / STATUS, run.status | latest | lag | {"phase": state})
    return {"run_id": run.id, "run_dir": str(run.path), "state": state, "generation": target.name, **target.result()}
