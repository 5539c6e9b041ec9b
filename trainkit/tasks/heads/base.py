"""`Head`: all that depends on the kind of output. A head's file names its subclass `HEAD`."""

import importlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainkit.base import units
from trainkit.base.errors import InputError, suggestion
from trainkit.base.hashing import sha256_json
from trainkit.config.objectives import OBJECTIVES
from trainkit.config.schema import Config
from trainkit.data.examples import Targets
from trainkit.data.fitted import Fitted
from trainkit.data.order import Indices
from trainkit.data.preprocessor import Preprocessor, RawExamples
from trainkit.data.table.spellings import matcher
from trainkit.runs.metrics import Metric
from trainkit.tasks.loaded import Prediction
from trainkit.tasks.tensor_spec import TensorSpec
from trainkit.training.calibration import Calibration, calibration_in

Loss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor | int]]
Measured = Mapping[str, NDArray[Any]]  # each array has a row for each example
Threshold = float | Mapping[str, float]  # a probability; or one for each of some labels


@dataclass(frozen=True)
class MainMetric:
    """The metric by which `learn` judges a candidate."""

    metric: Metric
    name: str  # in a sentence
    scale: float = 1.0  # the change that --tolerance 1 stands for

    @property
    def key(self) -> str:
        return self.metric.short_name

    def worsening(self, before: Mapping[str, float], after: Mapping[str, float]) -> float:
        """On the scale of --tolerance. It is negative if `after` is better."""
        return self.metric.sign * (after[self.key] - before[self.key]) / self.scale

    def format(self, value: float) -> str:
        return f"{value:.1%}" if self.metric.is_share else units.significant(value)

    def format_change(self, change: float) -> str:
        if not self.metric.is_share:
            return units.significant(change)
        points = round(100 * change, 6)
        return units.plural(int(points), "point") if points == int(points) else f"{points:g} points"


