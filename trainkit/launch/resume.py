"""Continuing a run from its newest intact checkpoint."""

import os
from collections.abc import Mapping
from typing import Any

from trainkit.base import console
from trainkit.base.errors import InputError
from trainkit.base.signals import StopSignals
from trainkit.config.changes import changes, overridden
from trainkit.config.load import Overrides
from trainkit.experiment.reopen import config_for, open_run, refuse_going_back
from trainkit.launch.rendezvous import Rendezvous
from trainkit.launch.result import Result
from trainkit.launch.roles import leave_if_follower, new_attempt
from trainkit.runs import requests
from trainkit.runs.checkpoints.checkpoint import Checkpoint
from trainkit.runs.folder import LOG, RunFolder
from trainkit.runs.locate import PathLike, runs_root
from trainkit.runs.lock import is_locked
from trainkit.runs.mirrors.mirror import catch_up, is_mirror, restore
from trainkit.runs.run import RunWriter
from trainkit.runs.trackers.senders import update_trackers

_LENGTH_KEYS = {"train.steps", "train.epochs", "train.patience", "train.stop_past_best", "federated.rounds"}


def resume(
    run: PathLike | None = None,
    overrides: Overrides = (),
    *,
    runs: PathLike | None = None,
    stop_at: int | None = None,
    nproc: int = 1,
    trust_code: bool = False,
) -> Result:
    """What `trainkit resume` does. `run` may be a mirror's address. Default: the newest run that can continue."""
    leave_if_follower()
    with Rendezvous(nproc) as rendezvous:
        if run is not None and is_mirror(os.fspath(run)):
            run = restore(os.fspath(run), runs_root(runs)).path
        extends = bool(_LENGTH_KEYS & overridden(overrides, {}).keys())
        excluded = ("running", "damaged") if extends else ("running", "damaged", "completed")
        wanted = "run that is not running" if extends else "unfinished run"
        folder = open_run(run, runs, trust_code, lambda run: run.can_resume and run.state not in excluded, wanted)
        if folder.kind == "learner":
            raise InputError(
                f"{folder.id} is a learner, which continues from new samples: trainkit learn {folder.id} FILE"
            )
        result = _resume_on_coordinator(folder, overrides, stop_at) if folder.manifest.get("hosted") else None
        return result or continue_run(folder, overrides, rendezvous, stop_at)


def continue_run(
    run: RunFolder, overrides: Overrides, rendezvous: Rendezvous, stop_at: int | None, refuse_edits: bool = True
) -> Result:
    with console.transcript() as transcript, RunWriter(run.path) as writer:
        run = RunFolder(run.path)  # read again, now that nobody else can change it
        config = config_for(run, overrides)
        named = overridden(overrides, {}).keys()
        if (
            config.train.stop_past_best
            and named & {"train.steps", "train.epochs"}
            and "train.stop_past_best" not in named
        ):
            config.train.stop_past_best = False  # the user asks for that many
        if config.is_refit and named & {"train.steps", "train.epochs"} and "train.refit_steps" not in named:
            raise InputError(f"{run.id} is a refit, which stops at train.refit_steps. Raise that too.")
        if run.config_problem():
            writer.write_config(run.config)
        checkpoint = run.store.recover()
        if _is_complete(run, checkpoint) and config.to_dict() == run.config:
            length = (
                "federated.rounds" if config.federated else "train.refit_steps" if config.is_refit else "train.steps"
            )
            console.say(f"{run.id} is already complete. To train it further, add a larger {length}=N.")
            if config.mirror:
                catch_up(run, config.mirror)
            update_trackers(run)
            return Result.of(run.path)

        from trainkit.experiment.inputs import inputs_of

        inputs = inputs_of(run, config, overridden(overrides, {}), refuse_edits, checkpoint)

        from trainkit.experiment.build import reopened_experiment

        experiment = reopened_experiment(run, inputs)
        refuse_going_back(experiment.config, checkpoint)
        attempt = new_attempt(experiment, rendezvous.ranks, checkpoint, stop_at)
        resolved = experiment.config.to_dict()
        with StopSignals() as signals:
            transcript.attach(run.path / LOG)
            console.say(f"run    {run.id}, resuming from step {attempt.first_step:,}")
            for key, (old, new) in changes(run.config, resolved).items():
                console.say(f"change {key}: {old} -> {new}")
            if checkpoint:
                _say_if_inexact(run.manifest["attempts"][checkpoint.info()["attempt"]], attempt.runtime.describe())
            return attempt.lead(writer, rendezvous, signals, overridden(overrides, resolved))


def _is_complete(run: RunFolder, checkpoint: Checkpoint | None) -> bool:
    """False if its last checkpoint was damaged, and an earlier one has replaced it."""
    is_last = checkpoint is not None and checkpoint.result().items() <= run.manifest.items()
    return run.state == "completed" and is_last


def _resume_on_coordinator(run: RunFolder, overrides: Overrides, stop_at: int | None) -> Result | None:
    """Ask the coordinator that hosts the job to resume it. None if no coordinator is running."""
    resolved = config_for(run, overrides).to_dict()  # paths are the caller's, so they are resolved here
    if stop_at is not None and is_locked(run.path):
        raise InputError("--stop-at is not for a job that a coordinator holds. Give federated.rounds=N, or pause it.")
    if (job := resolved["federated"]).get("privacy") and job.get("rounds") != run.config["federated"]["rounds"]:
        console.say("note   More rounds add no privacy budget. A site that has spent its epsilon trains no further.")
    if answer := requests.ask(run, {"do": "resume", "overrides": overridden(overrides, resolved)}):
        who = f"its sites ({console.join_names(job['sites'], 20)})" if job.get("sites") else "its volunteers"
        console.say(f"A coordinator holds {run.id}, and {who} train it. It is {answer['status']}.")
        return Result.of(run.path)
    console.say(
        f"note   No coordinator is running, so local volunteers train. "
        f"For real ones:  trainkit serve coordinator {run.id}"
    )
    return None


def _say_if_inexact(earlier: Mapping[str, Any], now: dict[str, Any]) -> None:
    differences = [
        f"{name} {earlier.get(name)} -> {value}" for name, value in now.items() if earlier.get(name) != value
    ]
    if differences:
        console.say(
            f"note   This attempt computes differently ({', '.join(differences)}). Training continues, "
            "but its weights will not match an uninterrupted run's bit for bit."
        )
    elif now["device"] == "mps":
        console.say("note   An Apple GPU sums in a varying order, so its runs never match bit for bit. CPU runs do.")
