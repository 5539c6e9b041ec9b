"""A model's weights as one float32 vector, which is what an update changes.

The vector holds the trainable parameters, then the float32 buffers, such as BatchNorm's statistics. All else (frozen
parameters, counters, masks) is never sent, and keeps the values that the job began with.
"""

import math
from collections.abc import Container, Mapping
from dataclasses import astuple, dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainkit.base.errors import InputError
from trainkit.training.tensor_files import is_frozen, named_tensors, untied

Vector = NDArray[np.float32]
Arrays = dict[str, NDArray[Any]]  # an update, in one of the forms of updates.py


@dataclass(frozen=True)
class TensorSpec:
    """Stored in a job's manifest as a list, in this order."""

    name: str
    shape: tuple[int, ...]  # as it is sent
    is_transposed: bool  # the protocol has an MLP's matrices as (inputs, outputs)
    is_buffer: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class WeightSpec:
    """Which of a model's tensors the vector holds, in order."""

    tensors: tuple[TensorSpec, ...]

    @staticmethod
    def of(model: nn.Module, is_mlp: bool) -> "WeightSpec":
        specs = []
        for name, tensor in untied(named_tensors(model)).items():
            if tensor.requires_grad and tensor.dtype != torch.float32:
                raise InputError(f"{name} is {tensor.dtype}, and a job's parameters are sent as float32. Convert it.")
            is_statistic = not isinstance(tensor, nn.Parameter) and tensor.dtype == torch.float32
            if tensor.requires_grad or (is_statistic and tensor.isfinite().all()):
                is_transposed = is_mlp and tensor.ndim == 2
                shape = tensor.shape[::-1] if is_transposed else tensor.shape
                specs.append(TensorSpec(name, tuple(shape), is_transposed, is_statistic))
        return WeightSpec(tuple(sorted(specs, key=lambda spec: spec.is_buffer)))

    @staticmethod
    def from_json(stored: list[Any]) -> "WeightSpec":
        return WeightSpec(tuple(TensorSpec(name, tuple(shape), *flags) for name, shape, *flags in stored))

    def to_json(self) -> list[Any]:
        return [astuple(spec) for spec in self.tensors]

    @cached_property
    def size(self) -> int:
        return sum(spec.size for spec in self.tensors)

    @cached_property
    def parameter_count(self) -> int:
        """How many of the numbers are parameters."""
        return sum(spec.size for spec in self.tensors if not spec.is_buffer)

    def spans(self, names: Container[str]) -> list[list[int]]:
        """Of each named tensor: its start and its end in the vector, and its number of rows."""
        bounds = pairwise(accumulate((spec.size for spec in self.tensors), initial=0))
        return [[*span, spec.shape[0]] for spec, span in zip(self.tensors, bounds, strict=True) if spec.name in names]

    def views(self, vector: Vector) -> dict[str, Tensor]:
        """The tensors as the model has them. They share the vector's memory."""
        pieces = torch.from_numpy(vector).split([spec.size for spec in self.tensors])
        shaped = ((spec, piece.view(spec.shape)) for spec, piece in zip(self.tensors, pieces, strict=True))
        return {spec.name: tensor.T if spec.is_transposed else tensor for spec, tensor in shaped}

    @torch.no_grad()
    def flatten(self, tensors: Mapping[str, Tensor]) -> Vector:
        vector = np.empty(self.size, np.float32)
        for name, view in self.views(vector).items():
            view.copy_(tensors[name])
        return vector

    @torch.no_grad()
    def load(self, model: nn.Module, vector: Vector) -> None:
        tensors = named_tensors(model)
        for name, view in self.views(vector if vector.flags.writeable else vector.copy()).items():
            tensors[name].copy_(view)


def frozen_of(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in untied(named_tensors(model)).values() if is_frozen(tensor)]


def load_frozen(model: nn.Module, content: bytes) -> None:
    tensors = frozen_of(model)
    offset = 0
    if len(content) != sum(tensor.nbytes for tensor in tensors):
        raise InputError(
            "The coordinator's frozen weights do not fit the job's model. Does it run another version of trainkit?"
        )
    for tensor in tensors:
        tensor.detach().numpy()[...] = np.frombuffer(content, "<f4", tensor.numel(), offset).reshape(tensor.shape)
        offset += tensor.nbytes


def dot(first: Vector, second: Vector) -> float:
    """Summed and rounded as `norm` is."""
    return float(f"{np.einsum('i,i->', first, second, dtype=np.float64):.7g}")


def norm(vector: Vector) -> float:
    """Summed in float64 and rounded to float32's digits, so that the summation order has no effect."""
    return float(f"{math.sqrt(np.einsum('i,i->', vector, vector, dtype=np.float64)):.7g}")
