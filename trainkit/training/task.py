"""`Task`: the interface through which the loop gets its data, model and loss."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from trainkit.base.devices import to_device
from trainkit.data.mixture import Mixture
from trainkit.data.order import Indices
from trainkit.models.extras import Extras, checked_extras
from trainkit.runs.metrics import Metric
from trainkit.training.calibration import Calibration
from trainkit.training.ranks import Ranks

Batch = tuple[Tensor, ...]  # the first dimension of each tensor is the batch
NO_TARGET = -100


def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The built-in tasks' loss: its sum over the targets, and their count."""
    total = F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), ignore_index=NO_TARGET, reduction="sum")
    return total, (targets != NO_TARGET).sum()


def measure_with_accuracy(logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    total, count = cross_entropy(logits, targets)
    return {"loss": total, "acc": (logits.argmax(-1).flatten() == targets.flatten()).sum(), "count": count}


class Task(ABC):
    """Data, a model and a loss. Subclass it, and name the class in a config as `task: file.py:Name`.

    The global random generators are seeded before each method is called, so a task may use them freely.
    It should keep no other state that changes.
    """

    train_size: int  # examples in one epoch
    val_size: int
    declared_metrics: Sequence[Metric] = ()  # which way each of the figures is better, and how it is shown
    tokens_per_example: int | None = None
    loss_ceiling: float = math.inf  # a mean loss above it counts as divergence
    prefetch: bool = False  # call `train_batch` ahead of the step, in threads. It must then use no global generator.
    # Whether mixed precision may also apply to evaluation on a GPU, and to the weights that FSDP gathers.
    tolerates_16_bits: bool = False
    moves_batches: bool = False  # `loss` and `measure` get their batch on the CPU, and move what they need
    keeps_outputs: bool = False  # `measure` lists each example's outputs, and `figures_of_part` uses them
    # It generates replies in `measure`, which then gets larger batches and lists their indices as `examples`.
    generates: bool = False
    calibration: Mapping[str, Any] = MappingProxyType({})  # the latest from `fit_calibration`
    evaluates_at_start: bool = False  # at step 0, as a run from a model.pretrained always does
    source_mixture: Mixture | None = None  # if its examples are from several sources
    whole_batch: "WholeBatchTask | None" = None  # what computes the loss, if that needs all of a batch at once

    @abstractmethod
    def build_model(self) -> nn.Module:
        """A newly initialised model."""

    @abstractmethod
    def train_batch(self, indices: Sequence[int], epochs: Sequence[int]) -> Batch:
        """The training examples with these indices. `epochs` holds the epoch of each example."""

    @abstractmethod
    def val_batch(self, indices: Sequence[int]) -> Batch:
        """The validation examples with these indices."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
        """The loss summed over the batch's targets, and their count. The trainer divides after summing all parts."""

    def loss_with_extras(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int, Extras]:
        """A user's `loss` may return a third value: an auxiliary loss, or a dict with that and metrics to log."""
        returned: Sequence[Any] = self.loss(model, batch)
        total, count, *extras = returned
        return total, count, checked_extras(extras[0], "The task's `loss`") if extras else {}

    def roll_out(self, model: nn.Module, batch: Batch, step: int, ranks: Ranks) -> tuple[Batch, dict[str, float]]:
        """For a task that learns from the model's own outputs: the batch that `loss` gets, and figures to log."""
        return batch, {}

    def measure(self, model: nn.Module, batch: Batch) -> Mapping[str, Any]:
        """Sums over a validation batch: `loss`, `count`, and any others, each reported as `val_<name>` over `count`."""
        total, count, _ = self.loss_with_extras(model, batch)
        return {"loss": total, "count": count}

    def figures(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        """The metrics to report, computed from the sums over the examples evaluated."""
        return {f"val_{name}": value / sums["count"] for name, value in sums.items() if name != "count"}

    def validation_warnings(self, sums: Mapping[str, Any]) -> list[str]:
        """Reasons why the metrics from these sums may flatter the model. `run` and `eval` print them."""
        return []

    def fit_calibration(self, sums: Mapping[str, Any]) -> Calibration:
        """A correction of the model's outputs. It is fitted before `figures`, and stored with the weights."""
        return {}

    def val_groups(self) -> tuple[ArrayLike, str]:
        """For each validation example, a value that related ones share; and what those values are, in the plural."""
        return range(self.val_size), "examples"

    def figures_of_part(self, sums: Mapping[str, Any]) -> Callable[[Indices], dict[str, Any]]:
        """With `keeps_outputs`: a function from some positions in the lists of `sums` to those examples' metrics."""
        raise NotImplementedError

    def items(self) -> list[dict[str, Any]]:
        """Fixed validation items, each with its `reference`, on which to show the model's output."""
        return []

    def predict(self, model: nn.Module) -> list[Any]:
        """The model's output on each of `items`."""
        return []

    def answers(self, sums: Mapping[str, Any]) -> dict[str, str]:
        """For a task that generates: an evaluation's replies, by the SHA-256 of their prompts. Step 0's are stored."""
        return {}

    def predict_file(self, model: nn.Module, path: Path) -> Sequence[Any]:
        """For `trainkit predict`: a prediction for each input in a file or folder, as a value or a dict of values.

        The model is in evaluation mode, and no gradients are recorded.
        """
        raise NotImplementedError


class WholeBatchTask(Task):
    """A task whose loss ties the examples of a batch together, as in-batch negatives do.

    The trainer gives `whole_batch_loss` all of them, however `micro_batch` and the ranks divide the batch.
    """

    @property
    def whole_batch(self) -> "WholeBatchTask":  # type: ignore[override]
        return self

    @abstractmethod
    def embed(self, model: nn.Module, batch: Batch) -> Tensor:
        """The model's output for some examples, with a row for each. Its other dimensions must not depend on which."""

    @abstractmethod
    def whole_batch_loss(self, embeddings: Tensor, batch: Batch) -> tuple[Tensor, Tensor | int]:
        """The summed loss and its count, from all the examples' rows. It must use no parameter that trains."""

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
        return self.whole_batch_loss(self.embed(model, batch), batch)


class LanguageTask(Task):
    """Your own data and loss for the language model that the config's `model` block describes.

    The model takes tokens (batch, time), and returns logits (batch, time, vocabulary).
    """

    build_pretrained: Callable[[], nn.Module]  # trainkit sets it

    def build_model(self) -> nn.Module:
        return self.build_pretrained()


def placed(task: Task, batch: Batch, device: torch.device) -> Batch:
    return batch if task.moves_batches else tuple(to_device(part, device) for part in batch)
