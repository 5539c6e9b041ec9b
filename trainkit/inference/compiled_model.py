"""A built-in transformer that is in memory, copied for the compiled kernels: a pipeline of one stage."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trainkit.base.console import say
from trainkit.base.devices import free_memory_bytes
from trainkit.base.process import release_memory
from trainkit.hub.weights import Adapter
from trainkit.inference.stage import ChunkSpec, Stage
from trainkit.inference.stage_weights import StageWeights
from trainkit.models.lm.linear import LoRALinear
from trainkit.models.lm.transformer import Transformer, is_built_in
from trainkit.models.lora import DOWN, UP
from trainkit.training.step import is_checkpointed

_TORCH_MODULES = (nn.Embedding, nn.Identity, nn.LayerNorm, nn.Linear, nn.ModuleList)


def can_compile(model: nn.Module) -> bool:
    """Not with a user's own modules or hooks, or under FSDP, since the kernels would leave those out."""
    return (
        is_built_in(model)
        and all(type(parameter) is nn.Parameter and parameter.is_cpu for parameter in model.parameters())
        and all(map(_is_unchanged, model.modules()))
    )


def has_room_for_copy(model: nn.Module) -> bool:
    return 2 * sum(parameter.nbytes for parameter in model.parameters()) < free_memory_bytes(torch.device("cpu"))


class Fingerprint(NamedTuple):
    """It changes if a compiled copy would."""

    base: object
    adapters: object


def fingerprint(model: nn.Module) -> Fingerprint | None:
    if not can_compile(model):
        return None
    scales = [layer.scale for layer in model.modules() if isinstance(layer, LoRALinear)]
    states = {name: _state(tensor) for name, tensor in model.named_parameters()}
    adapters = [states.pop(name) for name in list(states) if name.endswith((DOWN, UP))]
    return Fingerprint((scales, states), adapters)


@torch.no_grad()
def _state(tensor: Tensor) -> tuple[int, float]:
    """A write through `.data` changes a tensor's sum, but not its version."""
    return tensor._version, tensor.sum(dtype=torch.float32).item() if tensor.is_floating_point() else 0


def _is_unchanged(module: nn.Module) -> bool:
    is_built_in = type(module) in _TORCH_MODULES or type(module).__module__.startswith("trainkit.models.lm.")
    has_own_forward = "forward" in vars(module) and not is_checkpointed(module)
    return is_built_in and not (module._forward_hooks or module._forward_pre_hooks or has_own_forward)


class CompiledModel:
    @torch.no_grad()
    def __init__(self, model: nn.Module, moves: bool = False) -> None:
        """With `moves`, each layer's parameters are freed once they are copied, and `model` cannot be used again."""
        from trainkit.inference.cpu.backend import CompiledBackend  # numba is slow to import

        assert isinstance(model, Transformer)
        parameters = dict(model.named_parameters())
        scales = [layer.scale for layer in model.modules() if isinstance(layer, LoRALinear)]
        weights = StageWeights(model, parameters, [Adapter(parameters, scales[0]) if any(scales) else None])
        self._weights = weights
        self._backend = CompiledBackend(model, 1)
        self._stage = Stage(self._backend, sys.maxsize)
        self._backend.load_ends(weights.ends())
        for layer in self._stage.keep_only(range(len(model.blocks))):
            self._stage.load_layer(layer, weights.layer(layer))
            if moves:
                _free(model.blocks[layer])
        if moves:
            _free(model)
        self.logits = self._stage.logits
        self.copy_cache = self._stage.copy_cache
        self.drop_cache = self._stage.drop_cache

    @torch.no_grad()
    def update_adapters(self) -> None:
        """Copy the model's adapters again, after a training step."""
        self._backend.update_adapters(self._weights.read)

    def forward(self, tokens: list[int], chunks: Sequence[ChunkSpec]) -> Tensor:
        return self._stage.forward(self._stage.embed(tokens, chunks), chunks)

    def warn(self, text: str) -> None:
        say(text)


def _free(module: nn.Module) -> None:
    for parameter in module.parameters():
        parameter.data = parameter.new_empty(0)
    release_memory()
