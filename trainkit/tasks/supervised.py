"""What the tasks share that predict one target from a table's row or an image. Each supplies an `Objective`."""

import math
import os
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.base import units
from trainkit.base.console import Progress, join_names
from trainkit.base.errors import InputError
from trainkit.base.seeding import derive_seed
from trainkit.base.user_code import Code
from trainkit.config.data import DataConfig
from trainkit.config.fixed_keys import config_for_other_data
from trainkit.config.load import Overrides, absolute
from trainkit.config.schema import Config
from trainkit.data import labelled
from trainkit.data.examples import Examples, Targets
from trainkit.data.image.augment import Augmentation
from trainkit.data.io.sources import Sources, gather
from trainkit.data.labelled import (
    LabelledData,
    Processor,
    RawExamples,
    encode_inputs,
    read_labelled,
    read_unlabelled,
)
from trainkit.data.order import Indices
from trainkit.data.splits import Hashes
from trainkit.data.table.columns import kind_of, layout_of
from trainkit.data.table.leaks import leak_warnings
from trainkit.data.table.table import Table, column_key
from trainkit.models.families import family_of
from trainkit.models.shapes import output_size
from trainkit.runs.locate import PathLike, short_path
from trainkit.tasks.encoder_outputs import ExamplesTask
from trainkit.tasks.kind import BuildModel, LossOnly, PreparedTask, Records, Sharding
from trainkit.tasks.loaded import LoadedModel, Prediction
from trainkit.tasks.tensor_spec import TensorSpec, fixed_shape
from trainkit.training.evaluate import Sums
from trainkit.training.task import Batch, Task

Loss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor | int]]

ITEMS = 60  # validation examples whose predictions are stored at each evaluation


@dataclass(frozen=True)
class MainMetric:
    """The metric by which `learn` judges a candidate."""

    key: str  # among the metrics, without `val_`
    name: str
    unit: float  # the change that --tolerance 1 stands for; negative if lower is better
    format: Callable[[float], str]
    format_change: Callable[[float], str]

    def worsening(self, before: Mapping[str, float], after: Mapping[str, float]) -> float:
        """On the scale of --tolerance. It is negative if `after` is better."""
        return (before[self.key] - after[self.key]) / self.unit


@dataclass(frozen=True)
class TargetDescription:
    words: str  # to follow "N examples"
    shapes: dict[str, int]  # the size of the model's output: `classes` or `outputs`
    sha256: str  # of what the outputs mean
    spec: TensorSpec
    main_metric: MainMetric
    is_class: bool = False


