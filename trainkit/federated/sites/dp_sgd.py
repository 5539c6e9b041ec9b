"""DP-SGD (Abadi et al., 2016): Poisson sampling, a clipped gradient for each record, and Gaussian noise on their sum.

One record must move the sum by at most `clip`, so it may have no effect on another's gradient. Each gradient is
therefore computed as if its record were alone: with no padding, and from the same buffers and the same random state.
The records of a step thus share their dropout masks. The sample and the noise come from the operating system.
"""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from trainkit.base.errors import InputError
from trainkit.base.seeding import derive_seed
from trainkit.config.schema import Config
from trainkit.federated.local_training import LocalTrainer
from trainkit.training.runtime import Runtime
from trainkit.training.task import Batch, Task, placed

VALUES_AT_ONCE = 1 << 23  # of the per-record gradients that are in memory together

Gradients = tuple[list[Tensor], Tensor]  # of some records: each parameter's gradients (records, ...), and the losses


def refuse_batch_statistics(model: nn.Module) -> None:
    for name, module in model.train().named_modules():
        if isinstance(module, _BatchNorm) and module.training:
            raise InputError(
                f"federated.privacy cannot protect the statistics that the BatchNorm layer {name} takes of the "
                "records. Use GroupNorm or LayerNorm, or for a pretrained model set model.freeze_encoder=true."
            )


def sampling_rate(config: Config, records: int) -> float:
    return min(1.0, config.train.batch / records)


class PrivateTrainer(LocalTrainer):
    noise_multiplier: float  # the site sets it for each round, from its budget

    def __init__(self, task: Task, model: nn.Module, config: Config, runtime: Runtime) -> None:
        refuse_batch_statistics(model)
        super().__init__(task, model, config, runtime)
        assert config.job.privacy
        self.clip = config.job.privacy.clip
        self.rate = sampling_rate(config, task.train_size)
        self._loss = _RecordLoss(task, model)
        self._trainable = {name: weight for name, weight in self._loss.named_parameters() if weight.requires_grad}
        self._is_vectorised = True

    def batch(self, step: int) -> Batch:
        """The indices of the records, each of which is drawn by itself."""
        return ((_uniform(self.task.train_size) < self.rate).nonzero()[:, 0],)

    def loss_gradients(self, batch: Batch, step: int, scale: Tensor | float) -> Tensor:
        """The count is the batch's expected size, since its real size is private."""
        sums, loss = self.clipped_sum(batch[0].tolist(), step)
        for parameter, total in zip(self._trainable.values(), sums, strict=True):
            noise = torch.special.ndtri(_uniform(total.numel())).view(total.shape) * self.noise_multiplier * self.clip
            parameter.grad = (total.cpu() + noise).float().to(total.device) * scale
        return torch.stack([loss, loss.new_tensor(self.rate * self.task.train_size)])

    def clipped_sum(self, records: list[int], step: int) -> tuple[list[Tensor], Tensor]:
        """The sum of the records' clipped gradients, for each parameter; and the sum of their losses."""
        sums = [torch.zeros_like(weight) for weight in self._trainable.values()]
        loss = torch.zeros((), device=self.runtime.device)
        for grads, losses in self._record_gradients(records, step):
            norms = torch.stack([grad.reshape(len(losses), -1).norm(dim=1) for grad in grads]).norm(dim=0)
            is_finite = norms.isfinite()
            if not is_finite.all():  # one such record would show through any noise
                grads = [grad[is_finite] for grad in grads]
                norms = norms[is_finite]
                losses = losses[is_finite]
            for total, grad in zip(sums, grads, strict=True):
                total += torch.tensordot((self.clip / (norms + 1e-6)).clamp_max(1), grad, dims=1)
            loss += losses.sum()
        return sums, loss

    def _record_gradients(self, records: list[int], step: int) -> Iterator[Gradients]:
        at_once = max(1, VALUES_AT_ONCE // sum(weight.numel() for weight in self._trainable.values()))
        at_once = min(at_once, self.config.train.micro_batch or at_once)
        seed = derive_seed(self.config.seed, "dropout", step)
        for start in range(0, len(records), at_once):
            by_shape = defaultdict[object, list[Batch]](list)
            for index in records[start : start + at_once]:
                record = self.task.train_batch([index], [step])
                by_shape[tuple(part.shape for part in record)].append(record)
            for alike in by_shape.values():
                if together := self._is_vectorised and self._vectorised_gradients(alike, seed):
                    yield together
                else:
                    yield from (self._single_gradient(record, seed) for record in alike)

    def _vectorised_gradients(self, records: list[Batch], seed: int) -> Gradients | None:
        """None if the model reads a tensor's values, changes a buffer, or has autograd functions of its own."""
        weights = {name: weight.detach() for name, weight in self._trainable.items()}
        stacked = placed(self.task, tuple(map(torch.stack, zip(*records, strict=True))), self.runtime.device)
        of_record = torch.func.grad_and_value(
            lambda values, record: torch.func.functional_call(self._loss, values, record)
        )
        self.runtime.seed_all(seed)
        try:
            with warnings.catch_warnings(action="ignore"):  # of operators that vmap has to loop over
                grads, losses = torch.vmap(of_record, (None, 0), randomness="same")(weights, stacked)
        except RuntimeError:
            self._is_vectorised = False
            return None
        return list(grads.values()), losses

    def _single_gradient(self, record: Batch, seed: int) -> Gradients:
        buffers = {name: buffer.clone() for name, buffer in self._loss.named_buffers()}
        self.runtime.seed_all(seed)
        loss = torch.func.functional_call(self._loss, buffers, placed(self.task, record, self.runtime.device))
        grads = torch.autograd.grad(loss, list(self._trainable.values()), materialize_grads=True)
        return [grad[None] for grad in grads], loss.detach()[None]


class _RecordLoss(nn.Module):
    """One record's loss, as the mean over its targets."""

    def __init__(self, task: Task, model: nn.Module) -> None:
        super().__init__()
        self.task = task
        self.model = model

    def forward(self, *record: Tensor) -> Tensor:
        total, count = self.task.loss(self.model, record)
        return total / (count.clamp_min(1) if isinstance(count, Tensor) else max(1, count))


def _uniform(count: int) -> Tensor:
    """float64 values strictly between 0 and 1, from the operating system."""
    return torch.from_numpy(((np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)) + 0.5) / 2**52)
