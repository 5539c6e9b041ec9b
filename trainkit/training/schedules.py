"""Learning-rate schedules. Steps count from 0."""

import math

from trainkit.config.schema import OptimConfig


def cosine_lr(step: int, warmup: int, total: int, lr: float, min_ratio: float = 0.1) -> float:
    """A linear rise over `warmup` steps, half a cosine down to `lr * min_ratio` at `total`, and flat after it."""
    if step < warmup:
        return lr * (step + 1) / warmup
    return lr * (min_ratio + (1 - min_ratio) * (1 + math.cos(math.pi * _share(step, warmup, total))) / 2)


def rate_factor(config: OptimConfig, step: int, total: int) -> float:
    """The share of the peak rate that a step uses."""
    warmup = config.warmup
    if step < warmup:
        return (step + 1) / warmup
    decay_start = max(warmup, round(total * (1 - config.decay_fraction)))
    if config.schedule == "constant" or step < decay_start:
        return 1.0
    if config.schedule == "cosine":
        return cosine_lr(step, decay_start, total, 1.0, config.min_ratio)
    return 1 - (1 - config.min_ratio) * _share(step, decay_start, total)


def _share(step: int, start: int, end: int) -> float:
    return 1.0 if step >= end else (step - start) / (end - start)
