"""Scoring a checkpoint on the whole validation set, on the test set, or on other data."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.base import console
from trainkit.base.console import Progress
from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_bytes, sha256_file
from trainkit.config.changes import overridden
from trainkit.config.data import DataConfig
from trainkit.config.fixed_keys import SCORING_KEYS, config_for_other_data
from trainkit.config.load import Overrides, absolute, is_url, load_config
from trainkit.config.objectives import OBJECTIVES
from trainkit.config.schema import Config
from trainkit.data.datasets import gather_for, read_dataset
from trainkit.data.io.sources import SourceFile, Sources, config_key, gather, list_files
from trainkit.data.layout import other_images, with_layout
from trainkit.data.preprocessor import SplitFiles
from trainkit.data.table.rows import RawRows
from trainkit.experiment.load import config_of, load, load_stored, revision_of
from trainkit.experiment.plain_export import read_plain_export
from trainkit.experiment.pretrained import open_model
from trainkit.experiment.reopen import config_for
from trainkit.experiment.run_data import kept_split, sources_of
from trainkit.runs.checkpoints.checkpoint import WEIGHTS
from trainkit.runs.folder import RunFolder
from trainkit.runs.metrics import to_records
from trainkit.runs.predictions import base_answers
from trainkit.tasks import task_module
from trainkit.tasks.loaded import LoadedModel
from trainkit.tasks.supervised import SupervisedTask
from trainkit.training.evaluate import Sums, evaluate_all, evaluation_order, figures_of
from trainkit.training.intervals import Spread, spread_of
from trainkit.training.ranks import Ranks
from trainkit.training.runtime import Runtime
from trainkit.training.task import Task

_EXTERNAL_MODEL_KEYS = ("model.context", "data.encoding", "device", "train.micro_batch", "train.threads", *SCORING_KEYS)


@dataclass(frozen=True)
class OtherData:
    path: str
    labels: str | None

    def sources(self, data: DataConfig) -> Sources:
        places = {"path": self.path, "labels": self.labels}
        if data.kind == "images" and not self.labels:
            places["path"], places["labels"] = other_images(absolute(self.path, Path.cwd()), data)
        elif data.kind == "audio":
            found = with_layout(data.model_copy(update={"path": absolute(self.path, Path.cwd()), "test_path": None}))
            places["path"] = found.test_path or found.location
        return {
            key: gather_for(data, absolute(place, Path.cwd()), f"test_{key}") for key, place in places.items() if place
        }


@dataclass(frozen=True)
class Scored:
    """A model's result on a task's validation set."""

    loaded: LoadedModel
    task: Task
    config: Config
    runtime: Runtime
    sums: Sums
    figures: dict[str, Any]
    spread: Spread
    split: str = "val"  # val, test or other; or train, for files that the model was trained on

    @property
    def intervals(self) -> dict[str, list[float]]:
        return self.spread.intervals(self.figures, self.task)

    @property
    def warnings(self) -> list[str]:
        seen = "The model was trained on this data, so these figures say nothing of new data."
        return ([seen] if self.split == "train" else []) + self.task.validation_warnings(self.sums)

    def mistakes(self, count: int) -> list[dict[str, Any]]:
        order = evaluation_order(self.task, self.config.train)
        return with_base_answers(self.loaded, self.loaded.worst_examples(self.task, self.sums, order, count, True))

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.loaded.origin(),
            "split": self.split,
            **self.figures,
            "intervals": self.intervals,
            "weights_sha256": self.loaded.info["weights_sha256"],
            **self.loaded.details(self.task, self.sums),
            "declared_metrics": to_records(self.task.declared_metrics),
            "warnings": self.warnings,
        }


def with_base_answers(loaded: LoadedModel, examples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each prompt that its run's base model replied to gets that reply, as `base`."""
    answers = base_answers(loaded.run.path) if loaded.run else {}
    found = (answers.get(sha256_bytes(example.get("prompt", "").encode())) for example in examples)
    return [example | ({} if base is None else {"base": base}) for example, base in zip(examples, found, strict=True)]


def evaluate_run(
    run: RunFolder, overrides: Overrides, checkpoint: str, split: str, other: OtherData | None, threshold: Any = None
) -> Scored:
    if other:
        config = config_for_other_data(run.config, overrides, ["data.language"])
    else:
        config = config_for(run, overrides, SCORING_KEYS)
        if "train.eval_replies" not in overridden(overrides, {}) and (split == "test" or not config.train.eval_replies):
            config.train.eval_replies = None  # the task's default
    if "device" not in overridden(overrides, {}) and config.device != "cpu":
        config.device = "auto"  # the run may have come from a machine with other devices
    if other and split == "test":
        raise InputError("Give --data or --split test, not both.")
    if split == "test":
        if not run.listing():
            raise InputError(f"The task of {run.id} brings its own data. Only its validation set can be scored.")
        if config.data.test_path is None:
            raise InputError(f"{run.id} has no data.test_path. Add data.test_path=PATH, or use --data PATH.")
        other = OtherData(config.data.test_path, config.data.test_labels)
    elif other:
        split = "other"
    elif config.is_refit:
        parent = f" Its parent's figures stand for it: trainkit eval {run.parent['run_id']}" if run.parent else ""
        raise InputError(f"{run.id} was trained on all its data. Score it on new data, with --data PATH.{parent}")
    runtime = Runtime.choose(config, Ranks())
    loaded = load(run.path, checkpoint, device=str(runtime.device))
    loaded = loaded if threshold is None else loaded.with_threshold(threshold)
    if not other:
        return score(loaded, task_on_own_data(run, loaded, config, overrides), config, runtime)
    return score_on_other_data(loaded, config, runtime, other, split)


