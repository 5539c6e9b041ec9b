"""The training step."""

import math
import os
from concurrent.futures import Future, ThreadPoolExecutor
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
from trainkit.training.ranks import no_gradient_sync
from trainkit.training.runtime import Runtime
from trainkit.training.schedules import lr_factor
from trainkit.training.sharding import local
from trainkit.training.task import Batch, Task

SCALE_GROWS_EVERY = 500  # updates
PREFETCH = min(8, os.cpu_count() or 1)  # batches that are made ahead, each in its own thread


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
        self._wrapped = runtime.ranks.wrap(model, config.train.parallel, runtime.device)
        self._forward = cast(nn.Module, torch.compile(self._wrapped)) if config.train.compile else self._wrapped
        self.optimizer = Optimizer(model, config.optim)
        # Small float16 gradients underflow, so the loss is scaled up as far as the gradients stay finite.
        self.loss_scale = 16.0
        self._loader = ThreadPoolExecutor(PREFETCH) if task.prefetch else None
        self._prefetched: dict[int, Future[Batch]] = {}

    def batch(self, step: int) -> Batch:
        """The whole batch of a step: a function of the seed and the step, and the same on every rank."""
        self.runtime.seed_all(derive_seed(self.config.seed, "batch", step))
        if not self._loader:
            return self._make_batch(step)
        for coming in [step, *range(step + 1, min(step + 1 + PREFETCH, self.config.train.steps))]:
            if coming not in self._prefetched:
                self._prefetched[coming] = self._loader.submit(self._make_batch, coming)
        return self._prefetched.pop(step).result()

    def _make_batch(self, step: int) -> Batch:
        indices, epochs = order.batch_indices(self.config.seed, step, self.config.train.batch, self.task.train_size)
        return self.task.train_batch(indices.tolist(), epochs.tolist())

    def step(self, step: int) -> StepResult:
        """Make the update that takes the weights from `step` to `step + 1`."""
        return self.update(self.batch(step), step, lr_factor(self.config.optim, step, self.config.train.steps))

    def update(self, batch: Batch, step: int, factor: float) -> StepResult:
        """One update on `batch`, at `factor` times the peak learning rate."""
        ranks, is_float16 = self.runtime.ranks, self.runtime.precision == "float16"
        scale = self.loss_scale if is_float16 else 1.0
        total, count = ranks.all_sum(self._accumulate(batch, step, scale))
        count = count.clamp_min(1)

        # The gradients are of the summed loss, averaged over ranks. One multiplication rescales to the mean and clips.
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
        """Backpropagate this rank's part of the batch. Returns its summed loss and its count of targets."""
        runtime = self.runtime
        micro_batches = runtime.ranks.micro_batches(len(batch[0]), self.config.train.micro_batch)
        sums = torch.zeros(2, device=runtime.device)
        for number, micro_batch in enumerate(micro_batches, start=1):
            runtime.seed(derive_seed(self.config.seed, "dropout", step, runtime.ranks.rank, number))
            # A rank with no examples still runs both passes, at weight 0, to stay in sync.
            rows = slice(micro_batch.start, micro_batch.stop) if micro_batch else slice(1)
            with no_gradient_sync(self._wrapped) if number < len(micro_batches) else nullcontext():
                with runtime.autocast():
                    total, count = self.task.loss(
                        self._forward, tuple(to_device(part[rows], runtime.device) for part in batch)
                    )
                (total * (scale if micro_batch else 0.0)).backward()
            if micro_batch:
                sums[0] += total.detach()
                sums[1] += count
        return sums
