"""Which parameters train: those that match `model.trainable`, and LoRA adapters."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.base.errors import InputError, suggestion
from trainkit.config.model import Lora, ModelConfig
from trainkit.models import kernels
from trainkit.models.gpt2 import Projection
from trainkit.models.transformers.base import TransformersModel

DOWN, UP = "lora_A.weight", "lora_B.weight"  # as peft names them


class LoRALinear(nn.Module):
    """A linear layer plus a low-rank update, which starts at zero. Its tensors keep their names."""

    def __init__(self, layer: nn.Linear | Projection, lora: Lora) -> None:
        super().__init__()
        self.weight, self.bias, self.is_transposed = layer.weight, layer.bias, isinstance(layer, Projection)
        outputs, inputs = layer.weight.shape[:: -1 if self.is_transposed else 1]
        self.lora_A = nn.Linear(inputs, lora.rank, bias=False, device=layer.weight.device)
        self.lora_B = nn.Linear(lora.rank, outputs, bias=False, device=layer.weight.device)
        nn.init.zeros_(self.lora_B.weight)
        self.scale, self.dropout = lora.scale, lora.dropout

    def forward(self, x: Tensor) -> Tensor:
        change = self.lora_B(self.lora_A(F.dropout(x, self.dropout, self.training)) * self.scale)
        return kernels.linear(x, self.weight.T if self.is_transposed else self.weight, self.bias) + change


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
            merged = nn.Linear(layer.lora_A.in_features, layer.lora_B.out_features, device="meta")
            merged.weight = nn.Parameter(layer.weight + layer.lora_B.weight @ layer.lora_A.weight * layer.scale)
            merged.register_parameter("bias", layer.bias)
            model.set_submodule(name, merged)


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