def score_on_other_data(loaded: LoadedModel, config: Config, runtime: Runtime, other: OtherData, split: str) -> Scored:
    sources = other.sources(config.data)
    task = task_on_other_data(loaded, config, sources)
    is_seen = loaded.run and (_was_trained_on(loaded.run, sources["path"], config) or _has_own_rows(loaded.run, task))
    return replace(score(loaded, task, config, runtime), split="train" if is_seen else split)


def _has_own_rows(run: RunFolder, task: Task) -> bool:
    """Whether most of a table's rows are in the run's copy of its data.path. Rows that recur by chance do not count."""
    if not (
        isinstance(task, SupervisedTask) and isinstance(task.val_raw, RawRows) and (run.path / "data/path").is_dir()
    ):
        return False
    config = load_config(run.config)
    if config.federated:
        return False
    try:
        with console.silenced():
            files = SplitFiles("train", gather(str(run.path / "data/path"), "path"))
            own = task.head.fitted.preprocessor.read(files, config.data)
    except InputError:
        return False
    rows = task.val_raw.hashes()
    distinct = set(zip(*own.table.cells.values(), strict=True))
    return bool(len(distinct) > 0.8 * len(own.places) and np.isin(rows, own.hashes()).mean() > 0.9)


def _was_trained_on(run: RunFolder, files: list[SourceFile], config: Config) -> bool:
    """Whether most of these files are among those of its data.path. One .npz can hold the test images as well."""
    listing = run.listing() or {}
    keys = ("path", "val_path") if config.is_refit else ("path",)
    listed = (entry for key, entries in listing.items() if config_key(key) in keys for entry in entries)
    known = {sha256 for name, sha256, _ in listed if not name.endswith(".npz")}
    is_sample = bool(config.federated and config.federated.validates_on_whole_sample)
    return not is_sample and 2 * sum(file.sha256 in known for file in files) > len(files)


def task_on_own_data(run: RunFolder, loaded: LoadedModel, config: Config, overrides: Overrides) -> Task:
    """The run's data, read with the loaded checkpoint's own tokenizer or labels."""
    sources = sources_of(run, config.data, overridden(overrides, {}), refuse_edits=False)
    data = read_dataset(config, sources, loaded.assets | kept_split(run), is_new=False)
    return loaded.task_on_own_data(config, data)


def evaluate_model(
    name: str, overrides: Overrides, checkpoint: str, other: OtherData | None, trust_code: bool, threshold: Any = None
) -> Scored:
    """A model from the Hub, a Hugging Face folder or an export."""
    if other is None:
        raise InputError(f"{name} is not a run, so it has no validation set. Name the data to score: --data PATH")
    if not is_url(other.path):  # a wrong path is refused before any download
        list_files(Path(absolute(other.path, Path.cwd())), "test_path")
    free = ["data.label", "data.language"]
    if exported := read_plain_export(folder := Path(name).expanduser()):
        config = config_for_other_data(exported.config.to_dict(), overrides, free)
        runtime = Runtime.choose(config, Ranks())
        loaded = load(folder, checkpoint, device=str(runtime.device), trust_code=trust_code)
        loaded.info["weights_sha256"] = sha256_file(folder / WEIGHTS)
    else:
        stored = open_model(name, revision_of(checkpoint), None)
        config = config_of(stored)
        if stored.data:
            config = config_for_other_data(config.to_dict(), overrides, free)
        else:
            config = _language_model_config(config, overrides, name)
        runtime = Runtime.choose(config, Ranks())
        loaded = load_stored(stored, runtime.device, trust_code)
        loaded.info["weights_sha256"] = stored.weights.sha256  # it reads every byte, and only this report shows it
    loaded = loaded if threshold is None else loaded.with_threshold(threshold)
    return score_on_other_data(loaded, config.resolved(1), runtime, other, "other")


def _language_model_config(own: Config, overrides: Overrides, name: str) -> Config:
    if unsupported := overridden(overrides, {}).keys() - set(_EXTERNAL_MODEL_KEYS):
        raise InputError(f"{min(unsupported)} does not apply to {name}. These do: {', '.join(_EXTERNAL_MODEL_KEYS)}.")
    keys: dict[str, Any] = {"model": {"pretrained": name}, "train": {"micro_batch": 2}}
    if overridden(overrides, {}).keys() & set(SCORING_KEYS):
        keys["data"] = {"kind": "chat", "path": Path.cwd()}  # a placeholder
    config = load_config(keys, overrides)
    config.model = load_config({"model": own.model.network() | config.model.network()}).model
    return config


def score(loaded: LoadedModel, task: Task, config: Config, runtime: Runtime) -> Scored:
    with runtime.applied(), Progress("evaluating", task.val_size) as progress:
        sums = evaluate_all(task, loaded.model, config.train, runtime, progress.advance)
        spread = spread_of(task, loaded.model, sums, config.train, runtime)
    return Scored(loaded, task, config, runtime, sums, figures_of(task, sums), spread)


def task_on_other_data(loaded: LoadedModel, config: Config, sources: Sources) -> Task:
    """A language model is scored on pairs, on chats or on plain text: the first of these that the files hold."""
    own = OBJECTIVES[config.task_kind]
    names = [name for name in reversed(OBJECTIVES) if OBJECTIVES[name].has_same_outputs(own)]
    tasks = (task_module(name).on_other_data(loaded, config, sources) for name in names)
    return next(task for task in tasks if task is not None)
