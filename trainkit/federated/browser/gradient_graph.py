"""A model's loss and its gradient as one ONNX graph, which is checked against PyTorch.

inputs    weights (all the values of an update), inputs and targets (one batch), noise (uniform, for dropout)
outputs   loss (the mean over the targets), gradient (of the parameters), buffers (as the forward pass left them)
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from trainkit.base.errors import InputError, first_line
from trainkit.federated.browser.decompositions import decompositions
from trainkit.federated.protocol.weights import WeightSpec
from trainkit.models.to_onnx import to_onnx
from trainkit.training.task import Batch, Task
from trainkit.training.tensor_files import named_tensors

INPUTS = ["weights", "inputs", "targets", "noise"]
OUTPUTS = ["loss", "gradient", "buffers"]
TOLERANCE = 1e-3  # of a tensor's gradient, relative to its norm


@dataclass(frozen=True)
class GradientGraph:
    onnx: bytes
    noise: int  # how many random numbers a step takes
    error: float  # the largest relative difference from PyTorch that the check found


def gradient_graph(task: Task, model: nn.Module, spec: WeightSpec, batches: tuple[Batch, Batch]) -> GradientGraph:
    """It is traced on the first batch, and checked on the second with other weights. The batches have one shape."""
    weights = torch.from_numpy(spec.flatten(named_tensors(model)))
    step = _Step(task, model, spec)
    with _GivenDropout(None) as counter:
        task.loss(model, batches[0])
    generator = torch.Generator().manual_seed(0)
    size = max(1, counter.used)
    moved = weights.clone()  # so that no gradient is zero only because a layer starts at zero
    moved[: spec.parameter_count] += 0.02 * torch.randn(spec.parameter_count, generator=generator)
    traced_on = (weights, *batches[0], torch.rand(size, generator=generator))
    checked_on = (moved, *batches[1], torch.rand(size, generator=generator))
    try:
        with sdpa_kernel(SDPBackend.MATH):
            traced = make_fx(lambda *given: step.gradient(*given), decompositions())(*traced_on)
        graph = to_onnx(traced, traced_on, input_names=INPUTS, output_names=OUTPUTS).SerializeToString()
        session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
        found = session.run(OUTPUTS, {name: value.numpy() for name, value in zip(INPUTS, checked_on, strict=True)})
    except Exception as error:  # the model's own code may raise anything
        while error.__cause__:
            error = error.__cause__  # type: ignore[assignment]
        raise InputError(f"Its backward pass cannot be exported to ONNX: {first_line(error)[:300]}") from None
    return GradientGraph(graph, size, _compared(task, model, spec, checked_on, found))


class _Step(nn.Module):
    def __init__(self, task: Task, model: nn.Module, spec: WeightSpec) -> None:
        super().__init__()
        self.task = task
        self.model = model
        self.spec = spec

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        total, count = self.task.loss(self.model, (inputs, targets))
        return total / (count.clamp_min(1) if isinstance(count, Tensor) else count)

    def gradient(self, weights: Tensor, inputs: Tensor, targets: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
        specs = self.spec.tensors
        pieces = weights.split([spec.size for spec in specs])
        shaped = [piece.view(spec.shape) for spec, piece in zip(specs, pieces, strict=True)]
        parameters = [view.requires_grad_() for spec, view in zip(specs, shaped, strict=True) if not spec.is_buffer]
        buffers = [view.clone() for view in shaped[len(parameters) :]]
        tensors = {
            f"model.{spec.name}": tensor.T if spec.is_transposed else tensor
            for spec, tensor in zip(specs, parameters + buffers, strict=True)
        }
        counters = {name: buffer.clone() for name, buffer in self.named_buffers() if not buffer.is_floating_point()}
        with _GivenDropout(noise), _WithoutEmbeddingBag():
            loss = torch.func.functional_call(self, tensors | counters, (inputs, targets))
        grads = torch.autograd.grad(loss, parameters, materialize_grads=True)
        # One more value than there are buffers, since a graph's output cannot be empty.
        kept = torch.cat([*(buffer.flatten() for buffer in buffers), noise[:1]])
        return loss.detach(), torch.cat([grad.flatten() for grad in grads]), kept


class _GivenDropout(TorchFunctionMode):
    """Dropout takes its random numbers from `noise`, so that two runtimes can be given the same. None only counts."""

    def __init__(self, noise: Tensor | None) -> None:
        super().__init__()
        self.noise = noise
        self.used = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replaced: dict[Any, Callable[..., Tensor]] = {
            F.dropout: self._dropout,
            F.scaled_dot_product_attention: self._attention,
            torch.rand: self._uniform,  # with which a model may draw a mask of its own, as the ensemble does
        }
        chosen: Any = replaced.get(func, func)
        return chosen(*args, **kwargs or {})

    def _dropout(self, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if not (training and p):
            return x
        return x * (self._uniform(x.shape) >= p) / (1 - p)

    def _uniform(self, *size: Any, generator: Any = None, **options: Any) -> Tensor:
        zeros: Tensor = torch.zeros(*size, **options)
        start = self.used
        self.used = self.used + zeros.numel()
        return zeros if self.noise is None else self.noise[start : self.used].view(zeros.shape).to(zeros.dtype)

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0, **options: Any
    ) -> Tensor:
        if not dropout_p:
            return F.scaled_dot_product_attention(query, key, value, attn_mask, **options)
        # With the identity as the values, attention returns its weights.
        identity = torch.eye(key.shape[-2]).expand(*key.shape[:-1], -1)
        weights = self._dropout(F.scaled_dot_product_attention(query, key, identity, attn_mask, **options), dropout_p)
        return weights @ value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)


class _WithoutEmbeddingBag(TorchFunctionMode):
    """ONNX has no backward pass for the weighted sum of embeddings that the tabular model takes of a text."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding_bag and (scales := kwargs["per_sample_weights"]) is not None and args[0].ndim == 2:
            return (F.embedding(args[0], args[1], kwargs["padding_idx"]) * scales[..., None]).sum(1)
        return func(*args, **kwargs or {})


def _compared(task: Task, model: nn.Module, spec: WeightSpec, given: tuple[Tensor, ...], found: list[Any]) -> float:
    """The largest relative difference from an ordinary backward pass, tensor by tensor."""
    weights, inputs, targets, noise = given
    spec.load(model, weights.numpy())
    with _GivenDropout(noise):
        total, count = task.loss(model, (inputs, targets))
    loss = total / count
    loss.backward()
    theirs = {name: _gradient_or_value(tensor) for name, tensor in named_tensors(model).items()}
    ours = spec.views(np.concatenate([found[1], found[2][:-1]]))
    floor = 1e-2 * np.linalg.norm(
        spec.flatten(theirs)[: spec.parameter_count]
    )  # a gradient near zero is mostly rounding
    errors = {name: float((ours[name] - theirs[name]).norm() / (theirs[name].norm() + floor)) for name in ours}
    errors["the loss"] = abs(float(found[0]) / loss.item() - 1)
    for name, error in errors.items():
        if not error <= TOLERANCE:
            raise InputError(f"Its ONNX graph differs from PyTorch by {error:.2%} at {name}, so it is not used.")
    return max(errors.values())


def _gradient_or_value(tensor: Tensor) -> Tensor:
    if not tensor.requires_grad:
        return tensor
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
