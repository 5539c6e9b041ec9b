"""A trainer's state as a checkpoint generation, and back. The format is the same for any number of ranks."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from trainkit.runs.generation import OPTIMIZER, WEIGHTS, Generation
from trainkit.training.sharding import whole
from trainkit.training.state import State
from trainkit.training.step import Trainer
from trainkit.training.tensors import all_finite, named_tensors, read_into, untied, write_tensors


@dataclass(frozen=True)
class Snapshot:
    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    info: dict[str, Any]

    @staticmethod
    def take(trainer: Trainer, state: State) -> "Snapshot":
        """Every rank must call this, since shards have to be gathered. Only rank 0's holds the tensors."""

        def gathered(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            full = ((name, whole(tensor.detach())) for name, tensor in tensors.items())
            return {name: tensor.cpu() for name, tensor in full if trainer.runtime.ranks.rank == 0}

        info = {
            "config": trainer.config.to_dict(),
            "score": state.score if state.is_evaluated else None,
            "figures": state.figures | {"val_step": state.val_step},
            "loop": asdict(state),
            "updates": trainer.optimizer.updates,
            "loss_scale": trainer.loss_scale,
        }
        return Snapshot(gathered(untied(named_tensors(trainer.model))), gathered(trainer.optimizer.state), info)

    @property
    def is_finite(self) -> bool:
        return all_finite(self.weights) and all_finite(self.optimizer)

    def write(self, folder: Path) -> None:
        write_tensors(folder / WEIGHTS, self.weights)
        write_tensors(folder / OPTIMIZER, self.optimizer)


def restore(trainer: Trainer, generation: Generation) -> State:
    """Load a generation that has been checked."""
    info = generation.info()
    read_into(named_tensors(trainer.model), generation.path / WEIGHTS)
    read_into(trainer.optimizer.state, generation.path / OPTIMIZER)
    trainer.optimizer.updates, trainer.loss_scale = info["updates"], info["loss_scale"]
    return State(**info["loop"])
