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

DOWN, UP = "lora_A.weight", "lora_B.weight"  # as peft names them


def with_adapters(model: nn.Module, config: ModelConfig) -> nn.Module:
    """The model with its adapters, and with every parameter frozen that should not train."""
    head, encoder = list[nn.Module](), list[nn.Module]()
    if isinstance(model, TransformersModel):
        head, encoder = model.head(), model.modules_to_freeze() if config.freeze_encoder else []
    head_parameters = [one for part in head for one in part.parameters() if one.requires_grad]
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
        for name in (name for name in layers if name in chosen):
            model.set_submodule(name, LoRALinear(layers[name], config.lora))
    return model.train() if isinstance(model, TransformersModel) else model


def _adaptable_layers(model: nn.Module, skipped_parts: list[nn.Module]) -> dict[str, nn.Linear | Projection]:
    skipped = {one for part in skipped_parts for one in part.modules()}
    # The output layer is often tied to the embedding, and then its adapter could not be merged.
    output = model.network.get_output_embeddings() if isinstance(model, TransformersModel) else None
    return {
        name: one
        for name, one in model.named_modules()
        if isinstance(one, nn.Linear | Projection) and one not in skipped and one is not output and name != "lm_head"
    }


@torch.no_grad()
def merge_adapters(model: nn.Module) -> None:
    """Add each adapter's update to its layer's weight, and remove the adapter."""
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
    named = {name: one for name, one in model.named_parameters(remove_duplicate=False) if one.requires_grad}
    chosen = {named[name] for name in matching(named, patterns, what)}
    for parameter in named.values():
        parameter.requires_grad_(parameter in chosen)


def matching(names: Collection[str], patterns: Sequence[str], what: str) -> set[str]:
    """A pattern may have `*`, `?` and `[...]`, and matches one or more whole components of a dotted name."""
    found: set[str] = set()
    for pattern in patterns:
        if not (matched := {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")}):
            near = suggestion(pattern, {*names, *(part for name in names for part in name.split("."))})
            shown = dict.fromkeys([*list(names)[:4], *list(names)[-3:]])
            raise InputError(f"{what}: {pattern} matches nothing that can train.{near} Some names: {', '.join(shown)}.")
        found |= matched
    return found
