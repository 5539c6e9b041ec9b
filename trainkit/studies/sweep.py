"""Running a grid of experiments, each as an ordinary run in a process of its own.

A sweep keeps no state. It knows a point's run by what it is: the same config, data and code.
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
class Point:
    label: str
    config: dict[str, Any]
    identity: str
    on_gpu: bool
    run: RunFolder | None = None
    error: str | None = None  # why it failed in this sweep


@dataclass(frozen=True)
class _Job:
    point: Point
    slot: int
    process: subprocess.Popen[bytes]
    output: IO[bytes]
    others: set[Path]  # what the runs folder held before it, its own run aside


def plan(config: Path, arguments: Sequence[str], root: Path) -> list[Point]:
    """Check every point as `run` would, data and model included, before any of them starts."""
    axes, checked = grid.axes(arguments), []
    for values in grid.points(axes):  # the quick checks first, for all of them
        varied = {key: value for key, value in values.items() if len(axes[key]) > 1}
        checked.append((varied, load_config(config, [f"{key}={value}" for key, value in values.items()])))

    from trainkit.experiment.build import new_experiment
    from trainkit.launch.attempt import Attempt
    from trainkit.training.ranks import Ranks

    points: dict[str, Point] = {}
    with console.once_each(), console.Progress("checking", len(checked)) as progress:
        for varied, point in checked:
            label = " ".join(f"{key}={value}" for key, value in varied.items()) or point.name
            suffix = [
                f"{key.rpartition('.')[2]}-{Path(value).name}"
                for key, value in varied.items()
                if key not in ("seed", "name")
            ]
            point.name = "_".join([point.name, *suffix])[:200]
            try:
                experiment = new_experiment(point, root)
                device = Attempt(experiment, Ranks(), None, None).runtime.device
            except InputError as error:
                raise InputError(f"{label}: {error}") from None
            code, resolved = experiment.inputs.code, experiment.config.to_dict()
            identity = _identity(resolved, experiment.assets.dataset_revision, code.sha256 if code else None)
            points.setdefault(
                identity, Point(label, resolved, identity, device.type == "cuda" and device.index is None)
            )
            progress.advance(1)
    return list(points.values())


def run_all(points: list[Point], root: Path, jobs: int) -> int:
    """Bring every point to its end, `jobs` at a time. Gives the signal that cut the sweep short, or 0."""
    _find_runs(points, list_runs(root))
    waiting = [point for point in points if not is_settled(point)]
    jobs, running = min(jobs, len(waiting)), list[_Job]()
    console.say(f"{units.plural(len(points), 'point')}, {len(points) - len(waiting):,} already done")
    with StopSignals() as signals, console.Progress("points", len(points), len(points) - len(waiting)) as progress:
        while running or (waiting and not signals.received):
            for job in running if signals.received else ():
                _ask_to_pause(job)
            for job in [job for job in running if job.process.poll() is not None]:
                running.remove(job)
                _collect(job, root)
                progress.advance(1)
                console.say(f"[{progress.done}/{len(points)}] {job.point.label}: {outcome(job.point)}")
            # A run that another process still holds, such as a killed sweep's that is saving, waits its turn.
            ready = (point for point in waiting if not (point.run and RunFolder(point.run.path).state == "running"))
            if len(running) < jobs and not signals.received and (point := next(ready, None)):
                waiting.remove(point)
                running.append(_launch(point, min(set(range(jobs)) - {job.slot for job in running}), jobs, root))
                continue
            progress.update(progress.done, f"{len(running)} running")
            time.sleep(0.05)
        return signals.received


def is_settled(point: Point) -> bool:
    """A run that diverged would only do so again."""
    return point.run is not None and (point.run.state == "completed" or bool(point.run.manifest.get("diverged")))


def outcome(point: Point) -> str:
    if point.run and point.run.state == "completed":
        return f"val_loss {point.run.manifest['val_loss']:.4f}"
    error = point.error or (point.run and point.run.manifest.get("error"))
    return f"failed. {error}" if error else point.run.state if point.run else "not started"


def device_share(slot: int, jobs: int, gpus: list[str], cores: int) -> dict[str, str]:
    """The environment that gives a job its part of the machine."""
    threads = {"OMP_NUM_THREADS": str(max(1, cores // jobs))}
    return threads | ({"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {})


def _identity(config: dict[str, Any], data_revision: str, code_sha256: str | None) -> str:
    essential = {key: value for key, value in flatten(config).items() if key not in _INCIDENTAL}
    return sha256_json([essential, data_revision, code_sha256])


def _find_runs(points: list[Point], candidates: list[RunFolder]) -> None:
    runs = [run for run in candidates if run.can_resume]
    runs.sort(key=lambda run: run.manifest["state"] == "completed")  # of equals the last wins: finished, then newest
    found = {_identity(run.config, run.manifest["data"]["revision"], run.manifest["code_sha256"]): run for run in runs}
    for point in points:
        point.run = found.get(point.identity)


def _launch(point: Point, slot: int, jobs: int, root: Path) -> _Job:
    import torch

    numbers = [str(number) for number in range(torch.cuda.device_count())]
    gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",") if "CUDA_VISIBLE_DEVICES" in os.environ else numbers
    share = device_share(slot, jobs, gpus if point.on_gpu else [], torch.get_num_threads())
    if point.run and (attempts := point.run.manifest["attempts"]):
        share["OMP_NUM_THREADS"] = str(attempts[-1]["threads"])  # or it would not end as an unbroken run does
    work = {"run": point.run and str(point.run.path), "config": point.config, "root": str(root)}
    output = TemporaryFile()  # noqa: SIM115 (closed by _collect)
    command = [sys.executable, "-m", "trainkit.studies.point", json.dumps(work)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
    others = set(run_paths(root)) - {point.run and point.run.path}
    process = subprocess.Popen(command, env=os.environ | share, start_new_session=True, **pipes)
    return _Job(point, slot, process, output, others)


def _ask_to_pause(job: _Job) -> None:
    if job.process.stdin:
        job.process.stdin.close()


def _collect(job: _Job, root: Path) -> None:
    was_asked = bool(job.process.stdin and job.process.stdin.closed)
    _ask_to_pause(job)
    _find_runs([job.point], [RunFolder(path) for path in run_paths(root) if path not in job.others])
    with job.output:
        job.output.seek(0)
        printed = job.output.read().decode(errors="replace").strip()
    if job.process.returncode and not was_asked and not is_settled(job.point):
        killed = job.process.returncode < 0 or not printed
        job.point.error = "Its process was killed." if killed else printed.splitlines()[-1]
        if "Traceback" in printed:
            console.say(printed[printed.index("Traceback") :])
