"""A model's weights as one float32 vector, which is sent whole or as an int8 difference.

The vector holds the trainable parameters, then the float32 buffers, such as BatchNorm's statistics. All else (frozen
parameters, counters, masks) is never sent, and keeps the values that the job began with.
"""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainkit.base.errors import InputError
from trainkit.training.tensors import is_frozen, named_tensors, untied

Vector = NDArray[np.float32]
Arrays = dict[str, NDArray[Any]]  # an update: `weights`; or `scales`, `buffers` and `levels`, in the order of the wire

BLOCK = 256  # numbers that share a scale


@dataclass(frozen=True)
class Part:
    name: str
    shape: tuple[int, ...]  # as it is sent
    is_transposed: bool  # the protocol has an MLP's matrices as (inputs, outputs)
    is_buffer: bool


@dataclass(frozen=True)
class Layout:
    parts: tuple[Part, ...]

    @staticmethod
    def of(model: nn.Module, is_mlp: bool) -> "Layout":
        """The protocol has an MLP's matrices as (inputs, outputs), the transpose of torch's layout."""
        parts = []
        for name, tensor in untied(named_tensors(model)).items():
            if tensor.requires_grad and tensor.dtype != torch.float32:
                raise InputError(f"{name} is {tensor.dtype}, and a job's parameters are sent as float32. Convert it.")
            is_statistic = not isinstance(tensor, nn.Parameter) and tensor.dtype == torch.float32
            if tensor.requires_grad or (is_statistic and tensor.isfinite().all()):
                is_transposed = is_mlp and tensor.ndim == 2
                parts.append(
                    Part(name, tuple(tensor.shape[:: -1 if is_transposed else 1]), is_transposed, is_statistic)
                )
        return Layout(tuple(sorted(parts, key=lambda part: part.is_buffer)))

    @staticmethod
    def from_json(parts: list[Any]) -> "Layout":
        return Layout(tuple(Part(name, tuple(shape), *flags) for name, shape, *flags in parts))

    def to_json(self) -> list[Any]:
        return [astuple(part) for part in self.parts]

    @cached_property
    def size(self) -> int:
        return sum(math.prod(part.shape) for part in self.parts)

    @cached_property
    def trained(self) -> int:
        """How many of the numbers are parameters."""
        return sum(math.prod(part.shape) for part in self.parts if not part.is_buffer)

    def views(self, vector: Vector) -> dict[str, Tensor]:
        """The tensors as the model has them. They share the vector's memory."""
        pieces = torch.from_numpy(vector).split([math.prod(part.shape) for part in self.parts])
        shaped = ((part, piece.view(part.shape)) for part, piece in zip(self.parts, pieces, strict=True))
        return {part.name: tensor.T if part.is_transposed else tensor for part, tensor in shaped}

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

    def parse(self, form: Any, payload: memoryview) -> Arrays:
        """An update's arrays, as views of `payload`."""
        forms = {
            "float32": [("weights", "<f4", self.size)],
            "int8": [
                ("scales", "<f4", -(-self.trained // BLOCK)),
                ("buffers", "<f4", self.size - self.trained),
                ("levels", "i1", self.trained),
            ],
        }
        if not isinstance(form, str) or form not in forms:
            raise InputError("The header's form should be float32 or int8.")
        if len(payload) != (expected := sum(np.dtype(dtype).itemsize * count for _, dtype, count in forms[form])):
            raise InputError(f"The weights have the wrong size: this job's weights take {expected:,} bytes as {form}.")
        arrays, offset = {}, 0
        for name, dtype, count in forms[form]:
            arrays[name] = np.frombuffer(payload, dtype, count, offset)
            offset += arrays[name].nbytes
        return arrays


def frozen_of(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in untied(named_tensors(model)).values() if is_frozen(tensor)]


def load_frozen(model: nn.Module, content: bytes) -> None:
    tensors, offset = frozen_of(model), 0
    if len(content) != sum(tensor.nbytes for tensor in tensors):
        raise InputError(
            "The coordinator's frozen weights do not fit the job's model. Does it run another version of trainkit?"
        )
    for tensor in tensors:
        tensor.detach().numpy()[...] = np.frombuffer(content, "<f4", tensor.numel(), offset).reshape(tensor.shape)
        offset += tensor.nbytes


def form_of(update: Arrays) -> str:
    return "float32" if "weights" in update else "int8"


def bytes_of(update: Arrays) -> list[memoryview]:
    return [update[name].view(np.uint8).data for name in ("weights", "scales", "buffers", "levels") if name in update]


def applied(update: Arrays, base: Vector) -> Vector:
    """The weights that an update stands for. One float32 multiply and add, so bit-identical on any machine."""
    if "weights" in update:
        return update["weights"]
    with np.errstate(all="ignore"):  # the validator refuses values that are not finite
        return np.concatenate([base[: len(update["levels"])] + _expanded(update), update["buffers"]])


def quantised(difference: Vector, buffers: Vector) -> tuple[Arrays, Vector]:
    """A difference in int8, and what the rounding lost, which is to be added to the next (error feedback)."""
    blocks = np.pad(difference, (0, -len(difference) % BLOCK)).reshape(-1, BLOCK)
    scales = np.abs(blocks).max(axis=1) / np.float32(127)
    with np.errstate(all="ignore"):
        levels = np.rint(blocks / np.where(scales > 0, scales, np.float32(1))[:, None]).clip(-127, 127).astype(np.int8)
        update: Arrays = {"scales": scales, "buffers": buffers, "levels": levels.ravel()[: len(difference)]}
        return update, difference - _expanded(update)


def _expanded(update: Arrays) -> Vector:
    return np.asarray(update["levels"] * np.repeat(update["scales"], BLOCK)[: len(update["levels"])])


def norm(vector: Vector) -> float:
    """Summed in float64 and rounded to float32's digits, so that the summation order has no effect."""
    return float(f"{math.sqrt(np.einsum('i,i->', vector, vector, dtype=np.float64)):.7g}")
