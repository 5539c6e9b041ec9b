"""The output layer and the cross-entropy in one, over chunks of the vocabulary, so the logits never exist whole."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from trainkit.models.lm import kernels
from trainkit.models.lm.quantize import dequantize

CPU_CHUNK = 1 << 20  # logits at once
GPU_CHUNK = 1 << 26


def head_losses(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """Each row's `F.cross_entropy(x @ weight.T, targets)`, in float32."""
    x = x.to(kernels.matmul_dtype(x))
    with torch.autocast(x.device.type, enabled=False):
        return _HeadLosses.apply(x, weight, targets, torch.is_grad_enabled() and x.requires_grad)  # type: ignore[no-untyped-call]


class _HeadLosses(torch.autograd.Function):
    """The softmax is accumulated as flash attention does it, with a running maximum.

    A loss's gradient for `x` is the softmax's mean of the weight's rows, minus the target's row. That is accumulated in
    the same pass, so a frozen head has no matmul in the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, needs_grad: bool) -> Tensor:
        zeros = x.new_zeros(len(x), 1, dtype=torch.float32)
        highest = zeros - torch.inf  # logit so far
        total = zeros  # of exp(logit - highest)
        own = zeros  # the target's logit
        others = torch.zeros_like(x, dtype=torch.float32)  # the other rows of the weight, by their shares
        for rows, logits, column, is_here in _chunks(x, weight, targets):
            own = logits.gather(1, column).where(is_here, own)
            before = highest
            highest = highest.maximum(logits.amax(1, keepdim=True))
            shares = logits.sub_(highest).exp_()
            rescale = (before - highest).exp()
            total = total * rescale + shares.sum(1, keepdim=True)
            if needs_grad:  # without the target's row, whose two terms would cancel and leave only rounding error
                shares.scatter_(1, column, shares.gather(1, column) * ~is_here)
                others.mul_(rescale).add_(kernels.matmul(shares.to(x.dtype), rows))
        losses = highest - own + total.log()
        slopes = others.div_(total).addcmul_(dequantize(weight[targets], torch.float32), torch.expm1(-losses))
        ctx.save_for_backward(x, weight, targets, highest + total.log(), slopes)
        return losses[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        x, weight, targets, log_total, slopes = ctx.saved_tensors
        grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = torch.empty_like(weight)
            start = 0
            for rows, logits, column, is_here in _chunks(x, weight, targets):
                errors = logits.sub_(log_total).exp_().scatter_add_(1, column, -is_here.float()).mul_(grad[:, None])
                grad_weight[start : start + len(rows)] = errors.to(x.dtype).T @ x
                start += len(rows)
        return (slopes * grad[:, None]).to(x.dtype), grad_weight, None, None


def _chunks(x: Tensor, weight: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Some rows of the weight, their logits, each target's column in those, and whether it is among them at all."""
    size = max(256, (CPU_CHUNK if x.is_cpu else GPU_CHUNK) // max(x.shape))
    for start in range(0, len(weight), size):
        rows = dequantize(weight[start : start + size], x.dtype)
        offset = targets[:, None] - start
        column = offset.clamp(0, len(rows) - 1)
        yield rows, kernels.linear(x, rows).float(), column, column == offset
