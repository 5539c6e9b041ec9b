"""Running a set of experiments, each as an ordinary run in a process of its own.

A sweep keeps no state. It recognises a trial's run by its config, data and code.
"""

import json
import os
import sys
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, Popen
from tempfile import TemporaryFile
from typing import IO, Any

from trainkit.base import console, units
from trainkit.base.credentials import masked_value
from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_json
from trainkit.base.signals import StopSignals
from trainkit.config.changes import flatten
from trainkit.config.data import DataConfig
from trainkit.config.load import load_config
from trainkit.config.objectives import NEEDED_REPLIES, is_reference_score
from trainkit.config.schema import Config
from trainkit.config.train import TRACKER_KEYS
from trainkit.runs import sweeps
from trainkit.runs.folder import UNTRUSTED, RunFolder
from trainkit.runs.locate import command, list_runs, run_paths
from trainkit.runs.metrics import LOSS, Metric, ranking_metric
from trainkit.runs.mirror_notice import mirror_notice
from trainkit.studies import grid
from trainkit.studies.group import curve_of, final_metric, metric_at

LOOK_EVERY = 1.0  # seconds, for the run of a trial that has just started

# Keys that do not change what a local run computes.
_INCIDENTAL = {"name", "tags", "notes", "mirror", "train.tensorboard", "federated.deadline"}
_INCIDENTAL |= {f"train.{key}" for key in TRACKER_KEYS}


@dataclass
class Trial:
    label: str
    config: dict[str, Any]  # resolved
    data_revision: str
    code_sha256: list[str | None]  # of its task or model, and then of its functions that score replies
    on_gpu: bool
    declared_metrics: Sequence[Metric]
    config_files: Sequence[Path] = ()  # that the config was read from
    stop_at: int | None = None  # a step with an evaluation, at which it is to pause
    run: RunFolder | None = None
    error: str | None = None  # why it failed in this sweep
    dropped: sweeps.Dropped | None = None  # why a search leaves it paused

    @property
    def identity(self) -> str:
        return _identity(self.config, self.data_revision, self.code_sha256)

    @property
    def has_diverged(self) -> bool:
        return bool(self.run and self.run.manifest.get("diverged"))

    @property
    def is_finished(self) -> bool:
        """It has reached `stop_at` or its end, or has diverged, which it would only do again."""
        if self.run is None or self.run.state == "completed" or self.has_diverged:
            return self.run is not None
        if self.stop_at is None or _saved_step(self.run) < self.stop_at:
            return False
        return self.stop_at in dict(curve_of(self.run, "val_loss"))

    def score(self, metric: str) -> float | None:
        """At `stop_at` if that is set, however far the run has got since. A run may end before it, by `patience`."""
        if self.run is None:
            return None
        if self.stop_at and (found := metric_at(self.run, metric, self.stop_at)) is not None:
            return found
        return final_metric(self.run, metric) if self.run.state == "completed" else None

    def outcome(self, metric: str) -> str:
        if (score := self.score(metric)) is not None:
            return f"{metric} {score:.4f}" + (f" by step {self.stop_at:,}" if self.stop_at else "")
        error = self.error or (self.run and self.run.manifest.get("error"))
        return f"failed. {error}" if error else self.run.state if self.run else "not started"


@dataclass(frozen=True)
class Sweep:
    """What each trial's run records of it, so that the dashboard can show them as one thing."""

    id: str
    title: str
    is_search: bool
    rank_by: str

    @staticmethod
    def of(title: str, first: Trial, rank_by: str, is_search: bool = False) -> "Sweep":
        """The same command on the same data and code has the same id."""
        return Sweep(sha256_json([title, first.identity, is_search])[:16], title, is_search, rank_by)

    def remember(self, trials: Iterable[Trial]) -> None:
        for trial in trials:
            if trial.run:
                membership = sweeps.Membership(self.title, self.is_search, self.rank_by, trial.dropped)
                sweeps.remember(trial.run.path, self.id, membership)


def title_of(config: Path, axes: grid.Axes, folds: int | None) -> str:
    arguments = (f"{key}={','.join(str(masked_value(key, value)) for value in values)}" for key, values in axes.items())
    return " ".join([config.name, *arguments, *([f"--folds {folds}"] if folds else [])])


@dataclass(frozen=True)
class _Job:
    trial: Trial
    slot: int
    process: Popen[bytes]
    output: IO[bytes]
    others: set[Path]  # the runs that existed before it started, except its own


