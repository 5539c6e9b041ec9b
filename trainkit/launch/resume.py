"""Continuing a run from its newest sound generation."""

from collections.abc import Collection
from typing import Any

from trainkit.base import console
from trainkit.base.errors import InputError, TrainkitError
from trainkit.base.signals import StopSignals
from trainkit.config.changes import changes, overridden
from trainkit.config.load import Overrides, load_config
from trainkit.config.schema import Config, filled
from trainkit.launch.cluster import Cluster
from trainkit.launch.result import Result
from trainkit.launch.start import leave_if_follower
from trainkit.runs.folder import CONFIG, LOG, RunFolder
from trainkit.runs.generation import Generation
from trainkit.runs.locate import PathLike, choose_run
from trainkit.runs.run import RunWriter

# Keys that stay as they are for the life of a run, by prefix, with the reason.
_FIXED = {
    "model.": "the saved weights belong to that architecture",
    "data.": "a run has one data set",
    "optim.kind": "the saved state belongs to that optimizer",
    "train.eval_examples": "the best checkpoint is chosen on one fixed set",
    "seed": "it names the run",
    "name": "it names the run",
}
_FREE = {"model.dropout", "data.path", "data.val_path", "data.test_path", "data.sha256"}  # data is known by its hash


def resume(
    run: PathLike | None = None,
    overrides: Overrides = (),
    *,
    runs: PathLike | None = None,
    stop_at: int | None = None,
    nproc: int = 1,
) -> Result:
    """What `trainkit resume` does. Left out, `run` is the newest that is unfinished or is being extended."""
    leave_if_follower()
    with Cluster(nproc) as cluster, console.transcript() as transcript:
        extends = bool({"train.steps", "train.epochs", "train.patience"} & overridden(overrides, {}).keys())
        over = ("running", "damaged") if extends else ("running", "damaged", "completed")
        wanted = "run that is not running" if extends else "unfinished run"
        folder = choose_run(run, runs, lambda run: run.kind == "train" and run.state not in over, wanted)
        require_trained(folder, "Run that script again, with resume_id.")
        with RunWriter(folder.path) as writer:
            folder = RunFolder(folder.path)  # read again, now that nobody else can change it
            attempts = folder.manifest["attempts"]
            before = attempts[-1]["config"] if attempts else load_config(folder.path / CONFIG).to_dict()
            config = config_for(folder, before, overrides)
            store = folder.store
            store.recover()
            generation = store.newest_sound()
            if folder.state == "completed" and generation == store.current() and config.to_dict() == before:
                console.say(f"{folder.id} is already complete. To train it further, add a larger train.steps=N.")
                return Result.of(folder.path)

            from trainkit.launch.experiment import build_experiment
            from trainkit.launch.run_data import sources_of

            sources = sources_of(folder, config.data, overridden(overrides, {}), refuse_edits=True)
            experiment = build_experiment(config, sources, generation.path if generation else folder.path / "data")
            if (experiment.binding, experiment.companions.dataset_revision) != (
                store.binding,
                folder.manifest["data"]["revision"],
            ):
                raise TrainkitError(
                    f"The data of {folder.id} no longer gives the tokens that it was trained on. Start a new run."
                )

            from trainkit.launch.attempt import Attempt

            _refuse_going_back(experiment.config, generation)
            attempt = Attempt(experiment, cluster.ranks, generation, stop_at)
            resolved = experiment.config.to_dict()
            with StopSignals() as signals:
                transcript.attach(folder.path / LOG)
                console.say(f"run    {folder.id}, resuming from step {attempt.first_step:,}")
                for key, (old, new) in changes(before, resolved).items():
                    console.say(f"change {key}: {old} -> {new}")
                if generation:
                    store.fall_back_to(generation)
                    _say_if_inexact(attempts[generation.info()["attempt"]], attempt.runtime.describe())
                return attempt.lead(writer, cluster, signals, overridden(overrides, resolved))


def require_trained(run: RunFolder, advice: str) -> None:
    if run.checked_manifest()["kind"] != "train":
        raise InputError(f"{run.id} was written by a script of your own, whose model trainkit does not know. {advice}")


def config_for(run: RunFolder, before: dict[str, Any], overrides: Overrides, free: Collection[str] = ()) -> Config:
    """The run's config with `overrides`, which may change nothing that its checkpoints depend on."""
    config = load_config(run.path / CONFIG, overrides)
    found = changes(before, config.to_dict())
    for key in sorted(found, key=lambda key: key not in overridden(overrides, {})):  # name the key that the user typed
        reason = next((reason for prefix, reason in _FIXED.items() if key.startswith(prefix)), None)
        if reason and key not in {*_FREE, *free}:
            raise InputError(f"{key} cannot change from {found[key][0]} to {found[key][1]}: {reason}. Start a new run.")
    return config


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
