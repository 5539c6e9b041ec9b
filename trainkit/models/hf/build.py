"""Building a network from its transformers config, with a pretrained model's weights or with random ones."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.console import join_names
from trainkit.base.errors import InputError
from trainkit.base.extras import quiet_transformers
from trainkit.config.model import ModelConfig
from trainkit.models.hf.base import TransformersModel
from trainkit.models.hf.causal import CausalModel
from trainkit.models.hf.classifiers import Classifier, ImageClassifier, TextClassifier
from trainkit.models.hf.mean_pooling import set_up_pooling_layer, with_pooling_layer
from trainkit.models.hf.speech import CTCModel, Whisper
from trainkit.models.hf.text_encoders import SentenceEncoder, TokenClassifier
from trainkit.models.shapes import Shapes, initial_bias, output_size

# By the `task` in shapes["transformers"].
WRAPPERS: dict[str, type[TransformersModel]] = {
    "causal": CausalModel,
    "image": ImageClassifier,
    "text": TextClassifier,
    "entities": TokenClassifier,
    "embedding": SentenceEncoder,
    "whisper": Whisper,
    "ctc": CTCModel,
}
# SpecAugment needs an embedding that many checkpoints lack, and fails on short clips. LayerDrop leaves ranks waiting.
_SPEECH_OVERRIDES = {"apply_spec_augment": False, "mask_time_prob": 0.0, "mask_feature_prob": 0.0, "layerdrop": 0.0}


def build_transformers(
    config: ModelConfig, shapes: Shapes, weights: Mapping[str, Tensor] | None = None
) -> TransformersModel:
    spec = shapes["transformers"]
    wrapper = WRAPPERS[spec["task"]]
    given = _without_kernels(spec["config"])
    given |= {key: value for key, value in _SPEECH_OVERRIDES.items() if key in given and spec["task"] == "ctc"}
    if issubclass(wrapper, Classifier):
        given["id2label"] = {number: str(number) for number in range(output_size(shapes))}
    pooled = with_pooling_layer(given) if config.mean_pooling else None
    with quiet_transformers() as transformers:
        try:
            settings = transformers.CONFIG_MAPPING[given["model_type"]].from_dict(pooled or given)
            network, report = _network(getattr(transformers, wrapper.auto_class), settings, weights)
        except Exception as error:  # each model checks its config in its own way
            raise InputError(
                f"transformers {transformers.__version__} cannot build this {given['model_type']} model "
                f"({type(error).__name__}: {' '.join(str(error).split())[:300]})."
            ) from error
        if spec["generation"]:
            network.generation_config = transformers.GenerationConfig.from_dict(spec["generation"])
    model = wrapper(network, **spec.get("options", {}))
    new_modules = [*model.head(), *(set_up_pooling_layer(network) if pooled else [])]
    if weights is not None:
        _check_loaded(network, new_modules, report, config.pretrained or "The model")
        if isinstance(model, Classifier):
            _initialise_output(model.output_layer, shapes)
    return model.train()


def _network(auto_class: Any, settings: Any, weights: Mapping[str, Tensor] | None) -> tuple[Any, dict[str, Any]]:
    options = {"dtype": torch.float32, "trust_remote_code": False}
    if weights is None:
        return auto_class.from_config(settings, **options), {}
    with torch.device("meta"):  # an Auto class takes no state dict, so this finds the class that it would choose
        empty = auto_class.from_config(settings, **options)
    network, report = type(empty).from_pretrained(
        None,
        config=settings,
        state_dict=dict(weights),
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    for name, parameter in empty.named_parameters():
        if not parameter.requires_grad:  # such as Whisper's sinusoidal positions, which loading has made trainable
            network.get_parameter(name).requires_grad_(False)
    return network, report


def _without_kernels(config: Mapping[str, Any]) -> dict[str, Any]:
    """A key such as `_attn_implementation` can name a kernel on the Hub, which transformers would download and run."""
    return {
        key: _without_kernels(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if "implementation" not in key and not key.startswith("_")
    }


def _check_loaded(network: nn.Module, new_modules: list[nn.Module], report: Mapping[str, Any], name: str) -> None:
    """transformers fills in what is missing with random values. Only new modules, such as a head, may be."""
    new = {module for part in new_modules for module in part.modules()}
    absent = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if wrong := sorted(key for key in absent if network.get_submodule(key.rpartition(".")[0]) not in new):
        raise InputError(
            f"The weights of {name} do not fit its config.json. Missing, or of another shape: {join_names(wrong, 5)}."
        )


@torch.no_grad()
def _initialise_output(layer: nn.Linear, shapes: Shapes) -> None:
    """For new labels it starts at zero, which predicts every class alike, or the mean."""
    if not shapes.get("keeps_head"):
        for parameter in layer.parameters():
            parameter.zero_()
        if layer.bias is not None:
            layer.bias.fill_(initial_bias(shapes))
    elif target := shapes.get("target"):  # an export predicts in the target's own unit, and trainkit standardises it
        layer.bias.sub_(target["mean"])
        for parameter in layer.parameters():
            parameter.div_(target["std"])
