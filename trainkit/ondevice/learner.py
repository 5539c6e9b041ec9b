"""`trainkit.Learner`: a deployed model that a program goes on training. It checks all that the program gives it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from trainkit.base import units
from trainkit.base.errors import InputError, TrainkitError
from trainkit.experiment.reopen import open_trained
from trainkit.ondevice.candidate import checked_lr
from trainkit.ondevice.learner_run import LearnerRun, checked_threads
from trainkit.ondevice.origin import Origin
from trainkit.ondevice.samples import encoded
from trainkit.runs.locate import PathLike
from trainkit.tasks.predictor import Predictor
from trainkit.tasks.tensor_spec import TensorSpec
from trainkit.training.runtime import COMPUTE
from trainkit.training.task import Batch

MAX_OUTPUT = 128 << 20  # bytes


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
        checked_threads(threads)
        self._lr = None if lr is None else checked_lr(lr)
        origin = Origin.of(open_trained(run, runs, trust_code), checkpoint, trainable, runs)
        self._run = LearnerRun(origin, threads)
        self._candidate = self._run.candidate
        self._is_closed = False

    @property
    def run_dir(self) -> Path:
        return self._run.dir

    @property
    def generation(self) -> str:
        """The name of the last checkpoint saved or restored."""
        return self._run.checkpoint.name

    @property
    def step(self) -> int:
        return self._candidate.step

    @property
    def reviewed_samples_seen(self) -> int:
        return self._candidate.samples_seen

    def encode(self, inputs: Sequence[PathLike | Mapping[str, Any]]) -> Tensor:
        """The model's input tensor, from image paths or table rows, preprocessed as its training data was."""
        if not isinstance(self._candidate.loaded, Predictor):
            raise InputError("`encode` is for models of tables and images. Give this model its tensors.")
        places = [f"input {number}" for number in range(len(inputs))]
        return torch.from_numpy(encoded(self._candidate.loaded, inputs, places, Path.cwd()))

    def infer(self, *inputs: Any) -> Any:
        """The candidate's output: logits for the built-in models, or a regressor's values in the column's unit."""
        with self._exclusive(), torch.no_grad():
            specs = self._candidate.batch_spec
            most = max(1, len(specs) - 1)
            if not 1 <= len(inputs) <= most:
                raise InputError(f"`infer` takes the inputs without the targets: {most} at most, not {len(inputs)}.")
            batch = checked_batch(specs[: len(inputs)], inputs)
            if len(batch[0]) > 1:  # refuse what is too large before it is computed
                first_example = tuple(part[:1] for part in batch)
                _check_output(self._candidate.outputs(first_example), times=len(batch[0]))
            output = self._candidate.outputs(batch)
            _check_output(output)
            return self._candidate.loaded.decode_output(output)

    def train(self, *batch: Any, reviewed: bool | Sequence[bool], lr: float | None = None) -> float:
        """One step on (inputs, targets), or on your own task's batch. Returns the mean loss before the step.

        `reviewed` says, of all the examples or of each, whether a person has checked it. Only those train.
        A classifier's targets may be its labels. A regressor's are in the column's unit.
        """
        with self._exclusive():
            specs = self._candidate.batch_spec
            if len(batch) != len(specs):
                raise InputError(f"`train` takes {len(specs)} tensors for this model, not {len(batch)}.")
            targets = self._candidate.loaded.encode_targets(batch[-1])
            chosen = _only_reviewed(checked_batch(specs, [*batch[:-1], targets]), reviewed)
            loss = self._run.train(chosen, self._lr if lr is None else checked_lr(lr))
            self._candidate.count_samples(len(chosen[0]), *(part.numpy().tobytes() for part in chosen))
            return loss

    def save(self, dataset_revision: str | None = None) -> str:
        """Save the candidate as a checkpoint, and return its name. Default revision: a hash of all data trained on."""
        with self._exclusive():
            is_name = isinstance(dataset_revision, str) and 0 < len(dataset_revision) < 1000
            if dataset_revision is not None and not is_name:
                raise InputError("dataset_revision should be a name or a hash, of fewer than 1,000 characters.")
            self._run.save(dataset_revision)
            return self.generation

    def restore(self, generation: PathLike | int = "current") -> str:
        """Drop the candidate, and continue from a checkpoint: its own by step or name, or another run's by path."""
        with self._exclusive():
            self._run.restore(generation)
            return self.generation

    def close(self) -> None:
        """Release the run's lock. Unsaved steps are dropped."""
        with COMPUTE:
            if not self._is_closed:
                self._is_closed = True
                self._run.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._run.computing():
            if self._is_closed:
                raise InputError("This learner is closed. Open another on its run.")
            yield


def checked_batch(specs: Sequence[TensorSpec], given: Sequence[Any]) -> Batch:
    batch = tuple(spec.checked(part) for spec, part in zip(specs, given, strict=True))
    lengths = [len(tensor) for tensor in batch]
    if len(set(lengths)) > 1:
        raise InputError(f"Every tensor needs a row for each example, and these have {lengths}.")
    are_tokens = len(specs) == 2 and all(spec.values and spec.shape for spec in specs)
    if are_tokens and batch[0].shape != batch[1].shape:
        raise InputError(f"The targets should have the inputs' shape, {tuple(batch[0].shape)}: a token for each token.")
    return batch


def _only_reviewed(batch: Batch, reviewed: Any) -> Batch:
    marks = reviewed.tolist() if hasattr(reviewed, "tolist") else reviewed
    if not isinstance(marks, list | tuple):
        marks = [marks] * len(batch[0])
    if len(marks) != len(batch[0]) or any(type(mark) is not bool for mark in marks):
        raise InputError("`reviewed` should be True or False, or a list with one of those for each example.")
    if not any(marks):
        raise InputError("None of these examples is reviewed, and only reviewed ones train.")
    return tuple(part[torch.tensor(marks)] for part in batch)


def _check_output(output: Any, times: int = 1) -> None:
    """Refuse an output that is too large or not finite. `times` scales one example's output up to the batch."""
    for tensor in _tensors_in(output):
        if (size := tensor.nbytes * times) > MAX_OUTPUT:
            raise InputError(
                f"The output would be {units.size(size)}, and the limit is 128 MiB. Give fewer examples at once."
            )
        if not tensor.isfinite().all():
            raise TrainkitError("The model's output is not finite. Are the inputs on the scale that it was trained on?")


def _tensors_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, Mapping | list | tuple):
        for inner in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors_in(inner)
