"""What is fitted on a model's validation outputs: temperature scaling, and conformal ranges."""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MAX_LOGITS = 2_000_000  # that a temperature is fitted on
LOWEST_SCALE = 0.02
PRIOR_PRECISION = 4.0  # it keeps the scale near 1 if the examples are few, even if none of them is wrong
COVERAGE = 0.9
FEWEST_FOR_SLOPE = 100  # examples, for a range whose width depends on the predicted value


def fit_temperature(logits: Floats, targets: NDArray[np.int64], offsets: Floats) -> tuple[float, Floats]:
    """The likeliest scale of the logits (examples, classes), and multiple of the `offsets` that are added to them."""
    stride = 1 + logits.size // MAX_LOGITS
    logits = logits[::stride]
    rows = np.arange(len(logits))
    features = np.stack([logits - logits[rows, targets[::stride], None], offsets - offsets[targets[::stride], None]])

    def cost(factors: Floats) -> tuple[float, Floats]:
        """And the probabilities. The true class's logit is 0."""
        scaled = np.tensordot(factors, features, 1)
        top = scaled.max(1, keepdims=True)
        exponentials = np.exp(scaled - top)
        totals = exponentials.sum(1, keepdims=True)
        prior = PRIOR_PRECISION * np.square(factors - 1).sum() / 2
        return float((top + np.log(totals)).sum() + prior), exponentials / totals

    factors = np.ones(2)
    lowest, probabilities = cost(factors)
    for _ in range(30):  # Newton's method, with steps halved until they help
        weighted = features * probabilities
        means = weighted.sum(2)
        hessian = weighted.reshape(2, -1) @ features.reshape(2, -1).T - means @ means.T + PRIOR_PRECISION * np.eye(2)
        step = np.linalg.lstsq(hessian, means.sum(1) + PRIOR_PRECISION * (factors - 1))[0]
        while np.abs(step).max() > 1e-4:
            tried = np.maximum(factors - step, [LOWEST_SCALE, -np.inf])
            if (found := cost(tried))[0] < lowest:
                factors, (lowest, probabilities) = tried, found
                break
            step /= 2
        else:
            break
    return round(float(factors[0]), 4), (factors[1] * offsets).round(4)


def fit_range(predicted: Floats, true: Floats) -> dict[str, float] | None:
    """Split conformal prediction (Lei et al., 2018), with errors scaled by a line in the predicted value.

    A range reaches `max(floor, intercept + slope * value)` to each side. None if there are too few examples.
    """
    errors = np.abs(predicted - true)
    if (rank := math.ceil(COVERAGE * (len(errors) + 1))) > len(errors):
        return None
    mean = float(errors.mean()) or 1.0
    slope = 0.0
    if len(errors) >= FEWEST_FOR_SLOPE and np.ptp(predicted):
        slope = float(np.mean((predicted - predicted.mean()) * errors) / predicted.var())
    line = {"floor": mean / 3, "intercept": mean - slope * float(predicted.mean()), "slope": slope}
    factor = float(np.sort(errors / radius(line, predicted))[rank - 1])
    return {name: factor * value for name, value in line.items()}


def radius(line: dict[str, float], predicted: Floats) -> Floats:
    return np.maximum(line["floor"], line["intercept"] + line["slope"] * predicted)
