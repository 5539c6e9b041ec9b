"""Building the model that a config names."""

from collections.abc import Mapping
from types import MappingProxyType

import torch
from torch import nn

from trainkit.base import units
from trainkit.base.devices import total_memory_bytes
from trainkit.base.errors import InputError
from trainkit.base.user_code import Code
from trainkit.config.model import ModelConfig
from trainkit.config.section import names_code
from trainkit.hub.weights import Weights, load_quantized, load_weights
from trainkit.models.extras import with_extras
from trainkit.models.families import build_model, family_of, meta_model
from trainkit.models.lm.own_parts import with_own_parts
from trainkit.models.lora import with_adapters
from trainkit.models.shapes import Shapes


def make_model(
    config: ModelConfig,
    shapes: Shapes,
    code: Code | None,
    base: Weights | None = None,
    for_training: bool = False,
    parts: Mapping[str, Code] = MappingProxyType({}),
) -> nn.Module:
    """Built-in or the user's own, with the weights of `base` if there are any, and with its adapters.

    `parts` has the code of `config.parts`, by its name there.
    It is in float32, or quantised. Only for training, a language model's frozen matrices keep their stored dtype.
    """
    if config.parts:
        return with_own_parts(make_model(config.without_parts(), shapes, None, base), config, parts)
    if code and names_code(config.kind):
        model = code.call(config.args, shapes, "model.args")
        # `check_model` refuses a result that is not a module.
        return with_adapters(with_extras(model), config) if isinstance(model, nn.Module) else model
    if from_pretrained := family_of(config).from_pretrained:
        return with_adapters(from_pretrained(config, shapes, base), config)
    if not family_of(config).size:  # the others are refused earlier, by `refuse_what_cannot_fit`
        _refuse_if_too_large(meta_model(config, shapes))
    if not base:
        return with_adapters(build_model(config, shapes), config)
    if config.quantize:
        return with_adapters(load_quantized(base, meta_model(config, shapes), config), config)
    dtype = None if for_training and family_of(config).keeps_frozen_in_16_bits else torch.float32
    model = with_adapters(load_weights(base, meta_model(config, shapes), dtype), config)
    for parameter in model.parameters():
        if parameter.requires_grad or parameter.ndim < 2:
            parameter.data = parameter.data.float()
    return model


def _refuse_if_too_large(model: nn.Module) -> None:
    count = sum(parameter.numel() for parameter in model.parameters())
    memory = total_memory_bytes(torch.device("cpu"))
    if 4 * count > memory:
        raise InputError(
            f"A model of {units.count(count)} parameters needs {units.size(4 * count)}, and this machine has "
            f"{units.size(memory)}. Lower model.hidden, or the size of the inputs."
        )
