"""A volunteer's turn: local steps on a shard from the round's weights, with the training step of `trainkit run`."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.federated.protocol.shards import Shard, ShardTask
from trainkit.federated.protocol.sparse import densities_of, sparsified
from trainkit.federated.protocol.updates import compressed
from trainkit.federated.protocol.weights import Arrays, Vector, WeightSpec
from trainkit.models.families import family_of
from trainkit.training.step import Trainer
from trainkit.training.task import Batch
from trainkit.training.tensor_files import named_tensors


class LocalTrainer(Trainer):
    """It adds FedProx's term, if the job has one, which pulls the parameters towards the start of the turn."""

    def begin_turn(self) -> None:
        pulled = self.optimizer.parameters if self.config.job.proximal else []
        self._start = [parameter.detach().clone() for parameter in pulled]

    def accumulate(self, batch: Batch, step: int, scale: Tensor | float) -> Tensor:
        sums = self.loss_gradients(batch, step, scale)
        for parameter, start in zip(self.optimizer.parameters, self._start, strict=False):
            if parameter.grad is not None:  # it is of the summed loss
                strength = sums[1] * scale * (self.config.job.proximal or 0)
                parameter.grad += (parameter.detach() - start) * strength
        return sums

    def loss_gradients(self, batch: Batch, step: int, scale: Tensor | float) -> Tensor:
        return super().accumulate(batch, step, scale)


class Volunteer:
    """It keeps its optimizer's state from round to round, and what int8 has rounded off (error feedback)."""

    def __init__(self, trainer: LocalTrainer) -> None:
        task = trainer.task
        model = trainer.model
        config = trainer.config
        self.spec = WeightSpec.of(model, bool(family_of(config).mlp_widths))
        self.steps = config.job.local_steps
        self._config = config
        self._task = task
        self.rules = config.job
        self._trainer = trainer
        sent = {tensor.name for tensor in self.spec.tensors}
        self._counters = {
            name: tensor.clone()
            for name, tensor in named_tensors(model).items()
            if name not in sent and not isinstance(tensor, nn.Parameter)
        }
        self._densities = densities_of(model, self.spec, self.rules.sent_density)
        self._residual = np.zeros(self.spec.parameter_count if self.rules.compress == "int8" else 0, np.float32)
        self._unsent = self._residual

    def train(
        self, weights: Vector, round_number: int, shard: Shard | None, seed: int, after_step: Callable[[], None]
    ) -> tuple[Arrays, float]:
        """A round's update, and the mean training loss of its local steps. A site needs no shard."""
        trainer = self._trainer
        steps = self.steps
        tensors = named_tensors(self._trainer.model)
        trainer.config = self._config.model_copy(update={"seed": seed})
        trainer.task = ShardTask(shard, trainer.config, self._task) if shard else self._task
        self.spec.load(trainer.model, weights)
        for name, initial in self._counters.items():
            tensors[name].copy_(initial)
        trainer.begin_turn()
        losses = []
        for step in range(round_number * steps, (round_number + 1) * steps):
            losses.append(trainer.step(step).loss)
            after_step()
        parameter_count = self.spec.parameter_count
        update = {"weights": self.spec.flatten(tensors)}
        if self.rules.compress != "none":
            difference = update["weights"][:parameter_count] - weights[:parameter_count]
            buffers = update["weights"][parameter_count:]
            if self._densities:
                update = sparsified(difference, buffers, self._densities)
            else:
                update, self._unsent = compressed(difference + self._residual, buffers)
        return update, float(torch.stack(losses).mean())

    def current_weights(self) -> Vector:
        return self.spec.flatten(named_tensors(self._trainer.model))

    def end_turn(self, was_accepted: bool) -> None:
        """What int8 rounded off is carried to the next update only if this one was accepted."""
        if was_accepted:
            self._residual = self._unsent
        elif not all(tensor.isfinite().all() for tensor in self._trainer.optimizer.state.values()):
            for tensor in self._trainer.optimizer.state.values():  # or every later turn would diverge as well
                tensor.zero_()
            self._trainer.optimizer.updates = 0

    def state(self) -> dict[str, Tensor]:
        counts = torch.tensor([self._trainer.optimizer.updates, float(self._trainer.loss_scale)], dtype=torch.float64)
        return self._trainer.optimizer.state | {"residual": torch.from_numpy(self._residual), "counts": counts}

    def state_if_accepted(self) -> dict[str, Tensor]:
        """What `state` will be once the update that was just made has been accepted."""
        return self.state() | {"residual": torch.from_numpy(self._unsent)}

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            if name in state and state[name].shape == tensor.shape:
                tensor.copy_(state[name])
        if "counts" in state:
            self._trainer.optimizer.updates = int(state["counts"][0])
            self._trainer.loss_scale.fill_(float(state["counts"][1]))
