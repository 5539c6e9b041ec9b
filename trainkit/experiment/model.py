"""Building the model that a config names."""

import torch
from torch import nn

from trainkit.base import units
from trainkit.base.devices import total_memory_bytes
from trainkit.base.errors import InputError
from trainkit.base.user_code import Code
from trainkit.config.model import ModelConfig
from trainkit.hub.weights import Weights, filled_from
from trainkit.models.families import blank_model, build_model, family_of
from trainkit.models.shapes import Shapes
from trainkit.models.tuning import tuned


def make_model(config: ModelConfig, shapes: Shapes, code: Code | None, base: Weights | None = None) -> nn.Module:
    """Built-in or the user's own, with the weights of `base` if there are any, and with its adapters."""
    if code:
        model = code.call(config.args, shapes, "model.args")
        return tuned(model, config) if isinstance(model, nn.Module) else model  # `check_model` refuses anything else
    if not family_of(config).size:  # the others are refused earlier, by `refuse_what_cannot_fit`
        _refuse_if_too_large(blank_model(config, shapes))
    return tuned(filled_from(base, blank_model(config, shapes)) if base else build_model(config, shapes), config)


def _refuse_if_too_large(blank: nn.Module) -> None:
    count, memory = sum(one.numel() for one in blank.parameters()), total_memory_bytes(torch.device("cpu"))
    if 4 * count > memory:
        raise InputError(
            f"A model of {units.count(count)} parameters needs {units.size(4 * count)}, and this machine has "
            f"{units.size(memory)}. Lower model.hidden, or the size of the inputs."
        )
