"""Learning-rate schedules. Steps count from 0."""

import math

from trainkit.config.optim import OptimConfig


def cosine_lr(step: int, warmup: int, total: int, lr: float, min_ratio: float = 0.1) -> float:
    """Linear warm-up for `warmup` steps, cosine decay to `lr * min_ratio` at `total`, and constant after that."""
    if step < warmup:
        return lr * (step + 1) / warmup
    return lr * (min_ratio + (1 - min_ratio) * (1 + math.cos(math.pi * _progress(step, warmup, total))) / 2)


def lr_factor(config: OptimConfig, step: int, total: int) -> float:
    """A step's learning rate, as a fraction of the peak."""
    warmup = config.warmup
    if step < warmup:
        return (step + 1) / warmup
    decay_start = max(warmup, round(total * (1 - config.decay_fraction)))
    if config.schedule == "constant" or step < decay_start:
        return 1.0
    if config.schedule == "cosine":
        return cosine_lr(step, decay_start, total, 1.0, config.min_ratio)
    return 1 - (1 - config.min_ratio) * _progress(step, decay_start, total)


def _progress(step: int, start: int, end: int) -> float:
    return 1.0 if step >= end else (step - start) / (end - start)
