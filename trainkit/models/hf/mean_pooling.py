"""Mean pooling for a text classifier, as one more layer of its encoder.

transformers' classifiers read the first token, and sentence encoders were trained for the mean of all. A layer that
attends to every token alike puts that mean there, and the model stays one that transformers loads with no custom code.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

# Their layers have six linear layers: query, key, value, attention output, and the two of the MLP.
_LAYER_COUNTS = dict.fromkeys(["bert", "camembert", "electra", "mpnet", "roberta", "xlm-roberta"], "num_hidden_layers")
_LAYER_COUNTS |= {"distilbert": "n_layers"}
_GAIN = 100.0  # of the mean, over the first token's own value in the residual stream
_OUTPUT_SCALE = 0.25  # at which the tanh of BERT's pooler is nearly linear


def with_pooling_layer(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """None for another architecture, and for a classifier, whose first token has been trained already."""
    key = _LAYER_COUNTS.get(config["model_type"], "")
    if key not in config or "ForSequenceClassification" in str(config.get("architectures")):
        return None
    return {**config, key: config[key] + 1}


@torch.no_grad()
def set_up_pooling_layer(network: Any) -> list[nn.Module]:
    """Returns the modules that it has set and frozen."""
    layer = next(module for module in network.base_model.modules() if isinstance(module, nn.ModuleList))[-1]
    for parameter in layer.parameters():
        parameter.zero_()
    _, _, value, output, _, _ = (module for module in layer.modules() if isinstance(module, nn.Linear))
    nn.init.eye_(value.weight)
    nn.init.eye_(output.weight).mul_(_GAIN)
    first_norm, last_norm = (module for module in layer.modules() if isinstance(module, nn.LayerNorm))
    first_norm.weight.fill_(1)
    last_norm.weight.fill_(_OUTPUT_SCALE)
    modules = [layer]
    if pooler := getattr(network.base_model, "pooler", None):
        nn.init.eye_(pooler.dense.weight)
        pooler.dense.bias.zero_()
        modules.append(pooler)
    return [module.requires_grad_(False) for module in modules]
