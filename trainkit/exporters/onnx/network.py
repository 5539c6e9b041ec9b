"""A module through torch's exporter. If that fails, this finds the layer that it is due to."""

from contextlib import ExitStack
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from trainkit.base.errors import InputError, first_line
from trainkit.models.to_onnx import to_onnx


def export_network(module: nn.Module, inputs: tuple[Tensor, ...], free_axes: int) -> onnx.ModelProto:
    """The first `free_axes` of each input may have any size."""
    try:
        return to_onnx(module, inputs, [dict.fromkeys(range(free_axes), torch.export.Dim.DYNAMIC)] * len(inputs))
    except Exception as error:  # the module's own code may raise anything
        name = _failing_layer(module, inputs)
        place = f"The layer {name}" if name else "The model's own forward"
        raise InputError(
            f"{place} ({type(module.get_submodule(name)).__name__}) cannot be exported to ONNX at any batch size: "
            f"{first_line(error.__cause__ or error)[:300]}"
        ) from None


def _failing_layer(module: nn.Module, inputs: tuple[Any, ...]) -> str:
    """The name of the innermost layer that fails by itself. Empty if none does."""
    calls: dict[str, tuple[Any, ...]] = {}
    with ExitStack() as hooks, torch.no_grad():
        for name, child in module.named_modules():
            hook = child.register_forward_hook(lambda _, given, __, name=name: calls.update({name: given}))
            hooks.enter_context(hook)
        module(*inputs)
    for name, given in calls.items():  # in the order in which they returned, so inner layers come first
        layer = module.get_submodule(name)
        if name and given and not type(layer).__module__.startswith("torch.nn."):
            try:
                to_onnx(layer, given)
            except Exception:
                return name
    return ""
