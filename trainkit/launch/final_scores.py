"""The end of a run: scoring the checkpoint that commands use, with intervals, and once on the test data."""

from dataclasses import replace
from typing import Any

from torch import nn

from trainkit.base.console import Progress
from trainkit.base.errors import InputError, TrainkitError, explain
from trainkit.experiment.build import Experiment
from trainkit.experiment.evaluate import OtherData, score_on_other_data
from trainkit.experiment.load import loaded_from
from trainkit.runs.checkpoint import WEIGHTS, Checkpoint
from trainkit.runs.folder import RunFolder
from trainkit.training.calibration import calibration_in
from trainkit.training.evaluate import evaluate_all
from trainkit.training.intervals import spread_of
from trainkit.training.ranks import Ranks
from trainkit.training.runtime import Runtime
from trainkit.training.state import State
from trainkit.training.tensor_files import read_into, stored_tensors


def final_scores(
    experiment: Experiment, model: nn.Module, run: RunFolder, checkpoint: Checkpoint, runtime: Runtime
) -> tuple[State, dict[str, Any]]:
    """The checkpoint's state, with its metrics on the whole validation set; and the contents of scores.json."""
    config = experiment.config
    task = experiment.task
    state = State.from_info(checkpoint.info())
    runtime = replace(runtime, ranks=Ranks())
    read_into(stored_tensors(model, config.model.is_partial), checkpoint.path / WEIGHTS)
    model.to(runtime.device)
    task.calibration = calibration_in(checkpoint.assets())
    scores: dict[str, Any] = {}
    with runtime.applied():
        if not config.is_refit:
            sums = None
            if task.keeps_outputs or not state.covers_all:
                with Progress("evaluating", task.val_size) as progress:
                    sums = evaluate_all(task, model, config.train, runtime, progress.advance)
                state = state if state.covers_all else state.measured(task, sums, covers_all=True)
            spread = spread_of(task, model, sums, config.train, runtime)
            scores = {"intervals": spread.intervals(state.metrics, task), **vars(spread)}
        if config.data.test_path:
            try:
                scores["test"] = _test_scores(experiment, model, run, checkpoint, runtime)
            except (TrainkitError, OSError) as error:
                warning = f"data.test_path was not scored. {explain(error)} Then: trainkit eval {run.id} --split test"
                state = replace(state, warnings=[*state.warnings, warning])
    return state, scores


def _test_scores(
    experiment: Experiment, model: nn.Module, run: RunFolder, checkpoint: Checkpoint, runtime: Runtime
) -> dict[str, Any]:
    config = experiment.config.model_copy(deep=True)
    config.train.eval_replies = None if config.train.eval_replies else 0  # a reply to every prompt, or to none
    loaded = loaded_from(run, checkpoint, model, experiment.task)
    other = OtherData(str(config.data.test_path), config.data.test_labels)
    scored = score_on_other_data(loaded, config, runtime, other, "test")
    if scored.split == "train":
        raise InputError("The model was trained on that data. Give other data.")
    return {"figures": scored.figures, "intervals": scored.intervals}
