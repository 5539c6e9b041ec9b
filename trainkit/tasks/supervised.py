"""What the tasks share that predict one target from a table's row or an image. Each supplies an `Objective`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.base.user_code import Code
from trainkit.config.fixed_keys import config_for_other_data
from trainkit.config.load import Overrides, absolute
from trainkit.config.schema import Config, DataConfig
from trainkit.data import labelled, tables
from trainkit.data.labelled import (
    Examples,
    LabelledData,
    Processor,
    RawExamples,
    Targets,
    encode_inputs,
    read_labelled,
    read_unlabelled,
)
from trainkit.data.order import Indices
from trainkit.data.sources import Sources, gather
from trainkit.models.shapes import output_size
from trainkit.runs.locate import PathLike, short_path
from trainkit.tasks.kind import BuildModel, LossOnly, PreparedTask, Sharding, TaskKind
from trainkit.tasks.loaded import LoadedModel, Prediction
from trainkit.tasks.tensor_spec import TensorSpec, fixed_shape
from trainkit.training.task import Batch, Task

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

    def __init__(self, processor: Processor) -> None:
        self.processor = processor

    @staticmethod
    @abstractmethod
    def suits(labels: list[str]) -> bool:
        """Whether these labels call for it, when the config names no objective."""

    @staticmethod
    def strata(labels: list[str]) -> list[str]:
        """For each example, its group. The validation set takes the same share of every group."""
        return [""] * len(labels)

    @classmethod
    @abstractmethod
    def fit(cls, data: LabelledData, train_rows: Indices) -> Self:
        """With a new codebook, made from the training rows."""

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
    def loss(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | int]:
        """The sum over the examples, and their count."""

    @abstractmethod
    def measure(self, outputs: Tensor, targets: Tensor) -> Mapping[str, Tensor | float]:
        """Sums over the examples, with `loss` and `count`."""

    @abstractmethod
    def metrics(self, sums: Mapping[str, float]) -> dict[str, float]: ...

    def report(self, outputs: Callable[[], Tensor], targets: Targets) -> dict[str, Any]:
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


class SupervisedTask(Task):
    def __init__(
        self, objective: Objective, train: Examples, val: Examples, build: Callable[[], nn.Module], rows_at_once: int
    ) -> None:
        self.objective, self.train, self.val = objective, train, val
        self.train_size, self.val_size, self.loss_ceiling = len(train), len(val), objective.loss_ceiling
        self._build, self._rows_at_once = build, rows_at_once
        self._shown = np.unique(np.linspace(0, self.val_size - 1, ITEMS).astype(np.int64))

    def build_model(self) -> nn.Module:
        return self._build()

    def train_batch(self, indices: Sequence[int], epochs: Sequence[int]) -> Batch:
        return _batch(self.train, np.array(indices))

    def val_batch(self, indices: Sequence[int]) -> Batch:
        return _batch(self.val, np.array(indices))

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
        return self.objective.loss(model(batch[0]), batch[1])

    def measure(self, model: nn.Module, batch: Batch) -> Mapping[str, Tensor | float]:
        return self.objective.measure(model(batch[0]), batch[1])

    def figures(self, sums: Mapping[str, float]) -> dict[str, float]:
        return self.objective.metrics(sums) | {"val_examples": int(sums["count"])}

    def items(self) -> list[dict[str, Any]]:
        pairs = zip(self.val.rows[self._shown].tolist(), self.val.targets(self._shown).tolist(), strict=True)
        return [self.val.show(row) | self.objective.reference(target) for row, target in pairs]

    def predict(self, model: nn.Module) -> list[Any]:
        """Without what has an entry for every class, which would make the files large."""
        predictions = self.objective.predictions(outputs_on(model, self.val, self._shown, self._rows_at_once))
        return [{key: value for key, value in one.items() if not isinstance(value, dict)} for one in predictions]

    def report(self, model: nn.Module) -> dict[str, Any]:
        everything = np.arange(self.val_size)
        return self.objective.report(
            lambda: outputs_on(model, self.val, everything, self._rows_at_once), self.val.targets(everything)
        )


class Predictor(LoadedModel):
    """A model that predicts from rows or images."""

    objective_class: type[Objective]

    @cached_property
    def processor(self) -> Processor:
        return Processor.from_bytes(self.assets[labelled.FILE])

    @cached_property
    def objective(self) -> Objective:
        return self.objective_class(self.processor)

    def predict(self, source: PathLike, overrides: Overrides = ()) -> list[Prediction]:
        """For each row or image in a file, folder or glob: its place as `input`, and the prediction."""
        config = config_for_other_data(self.config.to_dict(), overrides)
        raw = read_unlabelled(config.data, gather(absolute(str(source), Path.cwd()), "path"), self.processor)
        examples = encode_inputs(raw.inputs, self.processor, config.data.decimal)
        outputs = outputs_on(self.model, examples, np.arange(len(examples)), config.train.rows_at_once)
        pairs = zip(raw.places, self.objective.predictions(outputs), strict=True)
        return [{"input": place, **prediction} for place, prediction in pairs]

    def batch_spec(self) -> list[TensorSpec]:
        inputs = TensorSpec("inputs", torch.float32, fixed_shape(*self.info["shapes"]["input_shape"]))
        return [inputs, self.objective.describe().spec]

    def encode_targets(self, given: Any) -> Any:
        return self.objective.encode_batch(given)

    def decode_output(self, output: Any) -> Any:
        return self.objective.decode_output(output)

    def as_row(self, prediction: Prediction, for_csv: bool) -> dict[str, Any]:
        return {"input": short_path(prediction["input"]), **self.objective.as_row(prediction, for_csv)}


class SupervisedKind(TaskKind[LabelledData]):
    def __init__(self, model_class: type[Predictor]) -> None:
        self.model_class, self._objective = model_class, model_class.objective_class

    def suits(self, data: LabelledData) -> bool:
        return self._objective.suits(data.raw.labels)

    def prepare(self, config: Config, data: LabelledData, code: Code | None, build: BuildModel) -> PreparedTask:
        train_rows, val_rows = data.split(self._objective.strata(data.raw.labels))
        objective = self._objective(data.processor) if data.processor else self._objective.fit(data, train_rows)
        processor, target, sources = objective.processor, objective.describe(), data.sources
        examples = _encoded(data.raw, objective, data.config)
        train, val = replace(examples, rows=train_rows), replace(examples, rows=val_rows)
        if "val_path" in sources:
            raw = read_labelled(data.config, sources["val_path"], sources.get("val_labels"), "val", processor)
            val = _encoded(raw, objective, data.config)
        shapes = {"input_shape": list(train.inputs(np.zeros(1, np.int64)).shape[1:]), **target.shapes}
        return PreparedTask(
            SupervisedTask(objective, train, val, lambda: build(shapes), config.train.rows_at_once),
            data.revision,
            {"train_examples": len(train), "val_examples": len(val), **target.shapes, **shapes},
            f"{len(train):,} training and {len(val):,} validation examples {target.words}\n"
            f"       {_inputs_in_words(processor)}",
            target.sha256,
            {labelled.FILE: processor.to_bytes()},
            shapes,
            output_shape=(output_size(shapes),),
            sharding=_sharding(processor, target),
            summary={
                **({"labels": processor.labels} if processor.labels else {}),
                "preprocessing": processor.preprocessing,
            },
        )

    def without_data(self, config: Config, code: Code | None, build: Callable[[], nn.Module]) -> Task:
        return LossOnly(build, self._objective.loss)

    def on_other_data(self, loaded: Predictor, config: Config, sources: Sources) -> Task:
        raw = read_labelled(config.data, sources["path"], sources.get("labels"), "test", loaded.processor)
        examples = _encoded(raw, loaded.objective, config.data)
        return SupervisedTask(loaded.objective, examples, examples, lambda: loaded.model, config.train.rows_at_once)

    def report(self, task: SupervisedTask, model: nn.Module) -> dict[str, Any]:
        return task.report(model)


@torch.no_grad()
def outputs_on(model: nn.Module, examples: Examples, indices: Indices, rows_at_once: int) -> Tensor:
    """(examples, outputs), in float32 on the CPU. The model should be in evaluation mode."""
    device = next(model.parameters()).device
    parts = np.array_split(indices, -(-len(indices) // rows_at_once))
    return torch.cat([model(torch.from_numpy(examples.inputs(part)).to(device)).float().cpu() for part in parts])


def _batch(examples: Examples, indices: Indices) -> Batch:
    return torch.from_numpy(examples.inputs(indices)), torch.from_numpy(examples.targets(indices))


def _encoded(raw: RawExamples, objective: Objective, data: DataConfig) -> Examples:
    examples = encode_inputs(raw.inputs, objective.processor, data.decimal)
    return replace(examples, targets_by_row=objective.encode_file(raw, data))


def _inputs_in_words(processor: Processor) -> str:
    if processor.columns:
        return tables.describe(processor.columns)
    return f"images of {' x '.join(map(str, processor.preprocessing['shape']))}"


def _sharding(processor: Processor, target: TargetDescription) -> Sharding:
    how = processor.preprocessing
    if not (target.is_class and how.get("dtype") == "uint8" and len(processor.labels) <= 256):  # not all are bytes
        return Sharding(browser_has_loss=target.is_class)
    image = {key: how[key] for key in ("shape", "mean", "std")}
    return Sharding(
        "pixels", header=image, job={"picture": image | {"labels": processor.labels}}, browser_has_loss=True
    )
