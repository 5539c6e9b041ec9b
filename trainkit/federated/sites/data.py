"""A site's task: from its own files, read as the job's sample was; or, in a simulation, from part of one file.

Under differential privacy, where a record goes depends on its own hash alone. So data sets that differ in one record
give training sets that differ in one record at most.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from trainkit.base.errors import InputError
from trainkit.config.schema import Config
from trainkit.data.datasets import gather_all, read_dataset
from trainkit.data.examples import Targets
from trainkit.data.order import Indices, scramble
from trainkit.data.splits import Hashes, uniform
from trainkit.tasks import task_module
from trainkit.tasks.base import BuiltInTask, PreparedTask, Records
from trainkit.training.task import Batch, Task


def read_site(config: Config, assets: Mapping[str, bytes], build: Callable[[], nn.Module]) -> PreparedTask:
    """`assets` are the sample's labels, columns or tokenizer. Data that does not fit them is refused.

    Under differential privacy nothing is held out yet: `private_task` does that.
    """
    sources = gather_all(config.data)
    if config.job.privacy:
        if config.data.val_size:
            raise InputError(
                "Under differential privacy, data.val_size would let one record push another out of the held-back "
                "set. Use data.val_fraction or data.val_path."
            )
        sources.setdefault("val_path", [])
        config = config.model_copy(update={"federated": config.job.model_copy(update={"privacy": None})})
    try:
        data = read_dataset(config, sources, assets, is_new=False)
        return task_module(config.task_kind).prepare(config, data, {}, lambda _: build())
    except InputError as error:
        raise InputError(
            f"{config.data.path} cannot train this job. {error}\n"
            "The job's sample fixes the columns, the labels and the tokenizer. Make your data match it. Or the "
            "job's owner has to make a new job, from a sample that has the same columns and labels as your data."
        ) from None


def private_task(prepared: PreparedTask, held_back: float | None) -> "RecordTask":
    """A site's records, less the fraction `held_back`. With None, the site has a validation set of its own."""
    records = _built_in(prepared).records()
    return RecordTask(prepared.task, records, np.arange(len(records.hashes)), held_back)


def split_into_sites(prepared: PreparedTask, count: int, skew: float) -> list[Task]:
    """Parts of equal size. The fraction `skew` of the examples is split in the order of the labels, or of the file."""
    task = prepared.task
    if task.train_size < count:
        raise InputError(f"There are {task.train_size:,} training examples for {count} sites. Use fewer sites.")
    targets = _built_in(prepared).label_order() or (np.arange(task.train_size), np.arange(task.val_size))
    train_parts = _parts(targets[0], count, skew)
    val_parts = _parts(targets[1], count, skew)
    return [_Part(task, train, val) for train, val in zip(train_parts, val_parts, strict=True)]


def split_into_private_sites(
    prepared: PreparedTask, sample: PreparedTask, count: int, skew: float, held_back: float
) -> list[Task]:
    """Parts of about equal size. The fraction `skew` is split by where each label ranks among the `sample`'s."""
    records = _built_in(prepared).records()
    positions = uniform(records.hashes, "site")
    own = _built_in(prepared).label_order()
    public = _built_in(sample).label_order()
    if own and public:
        ranks = _ranks(own[0], public[1], records.hashes)
        positions = np.where(uniform(records.hashes, "skew") < skew, ranks, positions)
    owners = np.minimum(positions * count, count - 1).astype(int)
    return [RecordTask(prepared.task, records, np.flatnonzero(owners == site), held_back) for site in range(count)]


def _built_in(prepared: PreparedTask) -> BuiltInTask:
    assert isinstance(prepared.task, BuiltInTask), "a task of the user's own cannot go with local_data"
    return prepared.task


def _ranks(targets: Targets, public_targets: Targets, hashes: Hashes) -> Targets:
    """From 0 to 1, with ties broken by the hashes."""
    public = np.sort(public_targets)
    below, up_to = (np.searchsorted(public, targets, side) for side in ("left", "right"))
    return np.asarray((below + uniform(hashes, "rank") * (up_to - below)) / len(public))


def _parts(targets: Any, count: int, skew: float) -> list[Indices]:
    """It does not depend on the seed, so that all seeds have the same sites."""
    shuffled = np.argsort(scramble(np.arange(len(targets), dtype=np.uint64), 1))
    by_label, at_random = np.split(shuffled, [round(skew * len(targets))])
    by_label = by_label[np.argsort(targets[by_label], kind="stable")]
    pairs = zip(np.array_split(by_label, count), np.array_split(at_random, count)[::-1], strict=True)
    return [np.sort(np.concatenate(pair)) for pair in pairs]


class _Part(Task):
    def __init__(self, whole: Task, train: Indices, val: Indices) -> None:
        self._whole = whole
        self._train = train
        self._val = val
        self.train_size = len(train)
        self.val_size = len(val)
        self.moves_batches = whole.moves_batches
        self.whole_batch = whole.whole_batch
        self.declared_metrics = whole.declared_metrics

    def build_model(self) -> nn.Module:
        return self._whole.build_model()

    def train_batch(self, indices: Sequence[int], epochs: Sequence[int]) -> Batch:
        return self._whole.train_batch(self._train[list(indices)].tolist(), epochs)

    def val_batch(self, indices: Sequence[int]) -> Batch:
        return self._whole.val_batch(self._val[list(indices)].tolist())

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
        return self._whole.loss(model, batch)

    def measure(self, model: nn.Module, batch: Batch) -> Mapping[str, Any]:
        return self._whole.measure(model, batch)

    def figures(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        return self._whole.figures(sums)


class RecordTask(_Part):
    """An index stands for a record, which can be several rows of a batch. `epochs` hold the step."""

    def __init__(self, whole: Task, records: Records, members: Indices, held_back: float | None) -> None:
        is_held_back = uniform(records.hashes[members], "held back") < (held_back or 0)
        if is_held_back.all():
            raise InputError(
                f"A site has no {records.unit} to train on. Add data, lower data.val_fraction, or use fewer sites."
            )
        val = members[is_held_back] if held_back else np.arange(whole.val_size)
        super().__init__(whole, members[~is_held_back], val)
        self.unit = records.unit
        self._records = records
        self._has_own_val = held_back is None

    def train_batch(self, indices: Sequence[int], epochs: Sequence[int]) -> Batch:
        return self._records.batch(self._train[list(indices)], epochs[0])

    def val_batch(self, indices: Sequence[int]) -> Batch:
        return super().val_batch(indices) if self._has_own_val else self._records.batch(self._val[list(indices)], None)
