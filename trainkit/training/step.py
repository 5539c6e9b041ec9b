"""The training step."""

import functools
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainkit.base.seeding import derive_seed, seed_all
from trainkit.base.user_code import Code
from trainkit.config.schema import Config
from trainkit.data import order
from trainkit.models.extras import AUX_LOSS, Extras, combined, recorders_of, recording
from trainkit.training.fsdp import local
from trainkit.training.norms import blocks_of, layer_norms
from trainkit.training.optimizers.optim import Optimizer
from trainkit.training.optimizers.schedules import lr_factor, own_factor
from trainkit.training.ranks import no_gradient_sync
from trainkit.training.runtime import Runtime
from trainkit.training.task import Batch, Task, WholeBatchTask, placed

SCALE_GROWS_EVERY = 500  # updates
PREFETCH = min(8, os.cpu_count() or 1)  # batches that are made ahead, each in its own thread

PartLoss = Callable[[Batch, slice], tuple[Tensor, Tensor | int, Extras]]  # from a micro-batch and its rows in the batch


@dataclass(frozen=True)
class StepResult:
    """Its tensors are still on the device: reading them makes the host wait."""

    loss: Tensor
    grad_norm: Tensor  # in float16 it may overflow, and the update is then skipped
    lr: float
    figures: dict[str, float] = field(default_factory=dict)  # the task's own
    extras: dict[str, Tensor] = field(default_factory=dict)  # what the user's code returned, and each layer's norms

    @property
    def objective(self) -> Tensor:
        return self.loss + self.extras.get(AUX_LOSS, 0.0)


def fresh_model(task: Task, seed: int) -> nn.Module:
    seed_all(derive_seed(seed, "init"))
    return task.build_model()


def batch_of_step(task: Task, config: Config, step: int) -> tuple[order.Indices, order.Indices]:
    """The indices of its examples, and their epochs."""
    if task.source_mixture:
        return task.source_mixture.batch_indices(config.seed, step, config.train.batch)
    return order.batch_indices(config.seed, step, config.train.batch, task.train_size)


