"""`TaskKind`: the interface that each kind of task implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from trainkit.base.user_code import Code
from trainkit.config.schema import Config
from trainkit.data.examples import Targets
from trainkit.data.io.sources import Sources
from trainkit.data.order import Indices
from trainkit.data.splits import Hashes
from trainkit.data.text.bins import Tokens
from trainkit.models.shapes import Shapes
from trainkit.tasks.loaded import LoadedModel
from trainkit.training.task import Batch, Task

Data = TypeVar("Data")  # what `data.datasets.read_dataset` returns for it
BuildModel = Callable[[Shapes], nn.Module]


@dataclass(frozen=True)
class Sharding:
    """How a federated job sends the training data to its volunteers. federated/shards.py describes the encodings."""

    encoding: str = "rows"
    is_contiguous: bool = False  # whether a shard is a run of neighbouring examples, and not every n-th
    tokens: Tokens | None = None  # the text, for the encoding `tokens`
    header: dict[str, Any] = field(default_factory=dict)  # further fields of each shard's header
    job: dict[str, Any] = field(default_factory=dict)  # further fields of the protocol's `job` object
    browser_has_loss: bool = False  # the volunteer's page computes cross-entropy on one target, and no other loss
    targets: tuple[Targets, Targets] | None = None  # of both splits, by which simulated sites are made to differ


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
    facts: dict[str, Any]  # the sizes of the data
    description: str  # the same in words
    label_schema_sha256: str  # of what the model's outputs mean: the tokenizer, or the labels
    assets: dict[str, bytes] = field(default_factory=dict)  # the tokenizer or label files in every checkpoint
    shapes: dict[str, Any] | None = None  # None: the task builds its own model, and sets `model_sha256`
    model_sha256: str | None = None
    output_shape: tuple[int, ...] | None = None  # for one example; a model is checked against it
    sharding: Sharding = field(default_factory=Sharding)
    train_keys: dict[str, Any] = field(default_factory=dict)  # under `train`, resolved from the data
    summary: dict[str, Any] = field(default_factory=dict)  # what `trainkit prepare` reports beside `facts`
    records: Callable[[], Records] | None = None  # None: the task loads its own data


class TaskKind(ABC, Generic[Data]):
    model_class: type[LoadedModel]
    next_command: tuple[str, ...] = ("eval",)  # suggested at the end of a run

    def suits(self, data: Data) -> bool:
        """Whether it should be chosen for this data, when the config names no objective."""
        return True

    @abstractmethod
    def prepare(self, config: Config, data: Data, code: Code | None, build: BuildModel) -> PreparedTask: ...

    @abstractmethod
    def without_data(self, config: Config, code: Code | None, build: Callable[[], nn.Module]) -> Task:
        """The task for callers that supply their own batches: a volunteer, a learner, or `load`."""

    def recognises(self, config: Config, sources: Sources) -> bool:
        """Whether `eval --data` should score these files as this kind, for a model that can do several kinds."""
        return True

    @abstractmethod
    def on_other_data(self, loaded: Any, config: Config, sources: Sources) -> Task:
        """A task whose validation set is the files under `path`, read as the loaded model needs them."""

    def on_own_data(self, loaded: LoadedModel, config: Config, data: Data) -> Task:
        return self.prepare(config, data, None, lambda _: loaded.model).task

    def report(self, task: Any, sums: Mapping[str, Any]) -> dict[str, Any]:
        """What `eval` shows beside the metrics."""
        return {}


class LossOnly(Task):
    """A task with no data: the model, and a loss that compares its outputs with the targets."""

    train_size = val_size = 0

    def __init__(self, build: Callable[[], nn.Module], loss: Callable[[Tensor, Tensor], tuple[Tensor, Tensor | int]]):
        self._build, self._loss = build, loss

    def build_model(self) -> nn.Module:
        return self._build()

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
        return self._loss(model(batch[0]), batch[1])

    def train_batch(self, indices: Sequence[int], epochs: Sequence[int]) -> Batch:
        raise AssertionError("this task has no training data")

    def val_batch(self, indices: Sequence[int]) -> Batch:
        raise AssertionError("this task has no validation data")
