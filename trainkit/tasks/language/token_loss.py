"""A language model's loss on a padded batch. A built-in transformer computes nothing on the padding."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.base.devices import to_device
from trainkit.base.user_code import Code
from trainkit.config.schema import Config
from trainkit.models.families import family_of
from trainkit.models.lm.packed import Packed
from trainkit.tasks.base import BuiltInTask
from trainkit.training.task import NO_TARGET, Batch, Task, cross_entropy


def is_packed(config: Config) -> bool:
    """Text for a model from scratch has neither padding nor a large head. Compiled graphs need fixed shapes."""
    gains = config.data.kind == "chat" or bool(config.model.pretrained)
    return gains and family_of(config).takes_packed_batches and not config.train.compile


class TokenTask(BuiltInTask):
    """Its batches start with the inputs and the targets, each (examples, time), padded at the end."""

    moves_batches = True  # so that their lengths can be read without waiting for the device

    def __init__(self, config: Config, build: Callable[[], nn.Module]) -> None:
        super().__init__(config, build)
        self.is_packed = is_packed(config)
        self.tolerates_16_bits = not config.has_own_model

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
        if not self.is_packed:
            device = next(model.parameters()).device
            return cross_entropy(model(to_device(batch[0], device)), to_device(batch[1], device))
        return self.sequence_losses(model, batch[0], batch[1]).sum(), int((batch[1] != NO_TARGET).sum())

    def sequence_losses(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        """Each row's cross-entropy, summed over its targets."""
        if not self.is_packed:
            return self._padded_losses(model, inputs, targets).sum(1)
        counts = (targets != NO_TARGET).sum(1).tolist()
        return torch.stack([part.sum() for part in self.target_losses(model, inputs, targets).split(counts)])

    def target_losses(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy of each target, row after row."""
        device = next(model.parameters()).device
        if not self.is_packed:
            return self._padded_losses(model, inputs, targets)[to_device(targets, device) != NO_TARGET]
        inputs = inputs.cpu()
        targets = targets.cpu()
        is_target = targets != NO_TARGET
        lengths, shared = _lengths(inputs, targets)
        time = torch.arange(inputs.shape[1])
        packed = Packed(lengths.tolist(), device, shared=shared.tolist())
        is_kept = time < lengths[:, None]
        tokens = to_device(inputs[is_kept & (time >= shared[:, None])][None], device)
        at = to_device(torch.cat(packed.indices)[is_target[is_kept]], device)
        losses: Tensor = model(tokens, packed, at, to_device(targets[is_target], device))
        return losses

    def _padded_losses(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        device = next(model.parameters()).device
        logits = model(to_device(inputs, device)).float()
        targets = to_device(targets, device)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)

    def tokens_computed(self, batch: Batch) -> int:
        """How many tokens the model's blocks get for a batch."""
        inputs, targets = (part.flatten(0, -2) for part in batch[:2])
        return int(torch.sub(*_lengths(inputs, targets)).sum()) if self.is_packed else inputs.numel()


def _lengths(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """For each row: its tokens up to its last target, and how many of them at its start the row before has too."""
    lengths = (torch.arange(inputs.shape[1]) * (targets != NO_TARGET)).amax(1) + 1
    same = (inputs[1:] == inputs[:-1]).cumprod(1).sum(1).minimum(lengths[1:]).minimum(lengths[:-1])
    return lengths, F.pad(same, (1, 0))


def token_task_without_data(config: Config, code: Code | None, build: Callable[[], nn.Module]) -> Task:
    return TokenTask(config, build)
