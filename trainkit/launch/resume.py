"""Continuing a run from its newest sound generation."""

import os
from dataclasses import replace
from typing import Any

from trainkit.base import console
from trainkit.base.errors import InputError
from trainkit.base.signals import StopSignals
from trainkit.config.changes import changes, overridden
from trainkit.config.load import Overrides
from trainkit.config.schema import Config, filled
from trainkit.launch.cluster import Cluster
from trainkit.launch.reopen import config_for, open_run
from trainkit.launch.result import Result
from trainkit.launch.start import leave_if_follower
from trainkit.runs.folder import LOG, RunFolder
from trainkit.runs.generation import Generation
from trainkit.runs.locate import PathLike, runs_root
from trainkit.runs.mirror import catch_up, is_mirror, restore
from trainkit.runs.run import RunWriter


def resume(
    run: PathLike | None = None,
    overrides: Overrides = (),
    *,
    runs: PathLike | None = None,
    stop_at: int | None = None,
    nproc: int = 1,
    trust_code: bool = False,
) -> Result:
    """What `trainkit resume` does. `run` may be a mirror's address; left out, it is the newest that can go on."""
    leave_if_follower()
    with Cluster(nproc) as cluster:
        if run is not None and is_mirror(os.fspath(run)):
            run = restore(os.fspath(run), runs_root(runs)).path
        extends = bool({"train.steps", "train.epochs", "train.patience"} & overridden(overrides, {}).keys())
        over = ("running", "damaged") if extends else ("running", "damaged", "completed")
        wanted = "run that is not running" if extends else "unfinished run"
        return carry_on(
            open_run(run, runs, trust_code, lambda run: run.state not in over, wanted), overrides, cluster, stop_at
        )


def carry_on(
    run: RunFolder, overrides: Overrides, cluster: Cluster, stop_at: int | None, refuse_edits: bool = True
) -> Result:
    with console.transcript() as transcript, RunWriter(run.path) as writer:
        run = RunFolder(run.path)  # read again, now that nobody else can change it
        config, store = config_for(run, overrides), run.store
        store.recover()
        generation = store.newest_sound()
        if run.state == "completed" and generation == store.current() and config.to_dict() == run.config:
            console.say(f"{run.id} is already complete. To train it further, add a larger train.steps=N.")
            if config.mirror:
                catch_up(run, config.mirror)
            return Result.of(run.path)

        from trainkit.launch.build import build_experiment, inputs_of

        inputs = inputs_of(run, config, overridden(overrides, {}), refuse_edits)
        experiment = build_experiment(config, replace(inputs, kept=generation.path) if generation else inputs)
        if (experiment.binding, experiment.companions.dataset_revision) != (
            store.binding,
            run.manifest["data"]["revision"],
        ):
            raise InputError(
                f"The data of {run.id} no longer gives the examples that it was trained on. Start a new run."
            )

        from trainkit.launch.attempt import Attempt

        _refuse_going_back(experiment.config, generation)
        attempt = Attempt(experiment, cluster.ranks, generation, stop_at)
        resolved = experiment.config.to_dict()
        with StopSignals() as signals:
            transcript.attach(run.path / LOG)
            console.say(f"run    {run.id}, resuming from step {attempt.first_step:,}")
            for key, (old, new) in changes(run.config, resolved).items():
                console.say(f"change {key}: {old} -> {new}")
            if generation:
                store.fall_back_to(generation)
                _say_if_inexact(run.manifest["attempts"][generation.info()["attempt"]], attempt.runtime.describe())
            return attempt.lead(writer, cluster, signals, overridden(overrides, resolved))


def _refuse_going_back(config: Config, generation: Generation | None) -> None:
    if generation and filled(config.train.steps) < generation.step:
        raise InputError(
            f"train.steps is {config.train.steps:,}, and the run is already at step {generation.step:,}. "
            "Give more steps, or go back first with `trainkit rollback --to STEP`."
        )


def _say_if_inexact(earlier: dict[str, Any], now: dict[str, Any]) -> None:
    differences = [
        f"{name} {earlier.get(name)} -> {value}" for name, value in now.items() if earlier.get(name) != value
    ]
    if differences:
        console.say(
            f"note   This attempt computes differently ({', '.join(differences)}). Training goes on, "
            "but its weights will not be bit for bit those of an unbroken run."
        )
