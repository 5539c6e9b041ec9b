"""A site's task: from its own files, read as the job's sample was; or, in a simulation, from part of one file."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from trainkit.base.errors import InputError
from trainkit.config.schema import Config
from trainkit.data.datasets import gather_all, read_dataset
from trainkit.data.order import Indices, scramble
from trainkit.data.sources import with_split_folders
from trainkit.tasks import task_kind
from trainkit.tasks.kind import PreparedTask
from trainkit.training.task import Batch, Task


def read_site(config: Config, assets: Mapping[str, bytes], build: Callable[[], nn.Module]) -> PreparedTask:
    """`assets` are the sample's labels, columns or tokenizer. Data that does not fit them is refused."""
    config = config.model_copy(update={"data": with_split_folders(config.data)})
    sources = gather_all(config.data)
    try:
        data = read_dataset(config, sources, assets, is_new=False)
        return task_kind(config.task_kind).prepare(config, data, None, lambda _: build())
    except InputError as error:
        raise InputError(
            f"{config.data.path} cannot train this job. {error}\n"
            "The job's sample fixes the columns, the labels and the tokenizer. Make your data match it. Or the "
            "job's owner has to make a new job, from a sample that has the same columns and labels as your data."
        ) from None


def split_into_sites(prepared: PreparedTask, count: int, skew: float) -> list[Task]:
    """Parts of equal size. The fraction `skew` of the examples is split in the order of the labels, or of the file."""
    task = prepared.task
    if task.train_size < count:
        raise InputError(f"There are {task.train_size:,} training examples for {count} sites. Use fewer sites.")
    targets = prepared.sharding.targets or (np.arange(task.train_size), np.arange(task.val_size))
    return [_Part(task, *pair) for pair in zip(*(_parts(one, count, skew) for one in targets), strict=True)]


def _parts(targets: Any, count: int, skew: float) -> list[Indices]:
    """It does not depend on the seed, so that all seeds have the same sites."""
    shuffled = np.argsort(scramble(np.arange(len(targets), dtype=np.uint64), 1))
    by_label, at_random = np.split(shuffled, [round(skew * len(targets))])
    by_label = by_label[np.argsort(targets[by_label], kind="stable")]
    pairs = zip(np.array_split(by_label, count), np.array_split(at_random, count)[::-1], strict=True)
    return [np.sort(np.concatenate(pair)) for pair in pairs]


class _Part(Task):
    def __init__(self, whole: Task, train: Indices, val: Indices) -> None:
        self._whole, self._train, self._val = whole, train, val
        self.train_size, self.val_size, self.moves_batches = len(train), len(val), whole.moves_batches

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
