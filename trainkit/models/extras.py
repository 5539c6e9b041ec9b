"""What a user's module returns beside its output: an auxiliary loss, and metrics.

A forward hook takes them off, so all that calls the model gets a plain tensor.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.errors import InputError

AUX_LOSS = "aux_loss"
_TAKEN = ("step", "t", "rewind", "loss", "lr", "grad_norm", "tokens_per_s", "examples_per_s")  # in metrics.jsonl

Extras = Mapping[str, Tensor | float]


class Recorder:
    """The hook of one module."""

    def __init__(self) -> None:
        self.calls: list[Extras] | None = None  # None: nobody is recording

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        if not (isinstance(output, tuple) and len(output) == 2 and isinstance(output[0], Tensor)):
            return None
        tensor, extras = output[0], checked_extras(output[1], type(module).__name__)
        if not torch.is_grad_enabled():  # an evaluation, or a reference model
            return tensor
        if self.calls is not None:
            self.calls.append(extras)
        # DDP and FSDP follow the graph from a module's output, and would miss the weights that only this loss uses.
        aux_loss = extras.get(AUX_LOSS)
        return tensor + (0 * aux_loss).to(tensor.dtype) if isinstance(aux_loss, Tensor) else tensor


def with_extras(module: nn.Module) -> nn.Module:
    if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
        module.register_forward_hook(Recorder())
    return module


def recorders_of(model: nn.Module) -> list[Recorder]:
    hooks = (hook for module in model.modules() for hook in module._forward_hooks.values())
    return [hook for hook in hooks if isinstance(hook, Recorder)]


@contextmanager
def recording(recorders: list[Recorder]) -> Iterator[list[Extras]]:
    """Yields a list, which gets the extras of each call within the block."""
    calls: list[Extras] = []
    try:
        for recorder in recorders:
            recorder.calls = calls
        yield calls
    finally:
        for recorder in recorders:
            recorder.calls = None


def combined(calls: list[Extras]) -> dict[str, Tensor]:
    """The sum of the auxiliary losses, and the mean of each metric."""
    by_name: dict[str, list[Tensor]] = {}
    for extras in calls:
        for name, value in extras.items():
            by_name.setdefault(name, []).append(torch.as_tensor(value).float())
    return {
        name: sum(values[1:], values[0]) / (1 if name == AUX_LOSS else len(values)) for name, values in by_name.items()
    }


def checked_extras(extras: Any, owner: str) -> Extras:
    """One number alone is the auxiliary loss."""
    named = extras if isinstance(extras, Mapping) else {} if extras is None else {AUX_LOSS: extras}
    for name, value in named.items():
        if not isinstance(name, str) or name in _TAKEN or name.startswith("val_"):
            raise InputError(f"{owner} returns a metric called {name!r}, a name that trainkit uses. Rename it.")
        if not (isinstance(value, int | float) or (isinstance(value, Tensor) and value.ndim == 0)):
            found = (
                f"has the shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
            )
            raise InputError(
                f"{owner} returns more than its output, and its {name} {found}. After the output may come "
                'one number, or a dict of numbers, as in: return logits, {"aux_loss": loss.mean()}'
            )
    return named
