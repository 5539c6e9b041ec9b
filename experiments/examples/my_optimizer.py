"""An optimizer and a schedule of one's own: optim.kind=my_optimizer.py:Lion optim.schedule=my_optimizer.py:wsd"""

from collections.abc import Iterable

import torch
from torch import Tensor


class Lion(torch.optim.Optimizer):
    """Each weight moves by the sign of its momentum (Chen et al., 2023). `betas` can be set under `optim.args`."""

    def __init__(self, params: Iterable[Tensor], lr: float, betas: tuple[float, float] = (0.9, 0.99)) -> None:
        super().__init__(params, {"lr": lr, "betas": betas})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            fast, slow = group["betas"]
            for weight in group["params"]:
                if weight.grad is not None:
                    momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                    weight.sub_(weight.grad.lerp(momentum, fast).sign(), alpha=group["lr"])
                    momentum.lerp_(weight.grad, 1 - slow)


def wsd(step: int, steps: int, warmup: int, cooldown: float = 0.2) -> float:
    """Warm up, stay at the peak, and then fall as a square root. It returns a fraction of `optim.lr`."""
    cooled = max(0.0, (step / steps - 1 + cooldown) / cooldown)
    return min(1.0, (step + 1) / max(1, warmup)) * (1 - float(cooled**0.5))
