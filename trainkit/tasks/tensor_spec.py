"""Checking tensors that a user's program hands to a model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.base.errors import InputError
from trainkit.training.task import NO_TARGET


@dataclass(frozen=True)
class TensorSpec:
    """What one tensor of a batch must look like."""

    name: str
    dtype: torch.dtype
    shape: tuple[range, ...]  # the allowed sizes of each dimension after the batch dimension
    values: range | None = None

    def checked(self, given: Any) -> Tensor:
        """Validate `given`, and return a copy, so that the caller can keep using the original."""
        try:
            tensor = given.detach().cpu() if isinstance(given, Tensor) else torch.from_numpy(np.array(given))
        except (TypeError, ValueError):
            raise InputError(
                f"The {self.name} should be a tensor, an array or lists of numbers, of one shape."
            ) from None
        sizes = tensor.shape[1:]
        if (
            not tensor.ndim
            or not len(tensor)
            or len(sizes) != len(self.shape)
            or not all(map(range.count, self.shape, sizes))
        ):
            expected = ", ".join(
                [
                    "examples",
                    *(str(allowed[0]) if len(allowed) == 1 else f"up to {allowed[-1]}" for allowed in self.shape),
                ]
            )
            raise InputError(f"The {self.name} have the shape {tuple(tensor.shape)}, and should have ({expected}).")
        if tensor.is_complex() or (tensor.is_floating_point() and not self.dtype.is_floating_point):
            raise InputError(f"The {self.name} are {tensor.dtype}, and should be {self.dtype}.")
        tensor = tensor.to(self.dtype, copy=True).contiguous()
        if not tensor.isfinite().all():
            raise InputError(f"The {self.name} hold a value that is not finite.")
        counted = tensor[tensor != NO_TARGET] if self.name == "targets" and self.shape else tensor
        if self.values and len(out_of_range := counted[(counted < 0) | (counted >= len(self.values))]):
            raise InputError(f"The {self.name} hold {int(out_of_range[0])}, and should be from 0 to {self.values[-1]}.")
        return tensor


def fixed_shape(*sizes: int) -> tuple[range, ...]:
    return tuple(range(size, size + 1) for size in sizes)
