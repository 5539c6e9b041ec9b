"""Training a run's setting again, on its training and validation data together."""

from dataclasses import replace

from trainkit.base import console
from trainkit.base.errors import InputError
from trainkit.config.changes import overridden
from trainkit.config.load import Overrides, load_config
from trainkit.config.schema import Config
from trainkit.data import fitted, transformers_files
from trainkit.data.datasets import read_dataset
from trainkit.experiment.inputs import inputs_of
from trainkit.experiment.reopen import config_for, open_run
from trainkit.launch.rendezvous import Rendezvous
from trainkit.launch.result import Result
from trainkit.launch.roles import leave_if_follower
from trainkit.launch.start import start
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import PathLike, command
from trainkit.runs.manifest import ParentRecord
from trainkit.training.calibration import calibration_in


def refit(
    run: PathLike | None = None,
    overrides: Overrides = (),
    *,
    runs: PathLike | None = None,
    nproc: int = 1,
    trust_code: bool = False,
) -> Result:
    """What `trainkit refit` does. It makes a new run. Default `run`: the newest that is complete."""
    leave_if_follower()
    with Rendezvous(nproc) as rendezvous, console.transcript() as transcript:
        parent = open_run(run, runs, trust_code, lambda run: not _refusal(run), "completed run to refit")
        if refusal := _refusal(parent):
            raise InputError(f"{parent.id} {refusal}")
        checkpoint = parent.store.find("default")
        assets = checkpoint.assets()
        config = _config(parent, config_for(parent, overrides), checkpoint.step)
        inputs = inputs_of(parent, config, overridden(overrides, {}), False, checkpoint, from_start=True)
        if fitted.FILE in assets and (transformers_files.FILE in assets or not config.model.pretrained):
            own = {name: content for name, content in assets.items() if name != fitted.FILE}
            inputs = replace(inputs, data=read_dataset(config, inputs.sources, own, is_new=True))  # to fit on all rows
        result = Result.of(parent.path)
        record: ParentRecord = {
            "run_id": parent.id,
            "figures": {"val_loss": result.val_loss, **result.figures},
            "intervals": parent.scores.get("intervals", {}),
            "calibration": dict(calibration_in(assets)),
        }
        return start(inputs, rendezvous, transcript, parent.path.parent, None, overrides, {"parent": record})


def _refusal(run: RunFolder) -> str | None:
    if run.kind != "train" or run.config.get("task"):
        return "is a job, a learner or a task of your own. Only a run on data.path can be trained on all its data."
    if run.config["train"].get("refit_steps"):
        return "was trained on all its data already."
    return None if run.state == "completed" else f"is {run.state}. Complete it first: {command('resume', run.path)}"


def _config(parent: RunFolder, config: Config, used_step: int) -> Config:
    """It stops at the point of the schedule where the parent's model is from, after as many epochs."""
    sizes = dict(parent.manifest["data"])
    unit = "examples" if "train_examples" in sizes else "tokens"
    train, val = (int(str(sizes[f"{side}_{unit}"])) for side in ("train", "val"))
    growth = 1 if parent.manifest["data"].get("split", {}).get("has_folds") else 1 + val / train
    keys = {
        "name": f"refit-{config.name[:190]}",  # so that no prefix of the parent's id matches this run
        "objective": config.task_kind if config.data.is_labelled else config.objective,
        "data": {"folds": None, "fold": None},
        "optim": {"warmup": round(growth * (config.optim.warmup or 0))},
        "train": dict.fromkeys(["patience", "stop_past_best", "default_checkpoint"])
        | {"steps": round(growth * config.train.steps), "refit_steps": round(growth * used_step)},
    }
    return load_config(config.to_dict(), keys)