class Trainer:
    def __init__(
        self,
        task: Task,
        model: nn.Module,
        config: Config,
        runtime: Runtime,
        code: Mapping[str, Code] = MappingProxyType({}),
    ) -> None:
        """`code` has the user's optimizer and schedule, by their names in the config."""
        self.task = task
        self.model = model
        self.config = config
        self.runtime = runtime
        if config.train.checkpoint_activations:
            checkpoint_blocks(model)
        gathered_as = runtime.dtype if task.tolerates_16_bits else torch.float32
        self._wrapped = runtime.ranks.wrap(model, config.train.parallel, runtime.device, gathered_as)
        self._forward = cast(nn.Module, torch.compile(self._wrapped)) if config.train.compile else self._wrapped
        self.optimizer = Optimizer(model, config.optim, not config.federated, code.get(config.optim.kind))
        schedule = code.get(config.optim.schedule)
        self._schedule = functools.partial(own_factor, schedule) if schedule else lr_factor
        self._recorders = recorders_of(model)
        self._extras: list[tuple[dict[str, Tensor], Tensor | int]] = []  # of each micro-batch, with its count
        # Small float16 gradients underflow, so the loss is scaled up as far as the gradients stay finite.
        self.loss_scale = torch.full((), 16.0, device=runtime.device)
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
        indices, epochs = batch_of_step(self.task, self.config, step)
        return self.task.train_batch(indices.tolist(), epochs.tolist())

    def step(self, step: int) -> StepResult:
        """Make the update that takes the weights from `step` to `step + 1`."""
        with self.optimizer.training(step):
            batch = self.batch(step)
            with self.runtime.autocast():
                batch, figures = self.task.roll_out(self.model, batch, step, self.runtime.ranks)
            result = self.update(batch, step, self._schedule(self.config.optim, step, self.config.train.steps))
        return replace(result, figures=figures)

    def update(self, batch: Batch, step: int, factor: float) -> StepResult:
        """One update on `batch`, at `factor` times the peak learning rate."""
        result = self._gradients(batch, step, factor)
        overflowed = ~result.grad_norm.isfinite() if self.runtime.precision == "float16" else None
        if self.config.own_parts:  # every rank must make the same update
            self.runtime.seed_all(derive_seed(self.config.seed, "update", step))
        self.optimizer.update(factor, overflowed, lambda: self._gradients(batch, step, factor).objective)
        self.optimizer.zero_grad()
        if overflowed is not None:
            growth = torch.where(self.optimizer.count % SCALE_GROWS_EVERY == 0, 2.0, 1.0)
            self.loss_scale *= torch.where(overflowed, 0.5, growth)
        return result

    def _gradients(self, batch: Batch, step: int, factor: float) -> StepResult:
        """Leave the clipped gradients of the mean loss in the parameters."""
        ranks = self.runtime.ranks
        scale = self.loss_scale if self.runtime.precision == "float16" else 1.0
        self.optimizer.zero_grad()
        with torch.enable_grad():
            total, count = ranks.all_sum(self.accumulate(batch, step, scale))
        count = count.clamp_min(1)
        extras = self._mean_extras()

        # The gradients are of the summed loss, averaged over ranks. One multiplication rescales to the mean and clips.
        grads = [parameter.grad for parameter in self.optimizer.parameters if parameter.grad is not None]
        to_mean = ranks.size / (count * scale)
        norm = ranks.norm(grads) * to_mean
        if (every := self.config.train.norms_every) and (step + 1) % every == 0:
            extras |= layer_norms(self.model, ranks, to_mean)
        clip = self.config.optim.clip
        clipping = (clip / (norm + 1e-6)).clamp_max(1.0) if clip else 1.0
        with torch.no_grad():
            torch._foreach_mul_([local(grad) for grad in grads], to_mean * clipping)
        return StepResult(total / count, norm, factor * self.config.optim.lr, extras=extras)

    def accumulate(self, batch: Batch, step: int, scale: Tensor | float) -> Tensor:
        """Backpropagate this rank's part of the batch. Returns its summed loss and its count of targets."""
        runtime = self.runtime
        micro_batches = runtime.ranks.micro_batches(len(batch[0]), self.config.train.micro_batch)
        loss_of: PartLoss = self._own_loss
        if self.task.whole_batch and (len(micro_batches) > 1 or runtime.ranks.size > 1):
            loss_of = self._cached_loss(self.task.whole_batch, batch, micro_batches, step)
        sums = torch.zeros(2, device=runtime.device)
        for number, micro_batch in enumerate(micro_batches, start=1):
            with no_gradient_sync(self._wrapped) if number < len(micro_batches) else nullcontext():
                with runtime.autocast(), recording(self._recorders) as calls:
                    total, count, own = loss_of(*self._part(batch, micro_batch, step, number))
                extras = combined([*calls, own])
                objective = total + extras[AUX_LOSS] * count if AUX_LOSS in extras else total
                (objective * (scale if micro_batch else 0.0)).backward()
            if micro_batch:
                sums[0] += total.detach()
                sums[1] += count
                self._extras.append(({name: value.detach() for name, value in extras.items()}, count))
        return sums

    def _mean_extras(self) -> dict[str, Tensor]:
        """Over the micro-batches of all ranks, each by its count of targets."""
        parts, self._extras = self._extras, []
        if self.runtime.ranks.size > 1 and (self._recorders or self.config.task):
            having = (part for part in parts if part[0])
            own = [({name: value.cpu() for name, value in extras.items()}, int(count)) for extras, count in having]
            parts = [part for theirs in self.runtime.ranks.all_gather(own) for part in theirs]
        means = {}
        for name in dict.fromkeys(name for extras, _ in parts for name in extras):
            values, counts = zip(*((extras[name], count) for extras, count in parts if name in extras), strict=True)
            means[name] = sum(map(torch.mul, values, counts)) / torch.as_tensor(sum(counts)).clamp_min(1)
        return means

    def _part(self, batch: Batch, micro_batch: range, step: int, number: int) -> tuple[Batch, slice]:
        """A micro-batch and its rows. It seeds the dropout for it."""
        self.runtime.seed(derive_seed(self.config.seed, "dropout", step, self.runtime.ranks.rank, number))
        # A rank with no examples still runs both passes, at weight 0, to stay in sync.
        rows = slice(micro_batch.start, micro_batch.stop) if micro_batch else slice(1)
        return placed(self.task, tuple(part[rows] for part in batch), self.runtime.device), rows

    def _own_loss(self, part: Batch, rows: slice) -> tuple[Tensor, Tensor | int, Extras]:
        return self.task.loss_with_extras(self._forward, part)

    def _cached_loss(self, task: WholeBatchTask, batch: Batch, micro_batches: list[range], step: int) -> PartLoss:
        """Gradient caching (Gao et al., 2021).

        A pass without gradients embeds the whole batch, and the loss gives each embedding's gradient. The function that
        is returned embeds a micro-batch again, with the same dropout, and has that gradient and its share of the loss.
        """
        runtime = self.runtime
        embeddings = torch.empty(0)
        with torch.no_grad(), runtime.autocast():
            for number, micro_batch in enumerate(micro_batches, start=1):
                part, rows = self._part(batch, micro_batch, step, number)
                own = task.embed(self._forward, part)
                if number == 1:
                    embeddings = own.new_zeros(len(batch[0]), *own.shape[1:], dtype=torch.float32)
                if micro_batch:
                    embeddings[rows] = own
        embeddings = runtime.ranks.all_sum(embeddings).requires_grad_()
        total, count = task.whole_batch_loss(embeddings, placed(task, batch, runtime.device))
        (gradients,) = torch.autograd.grad(total, embeddings)

        def loss_of(part: Batch, rows: slice) -> tuple[Tensor, Tensor | int, Extras]:
            surrogate = (task.embed(self._forward, part) * gradients[rows]).sum()
            is_counted = rows.start == 0
            return surrogate - surrogate.detach() + total.detach() * is_counted, count * is_counted, {}

        return loss_of


def checkpoint_blocks(model: nn.Module) -> None:
    """Activation checkpointing: a block keeps only its input, and runs again in the backward pass."""
    for block in blocks_of(model):
        if "forward" not in vars(block):
            block.forward = functools.partial(_checkpointed, block.forward)


def is_checkpointed(block: nn.Module) -> bool:
    return getattr(block.forward, "func", None) is _checkpointed


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)
