"""Calibrating a private classifier on the coordinator's public sample, which costs no privacy.

DP-SGD clips the gradients of the records that the model gets wrong the most, which leaves it far too sure of itself.
So its logits get one scale, and a bias for each class (Platt scaling). Both go into the output layer, so a checkpoint
needs nothing else. The sites go on training the weights as they were before.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.federated.protocol.weights import Arrays, Vector, WeightSpec

Calibration = dict[str, Any]  # `scale` and `bias`; and the output layer's `spans` in the vector, its bias last

MAX_LOG_SCALE = 5.0


def calibrated(weights: Vector, calibration: Calibration | None) -> Vector:
    """Elementwise float32, so bit-identical on any machine."""
    if not calibration:
        return weights
    weights = weights.copy()
    for start, end in calibration["spans"]:
        weights[start:end] *= np.float32(calibration["scale"])
    weights[start:end] += np.array(calibration["bias"], np.float32)
    return weights


def replaced_values(weights: Vector, calibration: Calibration | None) -> Arrays:
    """What a checkpoint keeps beside the outer optimizer's state, so that `uncalibrated` can undo the calibration."""
    if not calibration:
        return {}
    indices = np.concatenate([np.arange(*span) for span in calibration["spans"]])
    return {"uncalibrated_indices": indices, "uncalibrated": weights[indices]}


def uncalibrated(weights: Vector, outer: Arrays) -> Vector:
    """A checkpoint's weights as the sites train them. They are changed in place."""
    if "uncalibrated" in outer:
        weights[outer["uncalibrated_indices"]] = outer["uncalibrated"]
    return weights


def fit_scale_and_bias(logits: Tensor, targets: Tensor, class_weights: object) -> tuple[float, list[float]]:
    """The targets are smoothed as Platt's are, so that a small sample with no error does not give certainty."""
    count, classes = logits.shape
    doubt = (1 / (targets.bincount(minlength=classes) + 2))[targets, None]
    wanted = torch.where(F.one_hot(targets, classes).bool(), 1 - doubt, doubt / (classes - 1))
    weight = torch.tensor(list(class_weights.values())) if isinstance(class_weights, dict) else None
    log_scale = torch.zeros((), requires_grad=True)
    bias = torch.zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS([log_scale, bias], max_iter=100, line_search_fn="strong_wolfe")

    def scale() -> Tensor:
        return log_scale.clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE).exp()

    def objective() -> Tensor:
        optimizer.zero_grad()
        prior = bias.square().sum() / 2  # a class with few examples keeps a bias near 0
        value = (F.cross_entropy(logits * scale() + bias, wanted, weight, reduction="sum") + prior) / count
        value.backward()
        return value

    optimizer.step(objective)
    return float(scale().detach()), bias.tolist()


def output_spans(
    model: nn.Module, spec: WeightSpec, logits: Callable[[Vector], Tensor], weights: Vector
) -> list[list[int]]:
    """Where the layers are whose outputs add up to the logits. Empty if the model does not end in such layers.

    The candidates are tried, since a model of the user's own may do anything after its last linear layer. The
    tabular model adds a linear model, its first layer, to an MLP.
    """
    before = logits(weights)
    classes = before.shape[1]
    layers = [name for name, layer in model.named_modules() if getattr(layer, "out_features", None) == classes]
    bias = torch.linspace(-1, 1, classes)
    for chosen in (layers[-1:], layers[:1] + layers[-1:]):
        names = [f"{layer}.{part}".lstrip(".") for layer in dict.fromkeys(chosen) for part in ("weight", "bias")]
        spans = [span[:2] for name in names for span in spec.spans([name])]
        if spans and spans[-1][1] - spans[-1][0] == classes:
            after = logits(calibrated(weights, {"scale": 0.5, "bias": bias.tolist(), "spans": spans}))
            if torch.allclose(after.log_softmax(-1), (before / 2 + bias).log_softmax(-1), rtol=0.01, atol=0.02):
                return spans
    return []
