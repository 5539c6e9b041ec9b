"""What the tasks' files share: the base of the built-in tasks, and what `prepare` returns."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

from trainkit.config.schema import Config
from trainkit.data.choose_split import KeptSplit
from trainkit.data.examples import Targets
from trainkit.data.order import Indices
from trainkit.data.splits import Hashes
from trainkit.data.text.bins import Tokens
from trainkit.models.shapes import Shapes
from trainkit.runs.metrics import Metric
from trainkit.training.task import Batch, Task

BatchLoss = Callable[[nn.Module, Batch], tuple[Tensor, Tensor | int]]
BuildModel = Callable[[Shapes], nn.Module]


@dataclass(frozen=True)
class ShardFormat:
    """How a federated job sends the training data to its volunteers. federated/protocol/shards.py has the encodings."""

    encoding: str = "rows"
    is_contiguous: bool = False  # whether a shard is a run of neighbouring examples, and not every n-th
    tokens: Tokens | None = None  # the text, for the encoding `tokens`
    header: dict[str, Any] = field(default_factory=dict)  # further fields of each shard's header
    job: dict[str, Any] = field(default_factory=dict)  # further fields of the protocol's `job` object


@dataclass(frozen=True)
class Records:
    """The training split in the units that differential privacy protects. None depends on another, or on its place."""

    unit: str  # what one of them is called
    hashes: Hashes
    # The examples of some records, given a step from which to derive their augmentation, or None for evaluation.
    batch: Callable[[Indices, int | None], Batch]


@dataclass(frozen=True)
class PreparedTask:
    """A task with its data, and what a run records of them."""

    task: Task
    revision: str  # a hash of the data
    sizes: dict[str, Any]  # of the data
    description: str  # the same in words
    label_schema_sha256: str  # of what the model's outputs mean: the tokenizer, or the labels
    assets: dict[str, bytes] = field(default_factory=dict)  # the tokenizer or label files in every checkpoint
    shapes: dict[str, Any] | None = None  # None: the task builds its own model, and sets `model_sha256`
    model_sha256: str | None = None
    output_shape: tuple[int, ...] | None = None  # for one example; a model is checked against it
    config: Config | None = None  # with the objective and its keys, if they follow from the data
    summary: dict[str, Any] = field(default_factory=dict)  # what `trainkit prepare` reports beside `sizes`
    split: KeptSplit | None = None


class BuiltInTask(Task):
    """A task whose model the config describes. It has no data until a subclass gives it some."""

    train_size = val_size = 0
    has_plain_cross_entropy = False  # whether the loss is the unweighted cross-entropy of one target an example

    def __init__(self, config: Config, build: Callable[[], nn.Module]) -> None:
        self.config = config
        self._build = build

    def build_model(self) -> nn.Module:
        return self._build()

    def train_batch(self, indices: Sequence[int], epochs: Sequence[int]) -> Batch:
        raise AssertionError("this task has no training data")

    def val_batch(self, indices: Sequence[int]) -> Batch:
        raise AssertionError("this task has no validation data")

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
        raise AssertionError("this task's loss needs its data")

    def records(self) -> Records:
        raise AssertionError("this task has no training data")

    def shard_format(self) -> ShardFormat:
        return ShardFormat()

    def label_order(self) -> tuple[Targets, Targets] | None:
        """For each training and each validation example, a number by which like labels sort together."""
        return None


class LossOnly(BuiltInTask):
    """For callers that supply their own batches."""

    def __init__(self, config: Config, build: Callable[[], nn.Module], loss: BatchLoss) -> None:
        super().__init__(config, build)
        self._loss = loss

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
        return self._loss(model, batch)


def with_defaults(config: Config, metric: Metric, epochs: float) -> Config:
    """A copy with the metric that chooses the best checkpoint and with the run's length, unless it has its own."""
    config = config.model_copy(deep=True)
    train = config.train
    train.metric = train.metric or metric.name
    if not (train.steps or train.epochs or config.federated):
        train.epochs = epochs
    return config


def in_turn(kinds: Sequence[Hashable], count: int) -> list[int]:
    """The indices of `count` examples, taken from each kind in turn, and at random within it."""
    seen = Counter[Hashable]()
    turns = []
    for index in np.random.default_rng(0).permutation(len(kinds)).tolist():
        seen[kinds[index]] += 1
        turns.append((seen[kinds[index]], index))
    return [index for _, index in sorted(turns)[:count]]


def one_group_warning(task: Task) -> list[str]:
    groups, unit = task.val_groups()
    if not unit.startswith("values of ") or len(np.unique(groups)) > 1:
        return []
    name = unit.removeprefix("values of ")
    return [f"These examples all have one {name}. The intervals are for that one, and another may differ far more."]
