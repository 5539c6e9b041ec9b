"""Resizing with a deterministic backward pass.

On CUDA, torch has none for interpolation or adaptive average pooling, which image models use, as DINOv2 does for its
position embeddings. Both are linear, and act on rows and columns separately. So their gradient is two matmuls.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


def deterministic_resizing() -> AbstractContextManager[Any]:
    """It changes nothing unless deterministic kernels are on. The compiler has a backward pass of its own."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return nullcontext()
    return _Mode() if torch.are_deterministic_algorithms_enabled() else nullcontext()


class _Mode(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.interpolate, F.adaptive_avg_pool2d) and args[0].requires_grad and args[0].ndim == 4:
            if func is F.interpolate and kwargs["mode"] in ("bilinear", "bicubic"):
                return _Resize.apply(args[0], func, kwargs)  # type: ignore[no-untyped-call]
            if func is F.adaptive_avg_pool2d and _pair(args[1]) != (1, 1):  # to one pixel, it is a mean
                return _Resize.apply(args[0], func, {"output_size": args[1]})  # type: ignore[no-untyped-call]
        return func(*args, **kwargs)


class _Resize(torch.autograd.Function):
    """It saves the tensors that torch's operator saves, since activation checkpointing runs that in its place."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, resize: Callable[..., Tensor], options: dict[str, Any]) -> Tensor:
        if resize is F.adaptive_avg_pool2d:
            ctx.save_for_backward(images)
        ctx.weights = [_weights(images, axis, resize, options) for axis in (0, 1)]
        return resize(images, **options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows, columns = ctx.weights
        with torch.autocast(gradient.device.type, enabled=False):
            return (rows.T @ gradient.float() @ columns).to(gradient.dtype), None, None


def _weights(images: Tensor, axis: int, resize: Callable[..., Tensor], options: dict[str, Any]) -> Tensor:
    """(new length, old length): an identity matrix whose rows are resized as that axis is."""
    length = images.shape[2 + axis]
    unchanged = {"size": length, "output_size": length, "scale_factor": 1.0}
    own = {key: (_pair(options[key])[axis], same) for key, same in unchanged.items() if options.get(key) is not None}
    return resize(torch.eye(length, device=images.device)[None, None], **options | own)[0, 0]


def _pair(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value, value)
