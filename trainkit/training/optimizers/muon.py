"""Muon (Jordan et al., 2024): momentum, then each matrix's update is made nearly orthogonal.

Matrices of one shape are stacked and go through the iteration together.
"""

import math
from collections import defaultdict
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.devices import has_fast_bfloat16

COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # of the odd quintic that pushes every singular value toward 1


def orthogonalise(stack: Tensor, steps: int) -> Tensor:
    """Newton-Schulz on a stack of matrices (count, rows, columns) with no more rows than columns."""
    a, b, c = COEFFICIENTS
    x: Tensor = stack / torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True).clamp_min_(1e-7)
    if has_fast_bfloat16(x.device):  # the iteration tolerates rounding, but emulated bfloat16 is 30 times slower
        x = x.bfloat16()
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(stack.dtype)


class Muon:
    """`transposed` holds the weights that are stored as (inputs, outputs), and `stacked` those of several members."""

    def __init__(
        self,
        named: dict[str, nn.Parameter],
        transposed: Container[Tensor],
        stacked: Container[Tensor],
        lr: float,
        weight_decay: float,
        momentum: float,
        steps: int,
    ) -> None:
        self.lr, self.weight_decay, self.momentum, self.steps = lr, weight_decay, momentum, steps
        self._stacked = stacked
        self.state = {f"{name}.momentum": torch.zeros_like(parameter) for name, parameter in named.items()}
        self._groups: dict[torch.Size, list[tuple[nn.Parameter, Tensor, float]]] = defaultdict(list)
        for name, parameter in named.items():
            rows, columns = self._as_stack(parameter).shape[1:]
            aspect_ratio = columns / rows if parameter in transposed else rows / columns
            slot = (parameter, self.state[f"{name}.momentum"], math.sqrt(max(1.0, aspect_ratio)))
            self._groups[self._as_wide_stack(parameter).shape].append(slot)

    def update(self, factor: float, number: Tensor, overflowed: Tensor | None) -> None:
        lr = self.lr * factor
        for group in self._groups.values():
            slots = [(weight, weight.grad, buffer, scale) for weight, buffer, scale in group if weight.grad is not None]
            if not slots:
                continue
            weights, grads, momenta, scales = map(list, zip(*slots, strict=True))
            if overflowed is not None:  # a gradient that equals the momentum leaves it as it is
                grads = [torch.where(overflowed, buffer, grad) for buffer, grad in zip(momenta, grads, strict=True)]
            torch._foreach_lerp_(momenta, grads, 1 - self.momentum)
            torch._foreach_lerp_(grads, momenta, self.momentum)  # Nesterov's look-ahead, in place in the gradient
            updates = orthogonalise(torch.cat(list(map(self._as_wide_stack, weights, grads))), self.steps)
            decay: Any = 1 - lr * self.weight_decay
            if overflowed is not None:
                updates, decay = updates.masked_fill_(overflowed, 0), torch.where(overflowed, 1.0, decay)
            if self.weight_decay:
                torch._foreach_mul_(weights, decay)
            for weight, update, scale in zip(weights, updates.chunk(len(weights)), scales, strict=True):
                self._as_wide_stack(weight).sub_(update, alpha=lr * scale)

    def _as_stack(self, weight: Tensor, values: Tensor | None = None) -> Tensor:
        """A view of a weight, or of `values` of its shape, as (matrices, rows, columns). A filter becomes a row."""
        values = weight if values is None else values
        return values if weight in self._stacked else values.flatten(1)[None]

    def _as_wide_stack(self, weight: Tensor, values: Tensor | None = None) -> Tensor:
        """With no more rows than columns."""
        stack = self._as_stack(weight, values)
        return stack.mT if stack.shape[1] > stack.shape[2] else stack
