"""Sparse updates: which values of a difference are sent, and at what scale.

What is left out is not carried to the next round. At a bit for each parameter that remainder is as large as the step,
and sending it late makes the job overshoot. The kept values are scaled up to stand for it instead.
"""

import math
from itertools import pairwise

import numpy as np
from torch import nn

from trainkit.federated.protocol.updates import BLOCK
from trainkit.federated.protocol.weights import Arrays, Vector, WeightSpec, dot
from trainkit.training.optimizers.optim import hidden_matrices

# Embeddings, norms, biases and the output layer are few, and noise in them costs the most.
SENSITIVE_DENSITY = 0.6
SENSITIVE_SHARE = 1 / 3  # the most of the kept values that they get, unless they are more of the parameters than that

Densities = list[tuple[int, int, float]]  # of each span of whole blocks: its start, its end, and the fraction kept


def densities_of(model: nn.Module, spec: WeightSpec, density: float | None) -> Densities:
    """A span for each tensor, as nearly as blocks allow. Together they keep the fraction `density`."""
    if not density:
        return []
    count = spec.parameter_count
    hidden = hidden_matrices(model)
    others = {tensor.name for tensor in spec.tensors if not tensor.is_buffer and tensor.name not in hidden}
    is_sensitive = np.zeros(math.ceil(count / BLOCK), bool)  # by block
    cuts = {0, count} | {start // BLOCK * BLOCK for start, _, _ in spec.spans(hidden)}
    for start, end, _ in spec.spans(others):
        is_sensitive[start // BLOCK : math.ceil(end / BLOCK)] = True
        cuts |= {start // BLOCK * BLOCK, min(math.ceil(end / BLOCK) * BLOCK, count)}
    share = float(is_sensitive.mean())
    high = low = density
    if 0 < share < 1:
        high = max(density, min(SENSITIVE_DENSITY, density * SENSITIVE_SHARE / share))
        low = (density - high * share) / (1 - share)
    return [(start, end, high if is_sensitive[start // BLOCK] else low) for start, end in pairwise(sorted(cuts))]


def sparsified(difference: Vector, buffers: Vector, densities: Densities) -> Arrays:
    """Each span's largest values, scaled so that they go as far in the span's direction as the span itself does."""
    scales = np.zeros(math.ceil(len(difference) / BLOCK), np.float32)
    levels = np.zeros(len(difference), np.int8)
    for start, end, density in densities:
        values = difference[start:end]
        sizes = np.abs(values, dtype=np.float64)
        if not sizes.any():
            continue
        dropped = min(int(len(sizes) * (1 - density)), len(sizes) - 1)
        least = max(np.partition(sizes, dropped)[dropped], sizes.max() / 254)  # so that a level fits in int8
        with np.errstate(all="ignore"):  # the validator refuses a scale that is not finite
            rounded = np.copysign(np.floor(sizes / (2 * least) + 0.5), values).astype(np.float32)
            levels[start:end] = rounded
            scales[start // BLOCK : math.ceil(end / BLOCK)] = np.divide(dot(values, values), dot(rounded, values))
    return {"scales": scales, "buffers": buffers, "levels": levels}
