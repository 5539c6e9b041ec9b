"""Each head's activation, loss and gradient in LiteRT's builtin ops."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.base.errors import InputError
from trainkit.exporters.litert.flatbuffer import Subgraph, Value
from trainkit.tasks.heads.base import Head
from trainkit.tasks.heads.classes import Classes
from trainkit.tasks.heads.number import Number


class DeviceHead(ABC):
    infer_output: ClassVar[str]  # the one that equals `Head.infer`
    score_activation: ClassVar[str]  # that an app applies to it
    target_encoding: ClassVar[str]
    target_in_words: ClassVar[str]

    def __init__(self, head: Any) -> None:
        self.head = head

    @abstractmethod
    def infer(self, graph: Subgraph, outputs: Value) -> dict[str, Value]: ...

    @abstractmethod
    def loss(self, graph: Subgraph, outputs: Value, y: Value) -> tuple[Value, Value]:
        """Each example's loss, and that loss's gradient for the outputs."""

    @abstractmethod
    def made_up_targets(self, count: int, draws: torch.Generator) -> tuple[Tensor, Tensor]:
        """As PyTorch's loss takes them, and as the signature does."""


class _Classes(DeviceHead):
    infer_output = "logits"
    score_activation = "softmax"
    target_encoding = "one_hot"
    target_in_words = "one-hot, in the order of `labels`"
    head: Classes

    def infer(self, graph: Subgraph, outputs: Value) -> dict[str, Value]:
        scale, offsets = self.head.linear_part()
        calibrated = graph.binary("Add", graph.binary("Mul", outputs, scale), offsets.numpy())
        return {"logits": outputs, "probabilities": _softmax(graph, calibrated)}

    def loss(self, graph: Subgraph, outputs: Value, y: Value) -> tuple[Value, Value]:
        do = graph.binary
        if isinstance(by_class := self.head.config.train.class_weights, dict):
            y = do("Mul", y, np.array(list(by_class.values()), np.float32))
        losses = graph.unary("NEG", graph.reduce("SUM", do("Mul", y, graph.unary("LOG_SOFTMAX", outputs)), 1))
        return losses, do("Sub", do("Mul", _softmax(graph, outputs), graph.reduce("SUM", y, 1, keep=True)), y)

    def made_up_targets(self, count: int, draws: torch.Generator) -> tuple[Tensor, Tensor]:
        targets = torch.randint(len(self.head.labels), (count,), generator=draws)
        return targets, F.one_hot(targets, len(self.head.labels))


class _Number(DeviceHead):
    infer_output = "value"
    score_activation = "none"
    target_encoding = "value"
    target_in_words = "the value in its own unit"
    head: Number

    def infer(self, graph: Subgraph, outputs: Value) -> dict[str, Value]:
        target = self.head.target
        return {"value": graph.binary("Add", graph.binary("Mul", outputs, target.std), target.mean)}

    def loss(self, graph: Subgraph, outputs: Value, y: Value) -> tuple[Value, Value]:
        do = graph.binary
        error = do("Sub", outputs, do("Div", do("Sub", y, self.head.target.mean), self.head.target.std))
        return graph.reduce("SUM", do("Mul", error, error), 1), do("Mul", error, 2.0)

    def made_up_targets(self, count: int, draws: torch.Generator) -> tuple[Tensor, Tensor]:
        targets = torch.randn(count, generator=draws)
        return targets, self.head.infer(targets[:, None])


_DEVICE_HEADS: dict[type[Head], type[DeviceHead]] = {Classes: _Classes, Number: _Number}


def device_head(head: Head) -> DeviceHead:
    if type(head) not in _DEVICE_HEADS:
        raise InputError(
            f"LiteRT cannot train objective: {head.config.task_kind}. For inference alone, use --format onnx."
        )
    return _DEVICE_HEADS[type(head)](head)


def _softmax(graph: Subgraph, logits: Value) -> Value:
    return graph.op("SOFTMAX", [logits], logits.shape, "Softmax", beta=1.0)
