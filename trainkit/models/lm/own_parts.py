"""A built-in transformer with parts of the user's: `model.attention`, `model.mlp`, `model.norm` and `model.edit`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.errors import InputError
from trainkit.base.user_code import Code
from trainkit.config.model import ModelConfig
from trainkit.models.extras import with_extras
from trainkit.models.lm.rotary import Rotary, rotate
from trainkit.models.lm.transformer import Transformer

_IN_A_BLOCK = {"attention": ["self_attn"], "mlp": ["mlp"], "norm": ["input_layernorm", "post_attention_layernorm"]}


class Rope(nn.Module):
    """The decoder's rotary positions, for queries or keys of the shape (batch, heads, time, head size)."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.rotary = Rotary(config)

    def forward(self, x: Tensor) -> Tensor:
        cos, sin = (part[:, 0].to(x.dtype) for part in self.rotary(torch.arange(x.shape[-2], device=x.device)))
        return rotate(x, cos, sin)


def with_own_parts(model: nn.Module, config: ModelConfig, code: Mapping[str, Code]) -> nn.Module:
    """The model is built whole first, so its other weights are those that it has without the parts."""
    assert isinstance(model, Transformer)
    model.takes_cache = False
    for part, spec in config.parts.items():
        for layer, block in enumerate(model.blocks):
            for name in _IN_A_BLOCK.get(part, []):
                block.set_submodule(name, _part(code[spec], part, config, layer))
    if config.norm:
        model.set_submodule(model.FINAL_NORM, _part(code[config.norm], "norm", config, config.layers))
    return _edited(model, code[config.edit], config) if config.edit else model


def _part(code: Code, part: str, config: ModelConfig, layer: int) -> nn.Module:
    offered = {name: getattr(config, name) for name in ("width", "mlp_width", "heads", "kv_heads", "layers", "dropout")}
    offered |= {"head_size": config.head_width, "context": config.longest, "layer": layer}
    offered |= {"rope": Rope(config)} if part == "attention" else {}
    module = _module(code, code.call(getattr(config, f"{part}_args"), offered, f"model.{part}_args"))
    module.register_forward_pre_hook(_input_alone)
    module.register_forward_hook(_check_shape)
    return module


def _edited(model: Transformer, code: Code, config: ModelConfig) -> nn.Module:
    base = set(model.parameters())
    edited = _module(code, code.call(config.edit_args, {"width": config.width}, "model.edit_args", model))
    for name, parameter in edited.named_parameters():
        if config.is_partial and not parameter.requires_grad and parameter not in base:
            raise InputError(
                f"{code.spec} adds the frozen parameter {name}, and checkpoints leave out frozen parameters. "
                "Make it a buffer, or keep the pretrained model's own parameter."
            )
    return edited


def _module(code: Code, returned: Any) -> nn.Module:
    if not isinstance(returned, nn.Module):
        raise InputError(f"{code.spec} should return a torch.nn.Module, and returned a {type(returned).__name__}.")
    return with_extras(returned)


def _input_alone(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A block gives its attention the positions and a KV cache too."""
    return args[:1]


def _check_shape(module: nn.Module, args: tuple[Tensor], output: Any) -> None:
    if not isinstance(output, Tensor) or output.shape != args[0].shape:
        found = f"the shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(
            f"{type(module).__name__} should return the shape that it is given, {tuple(args[0].shape)}, "
            f"and returned {found}."
        )
