"""Saving and restoring a trainer's tensors. The format is the same for any number of ranks."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainkit.runs.checkpoint import OPTIMIZER, WEIGHTS, Checkpoint
from trainkit.training.fsdp import full_tensor
from trainkit.training.state import State
from trainkit.training.step import Trainer
from trainkit.training.tensors import all_finite, read_into, stored_tensors, write_tensors


@dataclass(frozen=True)
class Snapshot:
    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    info: dict[str, Any]
    buffers: set[str]  # the names in `weights` that are buffers. These may hold -inf, as a mask does.

    @staticmethod
    def take(trainer: Trainer) -> "Snapshot":
        """Every rank must call this, since shards have to be gathered. Only rank 0's result has tensors."""

        def gathered(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            full = ((name, full_tensor(tensor.detach())) for name, tensor in tensors.items())
            return {name: tensor.cpu() for name, tensor in full if trainer.runtime.ranks.rank == 0}

        info = {"updates": trainer.optimizer.updates, "loss_scale": float(trainer.loss_scale)}
        weights = stored_tensors(trainer.model, trainer.config.model.is_partial)
        buffers = {name for name, tensor in weights.items() if not isinstance(tensor, nn.Parameter)}
        return Snapshot(gathered(weights), gathered(trainer.optimizer.state), info, buffers)

    @property
    def is_finite(self) -> bool:
        if any(self.weights[name].isnan().any() for name in self.buffers & self.weights.keys()):
            return False
        trained = {name: tensor for name, tensor in self.weights.items() if name not in self.buffers}
        return all_finite(trained) and all_finite(self.optimizer)

    def write(self, folder: Path) -> None:
        write_tensors(folder / WEIGHTS, self.weights)
        write_tensors(folder / OPTIMIZER, self.optimizer)


def restore(trainer: Trainer, checkpoint: Checkpoint) -> State:
    """Load a checkpoint whose hashes have been verified."""
    info = checkpoint.info()
    read_into(stored_tensors(trainer.model, trainer.config.model.is_partial), checkpoint.path / WEIGHTS)
    read_into(trainer.optimizer.state, checkpoint.path / OPTIMIZER)
    trainer.optimizer.updates = info["updates"]
    trainer.loss_scale.fill_(info["loss_scale"])
    return State.from_info(info)
