"""Running a grid of experiments, each as an ordinary run in a process of its own.

A sweep keeps no state. It recognises a trial's run by its config, data and code.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from trainkit.base import console, units
from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_json
from trainkit.base.signals import StopSignals
from trainkit.config.changes import flatten
from trainkit.config.load import load_config
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import list_runs, run_paths
from trainkit.studies import grid

# Keys that do not change what a local run computes.
_INCIDENTAL = ("name", "tags", "notes", "mirror", "train.tensorboard", "federated.deadline")


@dataclass
class Trial:
    label: str
    config: dict[str, Any]
    identity: str
    on_gpu: bool
    run: RunFolder | None = None
    error: str | None = None  # why it failed in this sweep


@dataclass(frozen=True)
class _Job:
    trial: Trial
    slot: int
    process: subprocess.Popen[bytes]
    output: IO[bytes]
    others: set[Path]  # the runs that existed before it started, except its own


def plan(config: Path, arguments: Sequence[str], root: Path) -> list[Trial]:
    """Check every trial as `run` would, data and model included, before any of them starts."""
    axes, checked = grid.axes(arguments), []
    for values in grid.trials(axes):  # the quick checks first, for all of them
        varied = {key: value for key, value in values.items() if len(axes[key]) > 1}
        checked.append((varied, load_config(config, [f"{key}={value}" for key, value in values.items()])))

    from trainkit.experiment.build import new_experiment
    from trainkit.launch.attempt import Attempt
    from trainkit.training.ranks import Ranks

    trials: dict[str, Trial] = {}
    with console.once_each(), console.Progress("checking", len(checked)) as progress:
        for varied, trial in checked:
            label = " ".join(f"{key}={value}" for key, value in varied.items()) or trial.name
            suffix = [
                f"{key.rpartition('.')[2]}-{Path(value).name}"
                for key, value in varied.items()
                if key not in ("seed", "name")
            ]
            trial.name = "_".join([trial.name, *suffix])[:200]
            try:
                experiment = new_experiment(trial, root)
                device = Attempt(experiment, Ranks(), None, None).runtime.device
            except InputError as error:
                raise InputError(f"{label}: {error}") from None
            code, resolved = experiment.inputs.code, experiment.config.to_dict()
            identity = _identity(resolved, experiment.assets.dataset_revision, code.sha256 if code else None)
            trials.setdefault(
                identity, Trial(label, resolved, identity, device.type == "cuda" and device.index is None)
            )
            progress.advance(1)
    return list(trials.values())


def run_all(trials: list[Trial], root: Path, jobs: int) -> int:
    """Run every trial to its end, `jobs` at a time. Returns the signal that stopped the sweep, or 0."""
    _find_runs(trials, list_runs(root))
    waiting = [trial for trial in trials if not is_finished(trial)]
    jobs, running = min(jobs, len(waiting)), list[_Job]()
    console.say(f"{units.plural(len(trials), 'trial')}, {len(trials) - len(waiting):,} already done")
    with StopSignals() as signals, console.Progress("trials", len(trials), len(trials) - len(waiting)) as progress:
        while running or (waiting and not signals.received):
            for job in running if signals.received else ():
                _ask_to_pause(job)
            for job in [job for job in running if job.process.poll() is not None]:
                running.remove(job)
                _collect(job, root)
                progress.advance(1)
                console.say(f"[{progress.done}/{len(trials)}] {job.trial.label}: {outcome(job.trial)}")
            # A run that another process still holds, such as a killed sweep's trial that is still saving, has to wait.
            ready = (trial for trial in waiting if not (trial.run and RunFolder(trial.run.path).state == "running"))
            if len(running) < jobs and not signals.received and (trial := next(ready, None)):
                waiting.remove(trial)
                running.append(_launch(trial, min(set(range(jobs)) - {job.slot for job in running}), jobs, root))
                continue
            progress.update(progress.done, f"{len(running)} running")
            time.sleep(0.05)
        return signals.received


def is_finished(trial: Trial) -> bool:
    """Completed or diverged. A run that diverged would only do so again."""
    return trial.run is not None and (trial.run.state == "completed" or bool(trial.run.manifest.get("diverged")))


def outcome(trial: Trial) -> str:
    if trial.run and trial.run.state == "completed":
        return f"val_loss {trial.run.manifest['val_loss']:.4f}"
    error = trial.error or (trial.run and trial.run.manifest.get("error"))
    return f"failed. {error}" if error else trial.run.state if trial.run else "not started"


def device_share(slot: int, jobs: int, gpus: list[str], cores: int) -> dict[str, str]:
    """The environment that gives a job its part of the machine."""
    threads = {"OMP_NUM_THREADS": str(max(1, cores // jobs))}
    return threads | ({"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {})


def _identity(config: dict[str, Any], data_revision: str, code_sha256: str | None) -> str:
    essential = {key: value for key, value in flatten(config).items() if key not in _INCIDENTAL}
    return sha256_json([essential, data_revision, code_sha256])


def _find_runs(trials: list[Trial], candidates: list[RunFolder]) -> None:
    runs = [run for run in candidates if run.can_resume]
    runs.sort(key=lambda run: run.manifest["state"] == "completed")  # the last match wins: completed, then newest
    found = {_identity(run.config, run.manifest["data"]["revision"], run.manifest["code_sha256"]): run for run in runs}
    for trial in trials:
        trial.run = found.get(trial.identity)


def _launch(trial: Trial, slot: int, jobs: int, root: Path) -> _Job:
    import torch

    numbers = [str(number) for number in range(torch.cuda.device_count())]
    gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",") if "CUDA_VISIBLE_DEVICES" in os.environ else numbers
    share = device_share(slot, jobs, gpus if trial.on_gpu else [], torch.get_num_threads())
    if trial.run and (attempts := trial.run.manifest["attempts"]):
        share["OMP_NUM_THREADS"] = str(attempts[-1]["threads"])  # exact resume needs the same thread count
    work = {"run": trial.run and str(trial.run.path), "config": trial.config, "root": str(root)}
    output = TemporaryFile()  # noqa: SIM115 (closed by _collect)
    command = [sys.executable, "-m", "trainkit.studies.trial", json.dumps(work)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
    others = set(run_paths(root)) - {trial.run and trial.run.path}
    process = subprocess.Popen(command, env=os.environ | share, start_new_session=True, **pipes)
    return _Job(trial, slot, process, output, others)


def _ask_to_pause(job: _Job) -> None:
    if job.process.stdin:
        job.process.stdin.close()


def _collect(job: _Job, root: Path) -> None:
    was_asked = bool(job.process.stdin and job.process.stdin.closed)
    _ask_to_pause(job)
    _find_runs([job.trial], [RunFolder(path) for path in run_paths(root) if path not in job.others])
    with job.output:
        job.output.seek(0)
        printed = job.output.read().decode(errors="replace").strip()
    if job.process.returncode and not was_asked and not is_finished(job.trial):
        killed = job.process.returncode < 0 or not printed
        job.trial.error = "Its process was killed." if killed else printed.splitlines()[-1]
        if "Traceback" in printed:
            console.say(printed[printed.index("Traceback") :])
