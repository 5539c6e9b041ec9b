"""A shard: one part of the training data, as it is sent, and the task that a volunteer makes of it.

| encoding  | arrays                                | for                                   |
| `pixels`  | bytes (n, inputs), labels (n)         | images                                |
| `onehot`  | bytes (n, context), next tokens (n)   | an MLP on text, with up to 256 tokens |
| `tokens`  | a stretch of the text                 | other language models                 |
| `rows`    | the examples as the model takes them  | tables, and all other data            |
| `indices` | none                                  | a task of your own, which has its data |
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainkit.base import units
from trainkit.base.errors import InputError
from trainkit.base.seeding import derive_seed
from trainkit.config.schema import Config
from trainkit.data.order import window_starts
from trainkit.tasks.base import BuiltInTask, PreparedTask, ShardFormat
from trainkit.training.task import Batch, Task
from trainkit.web.framing import pack, unpack

MAX_BYTES = 512_000_000  # of one shard


@dataclass(frozen=True)
class Shard:
    header: dict[str, Any]
    arrays: list[NDArray[Any]]

    def packed(self) -> bytes:
        forms = [[array.dtype.str, array.shape] for array in self.arrays]
        return pack(self.header | {"arrays": forms}, *(array.tobytes() for array in self.arrays))

    @staticmethod
    def unpacked(message: bytes) -> "Shard":
        header, payload = unpack(message)
        arrays = []
        for dtype, shape in header.pop("arrays"):
            arrays.append(np.frombuffer(payload, dtype, math.prod(shape)).reshape(shape))
            payload = payload[arrays[-1].nbytes :]
        return Shard(header, arrays)


def format_of(task: Task) -> ShardFormat:
    """A task of the user's own loads its data on every machine, so its shards are only indices."""
    return task.shard_format() if isinstance(task, BuiltInTask) else ShardFormat("indices")


def members(prepared: PreparedTask, config: Config, number: int) -> range:
    """A shard's examples. Text is split contiguously. Other data is strided, in case it is sorted by class."""
    count = config.job.shards
    size = prepared.task.train_size
    if format_of(prepared.task).is_contiguous:
        return range(size * number // count, size * (number + 1) // count)
    return range(number, size, count)


def seed_of(config: Config, shard: int, repeat: int) -> int:
    """`repeat` counts the volunteers who were assigned this shard earlier in the round, so their batches differ."""
    return derive_seed(config.seed, "shard", shard, repeat) % 2**31


def check_sizes(prepared: PreparedTask, config: Config) -> None:
    count = config.job.shards
    task = prepared.task
    if task.train_size < count:
        raise InputError(f"federated.shards is {count:,}, but there are only {task.train_size:,} examples. Lower it.")
    size = sum(array.nbytes for array in _cut(prepared, config, range(1)).arrays) * task.train_size // count
    if size > MAX_BYTES:
        raise InputError(
            f"A shard would be {units.size(size)}, and the limit is {units.size(MAX_BYTES)}. "
            f"Set federated.shards to {math.ceil(count * size / MAX_BYTES):,} or more."
        )


def cut(prepared: PreparedTask, config: Config, number: int) -> Shard:
    return _cut(prepared, config, members(prepared, config, number))


def _cut(prepared: PreparedTask, config: Config, examples: range) -> Shard:
    shard_format = format_of(prepared.task)
    encoding = shard_format.encoding
    header: dict[str, Any] = {"n": len(examples), "encoding": encoding, "vocab": 0, **shard_format.header}
    if encoding == "indices":
        return Shard(header | {"range": [examples.start, examples.stop, examples.step]}, [])
    if shard_format.tokens is not None:
        context = config.model.context
        tokens = shard_format.tokens.take(np.arange(examples.start * context, examples.stop * context + 1))
        return Shard(header, [tokens.astype(np.min_scalar_type((prepared.shapes or {})["vocab_size"] - 1))])
    inputs, targets = (part.numpy() for part in prepared.task.train_batch(examples, [0] * len(examples)))
    if encoding == "pixels":
        pixels = (inputs * _by_channel(header["std"]) + _by_channel(header["mean"])) * 255
        inputs = np.rint(pixels).reshape(len(inputs), -1)
    arrays = [array.astype(_sent_dtype(array, encoding)) for array in (inputs, targets)]
    return Shard(header | {"x_shape": list(inputs.shape)}, arrays)


def _sent_dtype(array: NDArray[Any], encoding: str) -> str:
    if encoding != "rows":
        return "u1"
    return "<f4" if array.dtype.kind == "f" else "<i4"


def _by_channel(values: list[float]) -> NDArray[np.float32]:
    return np.array(values, np.float32)[:, None, None]


class ShardTask(Task):
    """A job's task with one shard as its training data."""

    def __init__(self, shard: Shard, config: Config, task: Task) -> None:
        self._header = shard.header
        self._arrays = shard.arrays
        self._config = config
        self._task = task
        self.train_size = shard.header["n"]
        self.val_size = 0
        self.moves_batches = task.moves_batches
        self.whole_batch = task.whole_batch

    def build_model(self) -> nn.Module:
        return self._task.build_model()

    def val_batch(self, indices: Sequence[int]) -> Batch:
        raise AssertionError("validation data stays on the coordinator")

    def train_batch(self, indices: Sequence[int], epochs: Sequence[int]) -> Batch:
        header = self._header
        context = self._config.model.context
        if header["encoding"] == "indices":
            return self._task.train_batch([range(*header["range"])[index] for index in indices], epochs)
        if header["encoding"] == "tokens":
            starts = window_starts(indices, epochs, len(self._arrays[0]), context, self._config.seed)
            rows = torch.from_numpy(self._arrays[0][starts[:, None] + np.arange(context + 1)].astype(np.int64))
            return rows[:, :-1], rows[:, 1:]
        inputs, targets = (array[list(indices)] for array in self._arrays)
        if header["encoding"] == "pixels":
            pixels = inputs.reshape(-1, *header["shape"]) / np.float32(255)
            inputs = (pixels - _by_channel(header["mean"])) / _by_channel(header["std"])
        return tuple(
            torch.from_numpy(part if part.dtype.kind == "f" else part.astype(np.int64)) for part in (inputs, targets)
        )

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
        return self._task.loss(model, batch)
