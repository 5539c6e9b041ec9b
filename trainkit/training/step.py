"""The training step."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from trainkit.base.devices import to_device
from trainkit.base.seeding import derive_seed, seed_all
from trainkit.config.schema import Config
from trainkit.data import order
from trainkit.training.optim import Optimizer
from trainkit.training.ranks import holding_gradients
from trainkit.training.runtime import Runtime
from trainkit.training.schedules import rate_factor
from trainkit.training.sharding import local
from trainkit.training.task import Batch, Task

SCALE_GROWS_EVERY = 500  # updates


@dataclass(frozen=True)
class StepResult:
    """Its tensors are still on the device: reading them makes the host wait."""

    loss: Tensor
    grad_norm: Tensor | None  # None: float16 overflowed, and the update was skipped
    lr: float


def fresh_model(task: Task, seed: int) -> nn.Module:
    seed_all(derive_seed(seed, "init"))
    return task.build_model()


class Trainer:
    def __init__(self, task: Task, model: nn.Module, config: Config, runtime: Runtime) -> None:
        self.task, self.model, self.config, self.runtime = task, model, config, runtime
        self._spread = runtime.ranks.spread(model, config.train.parallel, runtime.device)
        self._forward = cast(nn.Module, torch.compile(self._spread)) if config.train.compile else self._spread
        self.optimizer = Optimizer(model, config.optim)
        # Small float16 gradients round to zero, so the loss is scaled up as far as they stay finite.
        self.loss_scale = 16.0

    def batch(self, step: int) -> Batch:
        """The whole batch of a step: a function of the seed and the step, and the same on every rank."""
        indices, epochs = order.draw(self.config.seed, step, self.config.train.batch, self.task.train_size)
        self.runtime.seed_all(derive_seed(self.config.seed, "batch", step))
        return self.task.train_batch(indices.tolist(), epochs.tolist())

    def step(self, step: int) -> StepResult:
        """Make the update that takes the weights from `step` to `step + 1`."""
        return self.update(self.batch(step), step, rate_factor(self.config.optim, step, self.config.train.steps))

    def update(self, batch: Batch, step: int, factor: float) -> StepResult:
        """One update on `batch`, at `factor` times the peak rate."""
        ranks, is_float16 = self.runtime.ranks, self.runtime.precision == "float16"
        scale = self.loss_scale if is_float16 else 1.0
        total, count = ranks.total(self._accumulate(batch, step, scale))
        count = count.clamp_min(1)

        # The gradients are of sums, averaged over the ranks. One product makes them those of the mean, and clips.
        grads = [parameter.grad for parameter in self.optimizer.parameters if parameter.grad is not None]
        to_mean = ranks.size / (count * scale)
        norm = ranks.norm(grads) * to_mean
        overflowed = is_float16 and not math.isfinite(norm)
        if not overflowed:
            clip = self.config.optim.clip
            clipping = (clip / (norm + 1e-6)).clamp_max(1.0) if clip else 1.0
            with torch.no_grad():
                torch._foreach_mul_([local(grad) for grad in grads], to_mean * clipping)
            self.optimizer.update(factor)
        self.optimizer.zero_grad()
        if is_float16:
            self.loss_scale *= 0.5 if overflowed else 2.0 if self.optimizer.updates % SCALE_GROWS_EVERY == 0 else 1.0
        return StepResult(total / count, None if overflowed else norm, factor * self.config.optim.lr)

    def _accumulate(self, batch: Batch, step: int, scale: float) -> Tensor:
        """Backpropagate this rank's part of the batch. Gives its summed loss and its count of targets."""
        runtime = self.runtime
        pieces = runtime.ranks.share(len(batch[0]), self.config.train.micro_batch)
        sums = torch.zeros(2, device=runtime.device)
        for number, piece in enumerate(pieces, start=1):
            runtime.seed(derive_seed(self.config.seed, "dropout", step, runtime.ranks.rank, number))
            rows = slice(piece.start, piece.stop) if piece else slice(1)  # with nothing to do, keep in step at weight 0
            with holding_gradients(self._spread) if number < len(pieces) else nullcontext():
                with runtime.autocast():
                    total, count = self.task.loss(
                        self._forward, tuple(to_device(part[rows], runtime.device) for part in batch)
                    )
                (total * (scale if piece else 0.0)).backward()
            if piece:
                sums[0] += total.detach()
                sums[1] += count
        return sums
