"""The end of a run: scoring the checkpoint that commands use, with intervals, and once on the test data."""

import functools
import json
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from trainkit.base import files
from trainkit.base.console import Progress, say
from trainkit.base.errors import InputError, TrainkitError, explain
from trainkit.data.order import Indices
from trainkit.experiment.build import Experiment
from trainkit.experiment.evaluate import OtherData, score_on_other_data, with_base_answers
from trainkit.experiment.load import loaded_from
from trainkit.runs import results
from trainkit.runs.checkpoints.checkpoint import WEIGHTS, Checkpoint
from trainkit.runs.folder import SCORES, RunFolder
from trainkit.runs.metrics_log import plain
from trainkit.tasks.loaded import LoadedModel
from trainkit.training.calibration import calibration_in
from trainkit.training.evaluate import Sums, add_sums, evaluate_all, evaluation_order
from trainkit.training.intervals import spread_of
from trainkit.training.ranks import Ranks
from trainkit.training.runtime import Runtime
from trainkit.training.state import State
from trainkit.training.tensor_files import read_into, stored_tensors

WORST = 48  # wrong examples in results.json
HARDEST = 12  # right ones
MAX_MATRIX = 20  # classes
MAX_POINTS = 600
MAX_CHARACTERS = 2000  # of a text in an example


def store_final_scores(
    experiment: Experiment, model: nn.Module, run: RunFolder, checkpoint: Checkpoint, runtime: Runtime
) -> State:
    """Write scores.json and results.json. Returns the checkpoint's state, with its metrics on all validation data."""
    config = experiment.config
    task = experiment.task
    state = State.from_info(checkpoint.info())
    runtime = replace(runtime, ranks=Ranks())
    read_into(stored_tensors(model, config.model.is_partial), checkpoint.path / WEIGHTS)
    model.to(runtime.device)
    task.calibration = calibration_in(checkpoint.assets())
    loaded = loaded_from(run, checkpoint, model, task)
    scores: dict[str, Any] = {}
    evidence: dict[str, Any] = {}
    with runtime.applied():
        if not config.is_refit:
            sums = None
            if task.keeps_outputs or not state.covers_all:
                with Progress("evaluating", task.val_size) as progress:
                    sums = evaluate_all(task, model, config.train, runtime, progress.advance)
                state = state if state.covers_all else state.measured(task, sums, covers_all=True)
            parts: list[tuple[Indices, Sums]] = []
            spread = spread_of(task, model, sums, config.train, runtime, parts.append)
            scores = {"intervals": spread.intervals(state.metrics, task), **vars(spread)}
            evidence = _evidence(experiment, loaded, [(evaluation_order(task, config.train), sums)] if sums else parts)
        if config.data.test_path:
            try:
                scores["test"] = _test_scores(experiment, loaded, runtime)
            except (TrainkitError, OSError) as error:
                warning = f"data.test_path was not scored. {explain(error)} Then: trainkit eval {run.id} --split test"
                state = replace(state, warnings=[*state.warnings, warning])
    attempts = {"attempts": len(run.manifest["attempts"])}
    evidence |= {"before": state.before, "after": state.after} if state.before else {}
    _write(run, results.FILE, {"schema": results.SCHEMA, **attempts, **evidence})
    _write(run, SCORES, {"schema": 1, **attempts, "warnings": state.warnings, **scores})
    return state


def _write(run: RunFolder, name: str, record: dict[str, Any]) -> None:
    files.write_bytes(run.path / name, json.dumps(plain(record)).encode())


def _evidence(experiment: Experiment, loaded: LoadedModel, parts: list[tuple[Indices, Sums]]) -> dict[str, Any]:
    """What `eval --report` shows beside the figures. `parts` are the examples just scored, with their sums."""
    if not (parts and (loaded.lists_mistakes or experiment.task.generates)):
        return {}
    task = experiment.task
    order = np.concatenate([examples for examples, _ in parts])
    sums = functools.reduce(add_sums, (own for _, own in parts))
    evidence = loaded.details(task, sums)
    if len(evidence.get("confusion", [])) > MAX_MATRIX:
        del evidence["confusion"]
    if experiment.config.train.predictions is False:
        return evidence
    if values := loaded.against_truth(sums):
        evidence["points"] = np.column_stack(values)[:: 1 + len(order) // MAX_POINTS].tolist()
    try:
        for name, count, are_wrong in (("worst", WORST, True), ("hardest", HARDEST, False)):
            examples = loaded.worst_examples(task, sums, order, count, are_wrong)
            evidence[name] = list(map(_shortened, with_base_answers(loaded, examples)))
    except (TrainkitError, OSError) as error:  # such as a photo that has been moved
        say(f"note   The worst examples are not stored for the dashboard. {explain(error)}")
    return evidence


def _shortened(example: dict[str, Any]) -> dict[str, Any]:
    """A text with entities stays whole, since their offsets refer to it."""

    def short(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: short(inner) for name, inner in value.items()}
        half = MAX_CHARACTERS // 2
        return f"{value[:half]} … {value[-half:]}" if isinstance(value, str) and len(value) > MAX_CHARACTERS else value

    whole = {"image", "text"} if "entities" in example else {"image"}
    return {name: value if name in whole else short(value) for name, value in example.items()}


def _test_scores(experiment: Experiment, loaded: LoadedModel, runtime: Runtime) -> dict[str, Any]:
    config = experiment.config.model_copy(deep=True)
    config.train.eval_replies = None if config.train.eval_replies else 0  # a reply to every prompt, or to none
    other = OtherData(str(config.data.test_path), config.data.test_labels)
    scored = score_on_other_data(loaded, config, runtime, other, "test")
    if scored.split == "train":
        raise InputError("The model was trained on that data. Give other data.")
    return {"figures": scored.figures, "intervals": scored.intervals}
