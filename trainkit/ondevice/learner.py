"""A deployed model that keeps learning. Its updated weights are a candidate until they are saved as a checkpoint."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from trainkit.base.console import say
from trainkit.base.errors import InputError, TrainkitError
from trainkit.base.seeding import preserved_rng_state
from trainkit.config.load import load_config
from trainkit.experiment.load import load_checkpoint_of
from trainkit.experiment.reopen import open_trained
from trainkit.models.lora import train_only
from trainkit.ondevice import checks
from trainkit.ondevice.learner_folder import LearnerFolder
from trainkit.ondevice.replay import ADOPTED
from trainkit.ondevice.samples import encoded
from trainkit.runs.checkpoint import OPTIMIZER, WEIGHTS, Checkpoint
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import PathLike
from trainkit.runs.rollback import move_back
from trainkit.runs.run import RunWriter
from trainkit.tasks.predictor import Predictor
from trainkit.training import checkpointing
from trainkit.training.checkpointing import Assets
from trainkit.training.ranks import Ranks
from trainkit.training.runtime import COMPUTE, Runtime
from trainkit.training.state import State
from trainkit.training.step import Trainer
from trainkit.training.task import Batch
from trainkit.training.tensors import all_finite, is_frozen, read_arrays, read_into, stored_tensors, write_tensors


class Learner:
    """Opens a run's model on the CPU. Its methods may be called from any thread, and run one at a time.

    A trained run is never changed: its learner has a run of its own, which is found again the next time. `trainable`
    lists patterns for the parameters that may train. All other parameters, and all buffers, stay bit-identical.
    """

    def __init__(
        self,
        run: PathLike | None = None,
        *,
        trainable: Sequence[str] | None = None,
        lr: float | None = None,
        threads: int = 1,
        checkpoint: str | int = "default",
        runs: PathLike | None = None,
        trust_code: bool = False,
    ) -> None:
        self._runtime = Runtime(torch.device("cpu"), checks.checked_threads(threads), "float32", Ranks(), False)
        self._lr, self._is_closed = lr if lr is None else checks.checked_lr(lr), False
        learner_folder = LearnerFolder.of(open_trained(run, runs, trust_code), checkpoint, trainable, runs)
        with self._exclusive(), ExitStack() as stack:
            if (folder := learner_folder.find()) is None or not folder.store.lineage():
                self._load_model(
                    learner_folder.source,
                    learner_folder.checkpoint,
                    folder.manifest["learner"]["trainable"] if folder else learner_folder.trainable,
                )
            self._writer = stack.enter_context(RunWriter((folder or learner_folder.create()).path))
            self._begin(learner_folder)
            self._resources = stack.pop_all()

    @property
    def run_dir(self) -> Path:
        return self._writer.dir

    @property
    def generation(self) -> str:
        """The name of the last checkpoint saved or restored."""
        return self._checkpoint.name

    @property
    def step(self) -> int:
        return self._step

    @property
    def reviewed_samples_seen(self) -> int:
        return self._seen

    def encode(self, inputs: Sequence[PathLike | Mapping[str, Any]]) -> Tensor:
        """The model's input tensor, from image paths or table rows, preprocessed as its training data was."""
        if not isinstance(self._loaded, Predictor):
            raise InputError("`encode` is for models of tables and images. Give this model its tensors.")
        places = [f"input {number}" for number in range(len(inputs))]
        return torch.from_numpy(encoded(self._loaded, inputs, places, Path.cwd()))

    def infer(self, *inputs: Any) -> Any:
        """The candidate's output: logits for the built-in models, or a regressor's values in the column's unit."""
        with self._exclusive(), torch.no_grad():
            if not 1 <= len(inputs) <= (most := max(1, len(self._batch_spec) - 1)):
                raise InputError(f"`infer` takes the inputs without the targets: {most} at most, not {len(inputs)}.")
            batch = checks.checked_batch(self._batch_spec[: len(inputs)], inputs)
            if len(batch[0]) > 1:  # refuse what is too large before it is computed
                checks.check_output(self._model_on(tuple(part[:1] for part in batch)), times=len(batch[0]))
            checks.check_output(output := self._model_on(batch))
            return self._loaded.decode_output(output)

    def train(self, *batch: Any, reviewed: bool | Sequence[bool], lr: float | None = None) -> float:
        """One step on (inputs, targets), or on your own task's batch. Returns the mean loss before the step.

        `reviewed` says, of all the examples or of each, whether a person has checked it. Only those train.
        A classifier's targets may be its labels. A regressor's are in the column's unit.
        """
        with self._exclusive():
            chosen = self._reviewed(batch, reviewed)
            loss = self._update(chosen, self._lr if lr is None else checks.checked_lr(lr))
            self._count(len(chosen[0]), *(part.numpy().tobytes() for part in chosen))
            return loss

    def save(self, dataset_revision: str | None = None) -> str:
        """Save the candidate as a checkpoint, and return its name. Default revision: a hash of all data trained on."""
        with self._exclusive():
            if dataset_revision is not None and not (
                isinstance(dataset_revision, str) and 0 < len(dataset_revision) < 1000
            ):
                raise InputError("dataset_revision should be a name or a hash, of fewer than 1,000 characters.")
            return self._save(dataset_revision or self._revision)

    def restore(self, generation: PathLike | int = "current") -> str:
        """Drop the candidate, and continue from a checkpoint: its own by step or name, or another run's by path."""
        with self._exclusive():
            run = RunFolder(self.run_dir)
            outside = None if isinstance(generation, int) else Checkpoint.at(Path(generation).expanduser().resolve())
            is_own = outside is None or outside.path.parent == run.store.path.resolve()
            target = outside if outside and not is_own else run.store.find(outside.name if outside else str(generation))
            if problems := target.problems(run.store.binding):
                raise InputError(f"{target.path} cannot be restored: {'; '.join(problems)}.")
            if not is_own:
                return self._import_checkpoint(target)
            self._rewind(target)
            return target.name

    def close(self) -> None:
        """Release the run's lock. Unsaved steps are dropped."""
        with COMPUTE:
            if self._is_closed:
                return
            self._is_closed = True
            with self._resources:
                if self._step != self._checkpoint.step:
                    say(f"The learner is closed with steps that were not saved. It stays at {self.generation}.")
                    self._rewind(self._checkpoint, load=False)
                self._writer.finish(**self._checkpoint.result())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with COMPUTE, self._runtime.applied(), preserved_rng_state(), torch.enable_grad():
            if self._is_closed:
                raise InputError("This learner is closed. Open another on its run.")
            yield

    def _load_model(self, run: RunFolder, checkpoint: Checkpoint, trainable: Sequence[str] | None) -> None:
        """The model stays in evaluation mode: no dropout, and no batch statistics."""
        checkpoint.check(run.store.binding)
        self._loaded = loaded = load_checkpoint_of(run, checkpoint, self._runtime.device)
        self._stored = stored_tensors(loaded.model, loaded.config.model.is_partial)
        self._buffers = {name: buffer.clone() for name, buffer in loaded.model.named_buffers()}
        self._batch_spec = loaded.batch_spec()
        self._assets = Assets(checkpoint.receipt()["datasetRevision"], loaded.assets, loaded.info.get("shapes"))
        if trainable:
            train_only(loaded.model, trainable, "trainable")

    def _begin(self, learner_folder: LearnerFolder) -> None:
        run = RunFolder(self.run_dir)
        if current := run.store.recover():
            self._load_model(run, current, run.manifest["learner"]["trainable"])
        config, loaded = load_config(run.config), self._loaded
        self._trainer = Trainer(loaded.task, loaded.model, config, self._runtime)
        checkpointing.begin_attempt(self._writer, config, self._runtime, current, {})
        if current is None:
            self._step, self._seen, self._revision = 0, 0, self._assets.dataset_revision
            self._save(
                self._revision, {name: value for name, value in loaded.info["figures"].items() if name != "val_step"}
            )
            return
        self._load(current)
        if (rows := run.metrics()) and rows[-1]["step"] > current.step:  # logged by a killed candidate
            self._writer.metrics.rewind(current.step, self._writer.seconds, "resume")

    def _reviewed(self, given: Sequence[Any], reviewed: Any) -> Batch:
        if len(given) != len(self._batch_spec):
            raise InputError(f"`train` takes {len(self._batch_spec)} tensors for this model, not {len(given)}.")
        batch = checks.checked_batch(self._batch_spec, [*given[:-1], self._loaded.encode_targets(given[-1])])
        marks = reviewed.tolist() if hasattr(reviewed, "tolist") else reviewed
        marks = [marks] * len(batch[0]) if not isinstance(marks, list | tuple) else marks
        if len(marks) != len(batch[0]) or any(type(mark) is not bool for mark in marks):
            raise InputError("`reviewed` should be True or False, or a list with one of those for each example.")
        if not any(marks):
            raise InputError("None of these examples is reviewed, and only reviewed ones train.")
        return tuple(part[torch.tensor(marks)] for part in batch)

    def _model_on(self, inputs: Batch) -> Any:
        with self._keeping_buffers() as model:
            return model(*inputs)

    @contextmanager
    def _keeping_buffers(self) -> Iterator[nn.Module]:
        """A model of your own may change a buffer even in evaluation mode."""
        try:
            yield self._loaded.model
        finally:
            for name, value in self._buffers.items():
                self._loaded.model.get_buffer(name).detach().copy_(value)

    def _update(self, batch: Batch, lr: float | None) -> float:
        trainer = self._trainer
        try:
            with self._keeping_buffers():
                result = trainer.update(batch, self._step, lr / trainer.config.optim.lr if lr else 1.0)
        finally:
            trainer.optimizer.zero_grad()
        loss, norm = float(result.loss), float(result.grad_norm)
        if not (math.isfinite(loss) and math.isfinite(norm)):
            self._abandon_candidate(f"The {'gradient' if math.isfinite(loss) else 'loss'} is not finite")
        self._step += 1
        row = {
            "step": self._step,
            "t": round(self._writer.seconds, 3),
            "loss": loss,
            "lr": result.lr,
            "grad_norm": norm,
        }
        self._writer.append([row])
        self._writer.set_status(step=self._step, loss=loss)
        return loss

    def _count(self, samples: int, *content: bytes) -> None:
        self._seen += samples
        self._revision = hashlib.sha256(b"".join([self._revision.encode(), *content])).hexdigest()

    def _abandon_candidate(self, cause: str) -> None:
        self._checkpoint.check(RunFolder(self.run_dir).store.binding)
        self._rewind(self._checkpoint)
        raise TrainkitError(f"{cause}, so the candidate is dropped, and the learner is back at {self.generation}.")

    def _save(
        self,
        revision: str,
        metrics: dict[str, float] | None = None,
        write_extra: Callable[[Path], None] = lambda _: None,
    ) -> str:
        optimizer, writer = self._trainer.optimizer, self._writer
        if not all_finite(
            {str(number): one.detach() for number, one in enumerate(optimizer.parameters)} | optimizer.state
        ):
            self._abandon_candidate("The weights are no longer finite")
        state = State(self._step)
        if metrics:
            state = replace(state, val_step=self._step, metrics=metrics)
            writer.append([{"step": self._step, "t": round(writer.seconds, 3), **metrics}])

        def write(folder: Path) -> None:
            write_tensors(folder / WEIGHTS, self._stored)
            write_tensors(folder / OPTIMIZER, optimizer.state)
            write_extra(folder)

        assets, info = replace(self._assets, dataset_revision=revision), {"updates": optimizer.updates}
        self._checkpoint = checkpointing.save(writer, self._trainer.config, state, assets, write, info, self._seen)
        self._revision = revision
        writer.set_status(step=self._step, val_loss=state.metrics.get("val_loss"))
        return self.generation

    def _load(self, checkpoint: Checkpoint) -> None:
        read_into(self._stored, checkpoint.path / WEIGHTS)
        read_into(self._trainer.optimizer.state, checkpoint.path / OPTIMIZER)
        receipt, self._trainer.optimizer.updates = checkpoint.receipt(), checkpoint.info()["updates"]
        self._checkpoint, self._step = checkpoint, checkpoint.step
        self._seen, self._revision = receipt["reviewedSamplesSeen"], receipt["datasetRevision"]

    def _rewind(self, checkpoint: Checkpoint, load: bool = True) -> None:
        if load:
            self._load(checkpoint)
        if checkpoint == RunFolder(self.run_dir).store.current():
            self._writer.metrics.rewind(checkpoint.step, self._writer.seconds, "rollback")
        else:
            move_back(RunFolder(self.run_dir), checkpoint.name)
            self._writer.write_manifest(**checkpoint.result())
        self._writer.set_status(step=checkpoint.step, val_loss=checkpoint.result()["val_loss"])

    def _import_checkpoint(self, other: Checkpoint) -> str:
        """Save another run's weights as a checkpoint here, with its optimizer state if the same parameters trained."""
        weights, optimizer = read_arrays(other.path / WEIGHTS), self._trainer.optimizer
        if weights.keys() != self._stored.keys():
            raise InputError(f"{other.path} cannot be restored: it holds other tensors than this model has.")
        for name, tensor in self._stored.items():
            is_fixed = is_frozen(tensor) or not isinstance(tensor, nn.Parameter)
            if is_fixed and weights[name].tobytes() != tensor.detach().numpy().tobytes():
                raise InputError(f"{other.path} cannot be restored: its {name} differs, but is frozen here.")
        read_into(self._stored, other.path / WEIGHTS)
        optimizer.updates = other.info().get("updates", 0)
        if read_into(optimizer.state, other.path / OPTIMIZER, strict=False).missing:
            say(f"{other.name} had another optimizer or other trainable patterns, so the optimizer state is reset.")
            optimizer.updates = 0
            for tensor in optimizer.state.values():
                tensor.zero_()
        self._seen = other.receipt()["reviewedSamplesSeen"]
        return self._save(other.receipt()["datasetRevision"], write_extra=lambda folder: (folder / ADOPTED).touch())
