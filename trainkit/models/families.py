"""The model families, by `model.kind`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainkit.config.model import ModelConfig
from trainkit.config.schema import Config
from trainkit.config.section import OWN
from trainkit.models.cnn import build_cnn
from trainkit.models.ensemble import Ensemble
from trainkit.models.hf.build import build_transformers
from trainkit.models.lm.decoder import Decoder
from trainkit.models.lm.gpt2 import GPT2
from trainkit.models.lm.hf_config import DECODER_FORMAT, GPT2_FORMAT, HuggingFaceFormat
from trainkit.models.lm.sizes import ModelSize, decoder_size, gpt2_size
from trainkit.models.lm.transformer import Transformer
from trainkit.models.mlp import build_mlp, mlp_widths
from trainkit.models.shapes import Shapes
from trainkit.models.tabular import TabularModel


@dataclass(frozen=True)
class Family:
    """Everything that depends on the architecture. Other code asks this, and never tests `model.kind`."""

    build: Callable[[ModelConfig, Shapes], nn.Module] | None  # None: the user's own code builds it
    size: Callable[[ModelConfig, Shapes], ModelSize] | None = None  # None: it is built, and then measured
    hugging_face: HuggingFaceFormat | None = None  # None: transformers has no class for it
    splits_into_layers: bool = False  # a server can place its layers on several nodes
    takes_packed_batches: bool = False  # sequences can lie end to end, with no padding
    takes_any_length: bool = False  # a text may be of any length up to its longest, whatever it was trained on
    keeps_frozen_in_16_bits: bool = False  # in training, frozen matrices keep the dtype that they are stored in
    predicts_last_token_only: bool = False  # on text, a window has one target and not one at each position
    mlp_widths: Callable[[ModelConfig, Shapes], list[int]] | None = None  # of a plain MLP, which a browser can train
    table_encoding: str = "dense"  # how it takes a table's columns; see data/table/columns.py
    # Builds it with pretrained weights, whose names may differ from the model's. None: they load by name.
    from_pretrained: Callable[[ModelConfig, Shapes, Mapping[str, Tensor] | None], nn.Module] | None = None


def _transformer(
    network: Callable[[ModelConfig, int], Transformer],
    size: Callable[[ModelConfig, Shapes], ModelSize],
    hugging_face: HuggingFaceFormat,
) -> Family:
    return Family(
        lambda config, shapes: network(config, shapes["vocab_size"]),
        size,
        hugging_face,
        splits_into_layers=True,
        takes_packed_batches=True,
        takes_any_length=True,
        keeps_frozen_in_16_bits=True,
    )


FAMILIES = {
    "decoder": _transformer(Decoder, decoder_size, DECODER_FORMAT),
    "gpt2": _transformer(GPT2, gpt2_size, GPT2_FORMAT),
    "mlp": Family(build_mlp, predicts_last_token_only=True, mlp_widths=mlp_widths),
    "tabular": Family(TabularModel, table_encoding="indexed"),
    "ensemble": Family(Ensemble, table_encoding="members"),
    "cnn": Family(build_cnn),
    "transformers": Family(build_transformers, table_encoding="tokens", from_pretrained=build_transformers),
    OWN: Family(None),
}


def family_of(config: Config | ModelConfig) -> Family:
    family = FAMILIES[config.family]
    if not (config.model if isinstance(config, Config) else config).parts:
        return family
    # Nothing is known of a user's part, not even that it treats each token alone.
    return Family(family.build, takes_any_length=True)


def build_model(config: ModelConfig, shapes: Shapes) -> nn.Module:
    build = family_of(config).build
    assert build, "only built-in models are built here"
    return build(config, shapes)


def meta_model(config: ModelConfig, shapes: Shapes) -> nn.Module:
    """The model on the meta device: its parameters have no memory until they are loaded from a file."""
    with torch.device("meta"), _Uninitialised():
        return build_model(config, shapes)


class _Uninitialised(TorchFunctionMode):
    """Skips weight initialisation, which on the meta device imports the compiler and takes seconds."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        if func is torch.Tensor.normal_:
            return args[0]
        return func(*args, **kwargs or {})
