"""A learner's model in memory, with its optimizer and its training step. Nothing here changes the learner's run."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base.console import say
from trainkit.base.errors import InputError
from trainkit.config.schema import Config
from trainkit.experiment.load import load_checkpoint_of
from trainkit.models.lora import train_only
from trainkit.runs.checkpoints.checkpoint import OPTIMIZER, WEIGHTS, Checkpoint
from trainkit.runs.folder import RunFolder
from trainkit.tasks.predictor import Predictor
from trainkit.training.runtime import Runtime
from trainkit.training.step import StepResult, Trainer
from trainkit.training.task import Batch
from trainkit.training.tensor_files import all_finite, is_frozen, read_arrays, read_into, stored_tensors, write_tensors

MIN_LR = 1e-6
MAX_LR = 1.0


def checked_lr(lr: Any) -> float:
    if isinstance(lr, bool) or not isinstance(lr, int | float) or not MIN_LR <= lr <= MAX_LR:
        raise InputError(f"The learning rate should be from {MIN_LR:g} to {MAX_LR:g}, not {lr!r}.")
    return float(lr)


class Candidate:
    """The model stays in evaluation mode: no dropout, and no batch statistics."""

    def __init__(
        self, run: RunFolder, checkpoint: Checkpoint, trainable: Sequence[str] | None, config: Config, runtime: Runtime
    ) -> None:
        """It starts at step 0, with the weights of `checkpoint` in `run`. `config` is the learner's own."""
        checkpoint.check(run.store.binding)
        self.loaded = load_checkpoint_of(run, checkpoint, runtime.device)
        self.model: nn.Module = self.loaded.model
        self.batch_spec = self.loaded.batch_spec()  # it refuses a model that cannot learn
        self.config = config
        self.step = 0
        self.samples_seen = 0
        self.dataset_revision: str = checkpoint.receipt()["datasetRevision"]
        # Before `trainable` freezes more: only what the source run froze is in the base model.
        self._stored = stored_tensors(self.model, self.loaded.config.model.is_partial)
        self._buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        if trainable:
            train_only(self.model, trainable, "trainable")
        self._trainer = Trainer(self.loaded.task, self.model, config, runtime)
        self.optimizer = self._trainer.optimizer

    @property
    def predictor(self) -> Predictor:
        """Only for a model with a head."""
        assert isinstance(self.loaded, Predictor)
        return self.loaded

    @property
    def is_finite(self) -> bool:
        parameters = {str(number): parameter.detach() for number, parameter in enumerate(self.optimizer.parameters)}
        return all_finite(parameters) and all_finite(self.optimizer.state)

    @torch.no_grad()
    def outputs(self, inputs: Batch, weights: Mapping[str, Tensor] | None = None) -> Any:
        """With `weights`, the outputs that the model would give if it had those."""
        with self._keeping_buffers():
            if weights is None:
                return self.model(*inputs)
            return torch.func.functional_call(self.model, dict(weights), tuple(inputs))

    def update(self, batch: Batch, lr: float | None) -> StepResult:
        """One AdamW step. Default `lr`: the config's."""
        try:
            with self._keeping_buffers():
                result = self._trainer.update(batch, self.step, lr / self.config.optim.lr if lr else 1.0)
        finally:
            self.optimizer.zero_grad()
        self.step += 1
        return result

    def count_samples(self, count: int, *contents: bytes) -> None:
        """Record that it has trained on `count` reviewed samples, whose tensors hold `contents`."""
        self.samples_seen += count
        self.dataset_revision = hashlib.sha256(b"".join([self.dataset_revision.encode(), *contents])).hexdigest()

    def write(self, folder: Path) -> None:
        write_tensors(folder / WEIGHTS, self._stored)
        write_tensors(folder / OPTIMIZER, self.optimizer.state)

    def load(self, checkpoint: Checkpoint) -> None:
        """Become one of the learner's own checkpoints."""
        read_into(self._stored, checkpoint.path / WEIGHTS)
        read_into(self.optimizer.state, checkpoint.path / OPTIMIZER)
        receipt = checkpoint.receipt()
        self.optimizer.updates = checkpoint.info()["updates"]
        self.step = checkpoint.step
        self.samples_seen = receipt["reviewedSamplesSeen"]
        self.dataset_revision = receipt["datasetRevision"]

    def load_foreign(self, checkpoint: Checkpoint) -> None:
        """Take another run's weights, and its optimizer state if the same parameters trained. The step stays."""
        weights = read_arrays(checkpoint.path / WEIGHTS)
        if weights.keys() != self._stored.keys():
            raise InputError(f"{checkpoint.path} cannot be restored: it holds other tensors than this model has.")
        for name, tensor in self._stored.items():
            is_fixed = is_frozen(tensor) or not isinstance(tensor, nn.Parameter)
            if is_fixed and weights[name].tobytes() != tensor.detach().numpy().tobytes():
                raise InputError(f"{checkpoint.path} cannot be restored: its {name} differs, but is frozen here.")
        read_into(self._stored, checkpoint.path / WEIGHTS)
        self.optimizer.updates = checkpoint.info().get("updates", 0)
        if read_into(self.optimizer.state, checkpoint.path / OPTIMIZER, strict=False).missing:
            say(
                f"{checkpoint.name} had another optimizer or other trainable patterns, so the optimizer state is reset."
            )
            self.set_optimizer_state({}, updates=0)
        self.samples_seen = checkpoint.receipt()["reviewedSamplesSeen"]

    def set_optimizer_state(self, moments: Mapping[str, Tensor], updates: int) -> None:
        """A tensor that `moments` lacks becomes zero."""
        for name, tensor in self.optimizer.state.items():
            tensor.copy_(moments.get(name, torch.zeros(())))
        self.optimizer.updates = updates

    @contextmanager
    def _keeping_buffers(self) -> Iterator[None]:
        """A model of your own may change a buffer even in evaluation mode."""
        try:
            yield
        finally:
            for name, value in self._buffers.items():
                self.model.get_buffer(name).detach().copy_(value)