def configs_of(
    config: Path, axes: grid.Axes, rank_by: str | None, named: Collection[str] = ()
) -> list[tuple[str, Config]]:
    """Each combination's label and config. The label has the keys that vary, and those in `named`."""
    found = []
    for values in grid.trials(axes):
        one = load_config(config, [f"{key}={value}" for key, value in values.items()])
        varied = {key: masked_value(key, value) for key, value in values.items() if len(axes[key]) > 1 or key in named}
        label = " ".join(f"{key}={value}" for key, value in varied.items()) or one.name
        suffix = [
            f"{key.rpartition('.')[2]}-{Path(value).name}"
            for key, value in varied.items()
            if key not in ("seed", "name")
        ]
        one.name = "_".join([one.name, *suffix])[:200]
        if one.task_kind == "chat" and one.train.eval_replies is None and is_reference_score(rank_by):
            one.train.eval_replies = NEEDED_REPLIES  # so that every trial has the score, on the same prompts
        found.append((label, one))
    return found


def configs_of_runs(runs: list[RunFolder]) -> list[tuple[str, Config]]:
    """To train them again on folds."""
    for run in runs:
        if not run.can_resume or run.parent:
            raise InputError(
                f"{run.id} is a refit, or was not trained from a config, so it cannot have folds. Name other runs."
            )
        if (run.path / UNTRUSTED).exists():
            raise InputError(
                f"{run.id} came from a mirror. If you trust it: {command('eval', run.path, '--trust-code')}"
            )
    return [(f"{run.manifest['name']} seed={run.manifest['seed']}", load_config(run.config)) for run in runs]


def plan(
    configs: list[tuple[str, Config]],
    root: Path,
    folds: int | None = None,
    config_files: Sequence[Path] = (),
    printed: set[str] | None = None,
) -> list[Trial]:
    """Check every trial as `run` would, data and model included, before any of them starts."""
    if len(configs) * (folds or 1) > grid.MAX_TRIALS:
        raise InputError(f"With its folds, that is more than {grid.MAX_TRIALS:,} trials. Use fewer.")
    trials: dict[str, Trial] = {}
    with console.once_each(printed), console.Progress("checking", len(configs)) as progress:
        for label, config in configs:
            try:
                checked = _on_folds(label, config, root, folds) if folds else [_checked(label, config, root)]
            except InputError as error:
                raise InputError(f"{label}: {error}") from None
            for trial in checked:
                trial.config_files = config_files
                trials.setdefault(trial.identity, trial)
            progress.advance(1)
    return list(trials.values())


def criterion_of(trials: list[Trial], rank_by: str) -> Metric:
    return ranking_metric(rank_by, [metric for trial in trials for metric in trial.declared_metrics])


def shared_metric(trials: list[Trial]) -> str:
    """What a sweep ranks by without --metric: the train.metric of its trials, if they agree."""
    names = {trial.config["train"].get("metric") for trial in trials}
    return (names.pop() if len(names) == 1 else None) or LOSS.name


def run_all(trials: list[Trial], root: Path, jobs: int, sweep: Sweep, purpose: str = "") -> int:
    """Run every trial to its end or its `stop_at`, `jobs` at a time. Returns the signal that stopped it, or 0."""
    metric = criterion_of(trials, sweep.rank_by).name
    _find_runs(trials, list_runs(root))
    sweep.remember(trials)
    looked_at = time.monotonic()
    waiting = [trial for trial in trials if not trial.is_finished]
    jobs, running = min(jobs, len(waiting)), list[_Job]()
    console.say(f"{units.plural(len(trials), 'trial')}{purpose}, {len(trials) - len(waiting):,} already done")
    with StopSignals() as signals, console.Progress("trials", len(trials), len(trials) - len(waiting)) as progress:
        while running or (waiting and not signals.received):
            for job in running if signals.received else ():
                _ask_to_pause(job)
            for job in [job for job in running if job.process.poll() is not None]:
                running.remove(job)
                _collect(job, root)
                sweep.remember([job.trial])
                progress.advance(1)
                console.say(f"[{progress.done}/{len(trials)}] {job.trial.label}: {job.trial.outcome(metric)}")
            # A run that another process still holds, such as a killed sweep's trial that is still saving, has to wait.
            ready = (trial for trial in waiting if not (trial.run and RunFolder(trial.run.path).state == "running"))
            if len(running) < jobs and not signals.received and (trial := next(ready, None)):
                waiting.remove(trial)
                running.append(_launch(trial, min(set(range(jobs)) - {job.slot for job in running}), jobs, root))
                continue
            if time.monotonic() - looked_at > LOOK_EVERY:
                looked_at = time.monotonic()
                for job in [job for job in running if not job.trial.run]:
                    _find_own_run(job, root)
                    sweep.remember([job.trial])
            progress.update(progress.done, f"{len(running)} running")
            time.sleep(0.05)
    return signals.received


