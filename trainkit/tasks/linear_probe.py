"""Fitting a new output layer on a pretrained encoder as it is, before everything trains (Kumar et al., 2022).

From a head that knows nothing, the first steps would bend the encoder at random.
"""

import numpy as np
import torch
from torch import Tensor

from trainkit.base.console import Progress
from trainkit.data.examples import Examples
from trainkit.data.order import scramble
from trainkit.models.hf.classifiers import TextClassifier
from trainkit.tasks.heads.base import Loss
from trainkit.training.evaluate import evaluating

MAX_EXAMPLES = 5000
BATCH = 32
L2 = 0.05  # beside the summed loss, for features whose mean squared length is 1


def fit_output_layer(model: TextClassifier, examples: Examples, loss: Loss) -> None:
    layer = model.output_layer
    chosen = np.argsort(scramble(np.arange(len(examples), dtype=np.uint64), 0))[:MAX_EXAMPLES]
    chosen = chosen[np.argsort((examples.inputs(chosen) >= 0).sum(1), kind="stable")]  # by length, for less padding
    found: list[Tensor] = []
    with (
        evaluating(model),
        layer.register_forward_pre_hook(lambda _, given: found.append(given[0].float().cpu())),
        Progress("fitting the head", len(chosen)) as progress,
    ):
        for part in np.array_split(chosen, -(-len(chosen) // BATCH)):
            model.logits(torch.from_numpy(examples.inputs(part)).to(layer.weight.device))
            progress.advance(len(part))
    weight, bias = _fitted(torch.cat(found), torch.from_numpy(examples.targets(chosen)), layer.out_features, loss)
    layer.weight.data.copy_(weight)
    layer.bias.data.copy_(bias)


def _fitted(features: Tensor, targets: Tensor, outputs: int, loss: Loss) -> tuple[Tensor, Tensor]:
    mean = features.mean(0)
    scale = (features - mean).square().sum(1).mean().sqrt().clamp_min(1e-6)
    standardised = (features - mean) / scale
    weight = torch.zeros(outputs, features.shape[1], requires_grad=True)
    bias = torch.zeros(outputs, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=60, line_search_fn="strong_wolfe")

    def cost() -> Tensor:
        optimizer.zero_grad()
        penalty = L2 * weight.square().sum() / 2
        value = (loss(standardised @ weight.T + bias, targets)[0] + penalty) / len(features)
        value.backward()
        return value

    optimizer.step(cost)
    return (weight / scale).detach(), (bias - weight @ mean / scale).detach()