class Objective(ABC):
    """What a label means: how it becomes a target, how outputs are scored, and how they become predictions."""

    loss_ceiling = math.inf  # a mean loss above it counts as divergence

    def __init__(self, processor: Processor, config: Config) -> None:
        self.processor = processor

    @staticmethod
    @abstractmethod
    def suits(labels: list[str]) -> bool:
        """Whether these labels call for it, when the config names no objective."""

    @staticmethod
    def strata(labels: list[str]) -> list[str]:
        """For each example, its group. The validation set takes the same share of every group."""
        return [""] * len(labels)

    @staticmethod
    @abstractmethod
    def fit(data: LabelledData, train_rows: Indices, preprocessing: dict[str, Any]) -> Processor:
        """The inputs' preprocessing, with what the training rows teach of the target."""

    @staticmethod
    def resolve_keys(config: Config, processor: Processor, train_labels: list[str]) -> dict[str, Any]:
        """The keys under `train` whose values depend on the labels."""
        return {}

    def data_warnings(self, labels: list[str], config: Config) -> list[str]:
        return []

    @abstractmethod
    def warnings(self, sums: Sums) -> list[str]:
        """Reasons why the metrics may flatter the model."""

    def by_class(self, sums: Sums) -> dict[str, tuple[int, int]]:
        """For each class, if there are any: the examples that are predicted right, and all its examples."""
        return {}

    @abstractmethod
    def describe(self) -> TargetDescription: ...

    @abstractmethod
    def encode(self, values: Sequence[Any], places: list[str]) -> Targets:
        """Labels as a program or a JSON file gives them. `places` are for messages."""

    def encode_file(self, raw: RawExamples, data: DataConfig) -> Targets:
        return self.encode(raw.labels, raw.places)

    def encode_batch(self, given: Any) -> Any:
        """The targets that a program gives to `Learner.train`."""
        values = np.asarray(given).ravel().tolist()
        return self.encode(values, [f"Example {number}" for number in range(len(values))])

    @staticmethod
    @abstractmethod
    def loss_function(config: Config) -> Loss:
        """From outputs and targets to the loss summed over the examples, and their count. It needs no data."""

    @abstractmethod
    def measure(self, outputs: Tensor, targets: Tensor) -> Mapping[str, Any]:
        """Sums over the examples, with `loss` and `count`; and lists with a value for each example."""

    @abstractmethod
    def metrics(self, sums: Mapping[str, Any]) -> dict[str, Any]: ...

    def report(self, sums: Sums) -> dict[str, Any]:
        """What `eval` shows beside the metrics."""
        return {}

    @abstractmethod
    def unlikely(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """For each example, whether the model all but rules out its target."""

    def decode_output(self, outputs: Tensor) -> Tensor:
        return outputs

    @abstractmethod
    def predictions(self, outputs: Tensor) -> list[Prediction]: ...

    @abstractmethod
    def as_row(self, prediction: Prediction, for_csv: bool) -> dict[str, Any]: ...

    @abstractmethod
    def reference(self, target: Any) -> dict[str, Any]:
        """An example's true target, as the dashboard's items hold it."""


class SupervisedTask(ExamplesTask):
    def __init__(
        self, objective: Objective, train: Examples, val: Examples, build: Callable[[], nn.Module], config: Config
    ) -> None:
        super().__init__(train, val, build, config)
        self.objective, self.loss_ceiling, self._loss = (
            objective,
            objective.loss_ceiling,
            objective.loss_function(config),
        )
        self.prefetch = config.data.kind == "images" and bool(config.data.augment or objective.processor.pretrained)
        self.data_warnings: list[str] = []
        self._shown = np.unique(np.linspace(0, self.val_size - 1, ITEMS).astype(np.int64))

    def train_batch(self, indices: Sequence[int], epochs: Sequence[int]) -> Batch:
        names, seed = self.config.data.augment, self.config.seed
        examples = zip(indices, epochs, strict=True)
        changes = [Augmentation(names, derive_seed(seed, "augment", *one)) for one in examples] if names else []
        return _batch(self.train, np.array(indices), changes)

    def val_batch(self, indices: Sequence[int]) -> Batch:
        return _batch(self.val, np.array(indices))

    def records(self, unit: str, hashes: Hashes) -> Records:
        def batch(indices: Indices, step: int | None) -> Batch:
            if step is None or not (names := self.config.data.augment):
                return _batch(self.train, indices)
            seeds = (derive_seed(self.config.seed, "augment", content, step) for content in hashes[indices].tolist())
            return _batch(self.train, indices, [Augmentation(names, seed) for seed in seeds])

        return Records(unit, hashes, batch)

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
        return self._loss(self._forward(model)(batch[0]), batch[1])

    def measure(self, model: nn.Module, batch: Batch) -> Mapping[str, Any]:
        return self.objective.measure(self._forward(model)(batch[0]), batch[1])

    def figures(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        return self.objective.metrics(sums) | {"val_examples": int(sums["count"])}

    def items(self) -> list[dict[str, Any]]:
        pairs = zip(self.val.rows[self._shown].tolist(), self.val.targets(self._shown).tolist(), strict=True)
        return [self.val.show(row) | self.objective.reference(target) for row, target in pairs]

    def predict(self, model: nn.Module) -> list[Any]:
        """Without what has an entry for every class, which would make the files large."""
        outputs = outputs_on(model, self.val, self._shown, self.rows_at_once, self._forward(model))
        predictions = self.objective.predictions(outputs)
        return [{key: value for key, value in one.items() if not isinstance(value, dict)} for one in predictions]

    def validation_warnings(self, sums: Mapping[str, Any]) -> list[str]:
        return [*self.data_warnings, *self.objective.warnings(dict(sums))]

    def _forward(self, model: nn.Module) -> Callable[[Tensor], Tensor]:
        return partial(model, is_encoded=True) if self.is_encoded else model


class Predictor(LoadedModel):
    """A model that predicts from rows or images."""

    objective_class: type[Objective]

    @cached_property
    def processor(self) -> Processor:
        return Processor.from_assets(self.assets)

    @cached_property
    def objective(self) -> Objective:
        return self.objective_class(self.processor, self.config)

    def predict(self, source: PathLike, overrides: Overrides = ()) -> list[Prediction]:
        """For each row or image in a file, folder or glob: its place as `input`, any `ids`, and the prediction."""
        config = config_for_other_data(self.config.to_dict(), overrides)
        is_there = os.path.exists(Path(source).expanduser())  # noqa: PTH110 (Path raises on a long name)
        if self.processor.columns and not is_there and not re.search(r"[*[]|\?.*\.\w+$|://", str(source)):
            names = join_names([column["name"] for column in self.processor.columns], 12)
            raise InputError(f"There is no file at {str(source)!r:.200}. Give a table with the columns: {names}.")
        raw = read_unlabelled(config.data, gather(absolute(str(source), Path.cwd()), "path"), self.processor)
        examples = encode_inputs(raw.inputs, self.processor, config.data)
        with Progress("predicting", len(examples)) as progress:

            def forward(inputs: Tensor) -> Tensor:
                progress.advance(len(inputs))
                outputs: Tensor = self.model(inputs)
                return outputs

            outputs = outputs_on(self.model, examples, np.arange(len(examples)), config.train.rows_at_once, forward)
        ids = _id_columns(raw, self.processor)
        return [
            {"input": raw.places[row], **({"ids": {name: ids[name][row] for name in ids}} if ids else {}), **prediction}
            for row, prediction in enumerate(self.objective.predictions(outputs))
        ]

    def details(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        return self.objective.report(dict(sums))

    def batch_spec(self) -> list[TensorSpec]:
        inputs = TensorSpec("inputs", torch.float32, fixed_shape(*self.info["shapes"]["input_shape"]))
        return [inputs, self.objective.describe().spec]

    def encode_targets(self, given: Any) -> Any:
        return self.objective.encode_batch(given)

    def decode_output(self, output: Any) -> Any:
        return self.objective.decode_output(output)

    def as_row(self, prediction: Prediction, for_csv: bool) -> dict[str, Any]:
        row = self.objective.as_row(prediction, for_csv)
        ids = {
            f"{name} (id)" if name in ("input", *row) else name: one for name, one in prediction.get("ids", {}).items()
        }
        return {"input": short_path(prediction["input"]), **ids, **row}


class SupervisedKind:
    def __init__(self, model_class: type[Predictor]) -> None:
        self.model_class, self._objective = model_class, model_class.objective_class

    def suits(self, data: LabelledData) -> bool:
        return self._objective.suits(data.raw.labels)

    def prepare(self, config: Config, data: LabelledData, code: Code | None, build: BuildModel) -> PreparedTask:
        train_rows, val_rows = data.split(self._objective.strata(data.raw.labels))
        is_sample = bool(config.federated and config.federated.validates_on_whole_sample)
        fitted, fitted_rows = data, train_rows
        if config.splits_off_sample and not data.processor:
            fitted = data.validation_part()
            fitted_rows = np.arange(len(fitted.raw.labels))
        with _explaining_sample(fitted is not data):
            processor = data.processor or self._fit(config, fitted, fitted_rows, is_sample or fitted is not data)
        train_keys = self._objective.resolve_keys(config, processor, [fitted.raw.labels[row] for row in fitted_rows])
        if fitted is not data:
            data = data.read_with(processor)
        config = config.model_copy(update={"train": config.train.model_copy(update=train_keys)})
        objective, val_raw = self._objective(processor, config), data.raw
        target = objective.describe()
        with _explaining_sample(fitted is not data):
            examples = _encoded(data.raw, objective, data.config)
        train, val = replace(examples, rows=train_rows), replace(examples, rows=val_rows)
        if val_files := data.sources.get("val_path"):
            val_raw = read_labelled(data.config, val_files, data.sources.get("val_labels"), "val", processor)
            val = _encoded(val_raw, objective, data.config)
        sizes = {**target.shapes, "input_shape": list(train.inputs(np.zeros(1, np.int64)).shape[1:])}
        is_indexed = processor.preprocessing.get("encoding") == "indexed"
        shapes = sizes | ({"layout": layout_of(processor.preprocessing)} if is_indexed else {})
        if processor.pretrained and processor.labels and processor.labels == processor.pretrained.labels:
            shapes["keeps_head"] = True
        task = SupervisedTask(objective, train, val, lambda: build(shapes), config)
        task.data_warnings = objective.data_warnings(data.raw.labels, config)
        if len(val) and not is_sample:  # nothing trains on a sample
            task.data_warnings += _leaks(data.raw, train_rows, val_raw, val.rows, processor, data.config.label)
        sharding = _sharding(processor, target.is_class and not config.train.class_weights)
        return PreparedTask(
            task,
            data.revision,
            {"train_examples": len(train), "val_examples": len(val), **sizes},
            f"{len(train):,} training and {len(val):,} validation examples {target.words}\n"
            f"       {_inputs_in_words(processor)}",
            target.sha256,
            {labelled.FILE: processor.to_bytes()},
            shapes,
            output_shape=(output_size(shapes),),
            sharding=replace(sharding, targets=(train.targets_by_row[train.rows], val.targets_by_row[val.rows])),
            train_keys=train_keys,
            summary={
                **({"labels": processor.labels} if processor.labels else {}),
                "preprocessing": processor.preprocessing,
            },
            records=lambda: task.records("row" if processor.columns else "image", data.hashes()[train_rows]),
        )

    def _fit(self, config: Config, data: LabelledData, rows: Indices, is_sample: bool) -> Processor:
        encoding = family_of(config).table_encoding
        preprocessing = data.fit_preprocessing(rows, encoding, config.model.context, is_sample)
        return replace(self._objective.fit(data, rows, preprocessing), pretrained=data.pretrained)

    def without_data(self, config: Config, code: Code | None, build: Callable[[], nn.Module]) -> Task:
        loss = self._objective.loss_function(config)
        return LossOnly(config, build, lambda model, batch: loss(model(batch[0]), batch[1]))

    def on_other_data(self, loaded: Predictor, config: Config, sources: Sources) -> Task:
        raw = read_labelled(config.data, sources["path"], sources.get("labels"), "test", loaded.processor)
        examples = _encoded(raw, loaded.objective, config.data)
        return SupervisedTask(loaded.objective, examples, examples, lambda: loaded.model, config)


@contextmanager
def _explaining_sample(is_fitted_on_sample: bool) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if not is_fitted_on_sample:
            raise
        raise InputError(
            f"{error}\nUnder federated.privacy the labels and the columns come from the validation set, which "
            "stands for the public sample. Raise data.val_fraction, or give a sample as data.val_path."
        ) from None


@torch.no_grad()
def outputs_on(
    model: nn.Module, examples: Examples, indices: Indices, rows_at_once: int, forward: Callable[[Tensor], Tensor]
) -> Tensor:
    """(examples, outputs), in float32 on the CPU. The model should be in evaluation mode."""
    device = next(model.parameters()).device
    parts = np.array_split(indices, -(-len(indices) // rows_at_once))
    return torch.cat([forward(torch.from_numpy(examples.inputs(part)).to(device)).float().cpu() for part in parts])


def _batch(examples: Examples, indices: Indices, augmentations: Sequence[Augmentation] = ()) -> Batch:
    return torch.from_numpy(examples.inputs(indices, augmentations)), torch.from_numpy(examples.targets(indices))


def _encoded(raw: RawExamples, objective: Objective, data: DataConfig) -> Examples:
    examples = encode_inputs(raw.inputs, objective.processor, data)
    return replace(examples, targets_by_row=objective.encode_file(raw, data))


def _id_columns(raw: RawExamples, processor: Processor) -> dict[str, list[str]]:
    """Those that this file has, by name."""
    if not isinstance(table := raw.inputs, Table):
        return {}
    return {table.names[key]: table.cells[key] for key in processor.preprocessing.get("ids", []) if key in table.cells}


def _leaks(
    train: RawExamples, train_rows: Indices, val: RawExamples, val_rows: Indices, processor: Processor, label: str
) -> list[str]:
    if not (isinstance(train.inputs, Table) and isinstance(val.inputs, Table)):
        return []
    tables = train.inputs.select(train_rows.tolist()), val.inputs.select(val_rows.tolist())
    return leak_warnings(*tables, column_key(label), processor.preprocessing)


def _inputs_in_words(processor: Processor) -> str:
    if processor.columns:
        kinds = Counter(map(kind_of, processor.columns))
        return f"{units.plural(kinds.total(), 'input column')}: " + ", ".join(
            f"{n} {kind}" for kind, n in kinds.items()
        )
    return f"images of {' x '.join(map(str, processor.preprocessing['shape']))}"


def _sharding(processor: Processor, is_plain_cross_entropy: bool) -> Sharding:
    how = processor.preprocessing
    fits_in_bytes = how.get("dtype") == "uint8" and len(processor.labels) <= 256
    if not (is_plain_cross_entropy and fits_in_bytes):
        return Sharding(browser_has_loss=is_plain_cross_entropy)
    image = {key: how[key] for key in ("shape", "mean", "std")}
    return Sharding(
        "pixels", header=image, job={"picture": image | {"labels": processor.labels}}, browser_has_loss=True
    )
