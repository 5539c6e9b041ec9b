"""Which parameters train: those that match `model.trainable`, and LoRA adapters."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase

import torch
from torch import nn

from trainkit.base.errors import InputError, suggestion
from trainkit.config.model import ModelConfig
from trainkit.models.hf.base import TransformersModel
from trainkit.models.lm.linear import Linear, LoRALinear, Projection
from trainkit.models.lm.quantize import restored

# As peft names them.
DOWN = "lora_A.weight"
UP = "lora_B.weight"


def with_adapters(model: nn.Module, config: ModelConfig) -> nn.Module:
    """The model with its adapters, and with every parameter frozen that should not train."""
    head = list[nn.Module]()
    encoder = list[nn.Module]()
    if isinstance(model, TransformersModel):
        head = model.head()
        encoder = model.modules_to_freeze() if config.freeze_encoder else model.frozen_by_default()
    head_parameters = [parameter for part in head for parameter in part.parameters() if parameter.requires_grad]
    if config.lora or config.trainable:
        train_only(model, config.trainable or [], "model.trainable")
    else:
        for part in encoder:
            part.requires_grad_(False)
    for parameter in head_parameters:
        parameter.requires_grad_(True)
    if config.lora:
        layers = _adaptable_layers(model, head)
        if not config.lora.targets:  # beside a frozen encoder, the decoder if there is one
            layers = _adaptable_layers(model, [*head, *encoder]) or layers
        chosen = matching(layers, config.lora.targets or ["*"], "model.lora.targets")
        for name, layer in layers.items():
            if name in chosen:
                model.set_submodule(name, LoRALinear(layer, config.lora))
    return model.train() if isinstance(model, TransformersModel) else model


def _adaptable_layers(model: nn.Module, skipped_parts: list[nn.Module]) -> dict[str, nn.Linear | Projection]:
    skipped = {module for part in skipped_parts for module in part.modules()}
    # The output layer is often tied to the embedding, and then its adapter could not be merged.
    if isinstance(model, TransformersModel):
        skipped.add(model.network.get_output_embeddings())
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Projection) and module not in skipped and name != "lm_head"
    }


@torch.no_grad()
def merge_adapters(model: nn.Module) -> None:
    """Add each adapter's update to its layer's weight, and remove the adapter. A quantised model becomes float32."""
    is_transposed = any(getattr(module, "is_transposed", False) for module in model.modules())
    for name, parameter in model.named_parameters():
        if not parameter.is_floating_point():
            parameter.data = restored(name, parameter.data, is_transposed)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, LoRALinear):
            merged = Linear(layer.lora_A.in_features, layer.lora_B.out_features, device="meta")
            merged.weight = nn.Parameter(layer.matrix + layer.lora_B.weight @ layer.lora_A.weight * layer.scale)
            merged.register_parameter("bias", layer.bias)
            model.set_submodule(name, merged)


@contextmanager
def adapters_disabled(model: nn.Module) -> Iterator[None]:
    scales = {layer: layer.scale for layer in model.modules() if isinstance(layer, LoRALinear)}
    try:
        for layer in scales:
            layer.scale = 0.0
        yield
    finally:
        for layer, scale in scales.items():
            layer.scale = scale


def train_only(model: nn.Module, patterns: Sequence[str], what: str) -> None:
    parameters = model.named_parameters(remove_duplicate=False)
    named = {name: parameter for name, parameter in parameters if parameter.requires_grad}
    chosen = {named[name] for name in matching(named, patterns, what)}
    for parameter in named.values():
        parameter.requires_grad_(parameter in chosen)


def matching(names: Collection[str], patterns: Sequence[str], what: str) -> set[str]:
    """A pattern may have `*`, `?` and `[...]`, and matches one or more whole components of a dotted name."""
    found: set[str] = set()
    for pattern in patterns:
        matched = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")}
        if not matched:
            near = suggestion(pattern, {*names, *(part for name in names for part in name.split("."))})
            shown = dict.fromkeys([*list(names)[:4], *list(names)[-3:]])
            raise InputError(f"{what}: {pattern} matches nothing that can train.{near} Some names: {', '.join(shown)}.")
        found |= matched
    return found
