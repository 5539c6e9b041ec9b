"""Learning-rate schedules. Steps count from 0."""

import math

from trainkit.base.errors import InputError
from trainkit.base.user_code import Code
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


def own_factor(code: Code, config: OptimConfig, step: int, total: int) -> float:
    """The same from the user's schedule, which does any warm-up itself."""
    offered = {name: getattr(config, name) for name in ("warmup", "min_ratio", "decay_fraction")}
    factor = code.call(config.schedule_args, {"step": step, "steps": total, **offered}, "optim.schedule_args")
    factor = factor.item() if getattr(factor, "ndim", None) == 0 else factor
    if not (isinstance(factor, int | float) and 0 <= factor < math.inf):
        raise InputError(
            f"{code.spec} should return a fraction of optim.lr, of 0 or more. "
            f"At step {step:,} it returned {factor!r:.80}."
        )
    return float(factor)


def _progress(step: int, start: int, end: int) -> float:
    return 1.0 if step >= end else (step - start) / (end - start)