def device_share(slot: int, jobs: int, gpus: list[str], cores: int) -> dict[str, str]:
    """The environment that gives a job its part of the machine."""
    threads = {"OMP_NUM_THREADS": str(max(1, cores // jobs))}
    return threads | ({"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {})


def _checked(label: str, config: Config, root: Path) -> Trial:
    from trainkit.experiment import run_data
    from trainkit.experiment.build import new_experiment
    from trainkit.launch.attempt import Attempt
    from trainkit.training.ranks import Ranks

    experiment = new_experiment(config, root)
    device, code = Attempt(experiment, Ranks(), None, None).runtime.device, experiment.inputs.code
    if config.mirror:  # a trial's own output is not shown
        sources = experiment.inputs.sources
        is_copied = run_data.is_copied(sources)
        console.say(mirror_notice(config.mirror, run_data.summary(sources), is_copied, experiment.prepared.assets))
    hashes = [code.sha256 if code else None, *sorted(own.sha256 for own in experiment.inputs.functions.values())]
    on_any_gpu = device.type == "cuda" and device.index is None
    return Trial(
        label,
        experiment.config.to_dict(),
        experiment.assets.dataset_revision,
        hashes,
        on_any_gpu,
        experiment.task.declared_metrics,
    )


def _on_folds(label: str, config: Config, root: Path, folds: int) -> list[Trial]:
    """The first fold fixes the keys that follow from the data, such as the steps, so that all folds share them."""
    if "folds" not in DataConfig.KINDS[config.data.kind]:
        raise InputError("--folds is not for a language model. Leave it out, and compare seeds: seed=0,1,2")
    if config.federated:
        raise InputError("--folds is not for a federated job. Sweep its config with federated=false.")
    config.data.folds, config.data.fold = folds, 0
    first = _checked(f"{label} fold=0", config, root)
    others = (load_config(first.config, {"data.fold": fold}) for fold in range(1, folds))
    return [first, *(_checked(f"{label} fold={one.data.fold}", one, root) for one in others)]


def _saved_step(run: RunFolder) -> int:
    return current.step if (current := run.store.current()) else 0


def _code_hashes(run: RunFolder) -> list[str | None]:
    return [run.manifest["code_sha256"], *sorted(run.manifest.get("functions", {}).values())]


def _identity(config: dict[str, Any], data_revision: str, code_sha256: list[str | None]) -> str:
    essential = {key: value for key, value in flatten(config).items() if key not in _INCIDENTAL}
    return sha256_json([essential, data_revision, *code_sha256])


def _find_runs(trials: list[Trial], candidates: list[RunFolder]) -> None:
    runs = [run for run in candidates if run.can_resume]
    runs.sort(key=lambda run: run.manifest["state"] == "completed")  # the last match wins: completed, then newest
    found = {_identity(run.config, run.manifest["data"]["revision"], _code_hashes(run)): run for run in runs}
    for trial in trials:
        trial.run = found.get(trial.identity)


def _launch(trial: Trial, slot: int, jobs: int, root: Path) -> _Job:
    import torch

    numbers = [str(number) for number in range(torch.cuda.device_count())]
    gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",") if "CUDA_VISIBLE_DEVICES" in os.environ else numbers
    share = device_share(slot, jobs, gpus if trial.on_gpu else [], torch.get_num_threads())
    if trial.run and (attempts := trial.run.manifest["attempts"]):
        share["OMP_NUM_THREADS"] = str(attempts[-1]["threads"])  # exact resume needs the same thread count
    # A run that was paused during the evaluation at `stop_at` repeats it, and can pause again only after another step.
    stop_at = trial.stop_at and max(trial.stop_at, _saved_step(trial.run) + 1 if trial.run else 0)
    work: dict[str, Any] = {"run": trial.run and str(trial.run.path), "config": trial.config, "root": str(root)}
    work |= {"stop_at": stop_at, "argv": sys.argv, "config_files": list(map(str, trial.config_files))}
    output = TemporaryFile()  # noqa: SIM115 (closed by _collect)
    program = [sys.executable, "-m", "trainkit.studies.trial", json.dumps(work)]
    pipes: dict[str, Any] = {"stdin": PIPE, "stdout": output, "stderr": output}
    others = set(run_paths(root)) - {trial.run and trial.run.path}
    process = Popen(program, env=os.environ | share, start_new_session=True, **pipes)
    return _Job(trial, slot, process, output, others)


def _ask_to_pause(job: _Job) -> None:
    if job.process.stdin:
        job.process.stdin.close()


def _find_own_run(job: _Job, root: Path) -> None:
    _find_runs([job.trial], [RunFolder(path) for path in run_paths(root) if path not in job.others])


def _collect(job: _Job, root: Path) -> None:
    was_asked = bool(job.process.stdin and job.process.stdin.closed)
    _ask_to_pause(job)
    _find_own_run(job, root)
    with job.output:
        job.output.seek(0)
        printed = job.output.read().decode(errors="replace").strip()
    if job.process.returncode and not was_asked and not job.trial.is_finished:
        killed = job.process.returncode < 0 or not printed
        job.trial.error = "Its process was killed." if killed else printed.splitlines()[-1]
        if "Traceback" in printed:
            console.say(printed[printed.index("Traceback") :])
