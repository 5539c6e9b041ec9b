"""DP-SGD (Abadi et al., 2016): Poisson sampling, a clipped gradient for each record, and Gaussian noise on their sum.

The sample and the noise come from the operating system's entropy. Opacus's RDP accountant gives the noise and epsilon.
"""

import os
import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from trainkit.base.errors import InputError
from trainkit.base.seeding import derive_seed
from trainkit.config.schema import Config
from trainkit.federated.volunteer import LocalTrainer
from trainkit.training.runtime import Runtime
from trainkit.training.task import Batch, Task, placed

History = list[tuple[float, float, int]]  # as Opacus has it: the noise multiplier, the sampling rate, and steps
VALUES_AT_ONCE = 1 << 23  # of the per-record gradients that are in memory together


def epsilon_of(history: History, delta: float) -> float:
    """What Opacus's `RDPAccountant.get_epsilon` gives. That computes each step's cost anew, which can take a second."""
    from opacus.accountants import RDPAccountant
    from opacus.accountants.analysis.rdp import get_privacy_spent

    if not history:
        return 0.0
    total = sum(_rdp_of_one_step(noise_multiplier, rate) * steps for noise_multiplier, rate, steps in history)
    with warnings.catch_warnings(action="ignore"):  # that a wider range of orders could give a lower epsilon
        return float(get_privacy_spent(orders=RDPAccountant.DEFAULT_ALPHAS, rdp=total, delta=delta)[0])


@cache
def _rdp_of_one_step(noise_multiplier: float, rate: float) -> Any:
    from opacus.accountants import RDPAccountant
    from opacus.accountants.analysis.rdp import compute_rdp

    return compute_rdp(q=rate, noise_multiplier=noise_multiplier, steps=1, orders=RDPAccountant.DEFAULT_ALPHAS)


@cache
def _noise_multiplier(epsilon: float, delta: float, rate: float, steps: int) -> float:
    from opacus.accountants.utils import get_noise_multiplier

    try:
        with warnings.catch_warnings(action="ignore"):
            return float(
                get_noise_multiplier(target_epsilon=epsilon, target_delta=delta, sample_rate=rate, steps=steps)
            )
    except ValueError:
        raise InputError("No amount of noise gives that federated.privacy. Raise its epsilon or delta.") from None


def refuse_batch_statistics(model: nn.Module) -> None:
    for name, module in model.train().named_modules():
        if isinstance(module, _BatchNorm) and module.training:
            raise InputError(
                f"federated.privacy cannot protect the statistics that the BatchNorm layer {name} takes of the "
                "records. Use GroupNorm or LayerNorm, or for a pretrained model set model.freeze_encoder=true."
            )


class PrivateTrainer(LocalTrainer):
    """Its noise spends the job's epsilon over all of the job's steps."""

    def __init__(self, task: Task, model: nn.Module, config: Config, runtime: Runtime) -> None:
        refuse_batch_statistics(model)
        super().__init__(task, model, config, runtime)
        assert config.job.privacy
        self.privacy, self.rate = config.job.privacy, min(1.0, config.train.batch / task.train_size)
        self.noise_multiplier = _noise_multiplier(
            self.privacy.epsilon, self.privacy.delta, self.rate, config.train.steps
        )
        self._loss = _RecordLoss(task, model)
        self._named = {name: one for name, one in self._loss.named_parameters() if one.requires_grad}
        self._is_vectorised = True

    def batch(self, step: int) -> Batch:
        """Each record is drawn by itself. All are of epoch 0, so that a text's windows do not move."""
        indices = (_uniform(self.task.train_size) < self.rate).nonzero()[:, 0].tolist()
        return self.task.train_batch(indices, [0] * len(indices)) if indices else ()

    def loss_gradients(self, batch: Batch, step: int, scale: Tensor | float) -> Tensor:
        """The count is the batch's expected size, since its real size is private."""
        device, clip, expected = self.runtime.device, self.privacy.clip, self.rate * self.task.train_size
        self.runtime.seed(derive_seed(self.config.seed, "dropout", step))
        sums, loss = [torch.zeros_like(one) for one in self._named.values()], torch.zeros((), device=device)
        for grads, losses in self._record_gradients(placed(self.task, batch, device)) if batch else ():
            norms = torch.stack([grad.reshape(len(losses), -1).norm(dim=1) for grad in grads]).norm(dim=0)
            if not (is_finite := norms.isfinite()).all():  # one such record would show through any noise
                grads, norms, losses = [grad[is_finite] for grad in grads], norms[is_finite], losses[is_finite]
            for total, grad in zip(sums, grads, strict=True):
                total += torch.tensordot((clip / (norms + 1e-6)).clamp_max(1), grad, dims=1)
            loss += losses.sum()
        for parameter, total in zip(self._named.values(), sums, strict=True):
            noise = torch.special.ndtri(_uniform(total.numel())).view(total.shape) * self.noise_multiplier * clip
            parameter.grad = (total.cpu() + noise).float().to(device) * scale
        return torch.stack([loss, loss.new_tensor(expected)])

    def _record_gradients(self, batch: Batch) -> Iterator[tuple[list[Tensor], Tensor]]:
        """For a few records at a time: each parameter's gradients (records, ...), and the losses."""
        parameters = {name: one.detach() for name, one in self._named.items()}
        rows = max(1, VALUES_AT_ONCE // sum(one.numel() for one in parameters.values()))
        rows = min(rows, self.config.train.micro_batch or rows)
        of_one = torch.func.grad_and_value(
            lambda values, record: torch.func.functional_call(self._loss, values, record)
        )
        for part in zip(*(tensor.split(rows) for tensor in batch), strict=True):
            if self._is_vectorised:
                try:
                    with warnings.catch_warnings(action="ignore"):  # of operators that vmap has to loop over
                        grads, losses = torch.vmap(of_one, (None, 0), randomness="different")(parameters, part)
                except RuntimeError:  # the model reads a tensor's values, or has autograd functions of its own
                    self._is_vectorised = False
                else:
                    yield list(grads.values()), losses
                    continue
            for record in zip(*part, strict=True):
                loss = self._loss(*record)
                found = torch.autograd.grad(loss, list(self._named.values()), materialize_grads=True)
                yield [grad[None] for grad in found], loss.detach()[None]


class _RecordLoss(nn.Module):
    """One record's loss, as the mean over its targets."""

    def __init__(self, task: Task, model: nn.Module) -> None:
        super().__init__()
        self.task, self.model = task, model

    def forward(self, *record: Tensor) -> Tensor:
        total, count = self.task.loss(self.model, tuple(part[None] for part in record))
        return total / (count.clamp_min(1) if isinstance(count, Tensor) else max(1, count))


def _uniform(count: int) -> Tensor:
    """float64 values strictly between 0 and 1, from the operating system."""
    return torch.from_numpy(((np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)) + 0.5) / 2**52)