class Head(ABC):
    """What a label means: how it becomes a target, how outputs are scored, and how they become predictions.

    A model's `outputs` are its logits. Its `scores` are what `activation` makes of them.
    """

    declared_metrics: ClassVar[Sequence[Metric]]
    score_name: ClassVar[str] = "probabilities"  # in an export
    picks_one_label: ClassVar[bool] = False  # whether the prediction is the label with the highest score
    loss_ceiling = math.inf  # a mean loss above it counts as divergence

    def __init__(self, fitted: Fitted, config: Config, calibration: Calibration | None = None) -> None:
        self.fitted = fitted
        self.calibration = calibration or {}  # of its model's outputs, with any threshold
        self.labels = fitted.labels
        self.config = config
        self.loss = self.loss_function(config)

    # Before there is a model

    @staticmethod
    def evidence(raw: RawExamples) -> str | None:
        """Why the labels call for this head, when the config names no objective. Classes need no reason."""
        return None

    @staticmethod
    def unlabelled(raw: RawExamples, known: Sequence[str]) -> list[int]:
        """The examples to skip. `known` are the labels that a model already has."""
        return raw.missing_labels(known)

    @staticmethod
    def strata(raw: RawExamples, known: Sequence[str]) -> list[str]:
        """For each example, its group. The validation set takes the same share of every group."""
        return [""] * len(raw.places)

    @staticmethod
    @abstractmethod
    def fit(raw: RawExamples, rows: Indices, preprocessor: Preprocessor[Any]) -> Fitted:
        """The inputs' preprocessor, with what the training `rows` teach of the target."""

    def resolve_keys(self, raw: RawExamples, rows: Indices) -> dict[str, Any]:
        """The keys under `train` whose values depend on the labels of the training `rows`."""
        return {}

    # The model's outputs

    @abstractmethod
    def describe(self) -> str:
        """Words to follow "N examples"."""

    def model_shapes(self) -> dict[str, Any]:
        """The size of the output, as `classes` or `outputs`."""
        return {"classes": len(self.labels)}

    def sha256(self) -> str:
        """Of what the outputs mean."""
        return sha256_json(self.labels)

    @abstractmethod
    def activation(self) -> nn.Module:
        """From outputs to scores, with the calibration. `predict`, the server and the ONNX export use this module."""

    @abstractmethod
    def fit_calibration(self, outputs: Tensor, targets: Tensor) -> Calibration:
        """From the outputs on validation examples."""

    def linear_part(self) -> tuple[float, Tensor]:
        """The scale and the offsets that `activation` applies first. An export may fold them into the last layer."""
        return self.calibration.get("scale", 1.0), torch.zeros(len(self.labels))

    def for_export(self, threshold: Threshold | None = None) -> Calibration:
        """The calibration, with `threshold` and with what else the config decides about a prediction."""
        if threshold is not None:
            raise InputError("A threshold is for a model with two classes or with tags. Leave it out.")
        return self.calibration

    def decision_rule(self) -> str:
        """For an export's README: how scores become a prediction, if not in the usual way."""
        return ""

    @property
    def score_scale(self) -> float:
        """The size of a large difference between two scores."""
        return 1.0

    @abstractmethod
    def predictions(self, scores: Tensor) -> list[Prediction]: ...

    @abstractmethod
    def as_row(self, prediction: Prediction, for_csv: bool) -> dict[str, Any]:
        """The columns in which `trainkit predict` prints a prediction."""

    def as_columns(self, prediction: Prediction) -> dict[str, Any]:
        """A row of the DataFrame that `predict` returns."""
        own = {name: value for name, value in prediction.items() if name not in ("input", "ids", "probabilities")}
        return own | {f"p({label})": value for label, value in prediction.get("probabilities", {}).items()}

    def learnt_from_data(self) -> list[str]:
        """What it reveals of the training data."""
        return [units.plural(len(self.labels), "class name")]

    # Targets

    @abstractmethod
    def target_spec(self) -> TensorSpec: ...

    @abstractmethod
    def encode(self, values: Sequence[Any], places: list[str]) -> Targets:
        """Labels as a program or a JSON file gives them. `places` are for messages."""

    @abstractmethod
    def targets(self, raw: RawExamples) -> Targets: ...

    @abstractmethod
    def encode_batch(self, given: Any) -> Any:
        """The targets that a program gives to `Learner.train`."""

    @abstractmethod
    def reference(self, target: Any) -> dict[str, Any]:
        """An example's true target, as the dashboard's items hold it."""

    # Loss and metrics

    @staticmethod
    @abstractmethod
    def loss_function(config: Config) -> Loss:
        """From outputs and targets to the loss summed over the examples, and their count. It needs no data."""

    @property
    def has_plain_cross_entropy(self) -> bool:
        """Whether the loss is the unweighted cross-entropy of one target."""
        return False

    @abstractmethod
    def measure(self, outputs: Tensor, targets: Tensor) -> Measured:
        """Of the calibrated predictions, on the CPU. It has each example's `loss`, `true` and `predicted`."""

    def counts(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        """The sums, beside `count`, that its metrics name as their denominators."""
        return {}

    @abstractmethod
    def figures(self, measured: Measured) -> dict[str, Any]: ...

    @abstractmethod
    def warnings(self, measured: Measured, independent: int) -> list[str]:
        """Reasons why the metrics may flatter the model. The examples count for as many as are `independent`."""

    def details(self, measured: Measured) -> dict[str, Any]:
        """What `eval` shows beside the metrics."""
        return {}

    def in_own_unit(self, measured: Measured) -> tuple[NDArray[np.float64], NDArray[np.float64]] | None:
        """The predicted values and the true ones, if they are quantities."""
        return None

    # For `learn`

    @abstractmethod
    def main_metric(self) -> MainMetric: ...

    @abstractmethod
    def unlikely(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """For each example, whether the model all but rules out its target."""

    def recalls(self, measured: Measured) -> dict[str, tuple[int, int]]:
        """For each label that occurs: its examples that are predicted right, and all its examples."""
        return {}

    def infer(self, outputs: Tensor) -> Tensor:
        """The outputs as `Learner.infer` returns them."""
        return outputs


def head_class(objective: str) -> type[Head]:
    head: type[Head] = importlib.import_module(f"trainkit.tasks.heads.{OBJECTIVES[objective].head}").HEAD
    return head


def head_of(config: Config, assets: Mapping[str, bytes]) -> Head:
    """A trained model's."""
    return head_class(config.task_kind)(Fitted.from_assets(assets), config, calibration_in(assets))


class Calibrated(nn.Module):
    """From outputs to probabilities."""

    offsets: Tensor

    def __init__(self, scale: float, offsets: Tensor, last: nn.Module) -> None:
        super().__init__()
        self.scale = scale
        self.register_buffer("offsets", offsets)
        self.last = last

    def forward(self, outputs: Tensor) -> Any:
        return self.last(outputs * self.scale + self.offsets.to(outputs.device))


def thresholds_by_index(threshold: Mapping[str, float], labels: list[str]) -> dict[int, float]:
    find = matcher(labels)
    found = {}
    for label, value in threshold.items():
        if (index := find(label)) is None:
            raise InputError(f"The threshold names {label!r:.80}, which is no label.{suggestion(label, labels)}")
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1:
            raise InputError(f"A threshold is a probability above 0 and below 1, such as 0.2. {value!r:.80} is not.")
        found[index] = float(value)
    return found


def sort_keys(targets: Targets) -> Targets:
    """One number for each example, by which those with like targets come together."""
    return targets if targets.ndim == 1 else np.asarray(targets.argmax(1))


def numbered(count: int) -> list[str]:
    """Names for the examples of a batch, in messages."""
    return [f"Example {number}" for number in range(count)]


def label_figures(labels: list[str], right: Indices, true: Indices, predicted: Indices) -> dict[str, dict[str, Any]]:
    """From each label's counts: of the examples that have it and are predicted to, that have it, and predicted to."""
    counts = zip(labels, right.tolist(), true.tolist(), predicted.tolist(), strict=True)
    return {
        label: {
            "precision": hits / said if said else None,
            "recall": hits / support if support else None,
            "f1": 2 * hits / (said + support) if said + support else None,
            "support": support,
        }
        for label, hits, support, said in counts
    }


def macro_f1(right: Indices, true: Indices, predicted: Indices) -> float | None:
    """The mean over the labels that occur or are predicted."""
    occurs = true + predicted > 0
    return float(np.mean(2 * right[occurs] / (true + predicted)[occurs])) if occurs.any() else None
