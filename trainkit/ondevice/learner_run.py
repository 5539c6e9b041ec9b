"""A learner's open run: it logs the candidate's steps, saves it as a checkpoint, or takes it back to one."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, Self

import torch

from trainkit.base.console import say
from trainkit.base.errors import InputError, TrainkitError
from trainkit.base.seeding import preserved_rng_state
from trainkit.config.load import load_config
from trainkit.ondevice.candidate import Candidate
from trainkit.ondevice.origin import Origin
from trainkit.ondevice.replay import ADOPTED
from trainkit.runs.checkpoints.checkpoint import Checkpoint
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import PathLike
from trainkit.runs.rollback import move_back
from trainkit.runs.run import RunWriter
from trainkit.training import save_restore
from trainkit.training.ranks import Ranks
from trainkit.training.runtime import COMPUTE, Runtime
from trainkit.training.save_restore import Assets
from trainkit.training.state import State
from trainkit.training.task import Batch

MAX_THREADS = 8


def checked_threads(threads: Any) -> int:
    if type(threads) is not int or not 1 <= threads <= MAX_THREADS:
        raise InputError(f"A learner uses 1 to {MAX_THREADS} threads, not {threads!r}.")
    return threads


class LearnerRun:
    """It holds the run's lock until it is closed. Use it, and its candidate, inside `computing`."""

    checkpoint: Checkpoint  # the last that was saved or restored

    def __init__(self, origin: Origin, threads: int) -> None:
        self._runtime = Runtime(torch.device("cpu"), threads, "float32", Ranks(), deterministic=False)
        with self.computing(), ExitStack() as stack:
            candidate = None
            if (run := origin.find_learner()) is None:  # the model comes first, so that bad patterns start no run
                config = origin.learner_config()
                candidate = Candidate(origin.source, origin.checkpoint, origin.trainable, config, self._runtime)
                run = origin.create_learner()
            self.dir = run.path
            self.writer = stack.enter_context(RunWriter(self.dir))
            current = RunFolder(self.dir).store.recover()
            self.candidate = candidate or self._reopened_candidate(origin, current)
            self._begin(current)
            self._resources = stack.pop_all()

    @contextmanager
    def computing(self) -> Iterator[None]:
        """One thread at a time, with the learner's settings of torch. The caller's are restored afterwards."""
        with COMPUTE, self._runtime.applied(), preserved_rng_state(), torch.enable_grad():
            yield

    def train(self, batch: Batch, lr: float | None) -> float:
        """Make one step and log it. Returns the mean loss before the step."""
        result = self.candidate.update(batch, lr)
        loss = float(result.loss)
        grad_norm = float(result.grad_norm)
        if not math.isfinite(loss):
            self._abandon_candidate("The loss is not finite")
        if not math.isfinite(grad_norm):
            self._abandon_candidate("The gradient is not finite")
        self._log({"loss": loss, "lr": result.lr, "grad_norm": grad_norm})
        self.writer.set_status(step=self.candidate.step, loss=loss)
        return loss

    def save(
        self,
        dataset_revision: str | None = None,
        metrics: dict[str, float] | None = None,
        write_extra: Callable[[Path], None] = lambda _: None,
    ) -> None:
        """Make the candidate the current checkpoint. `write_extra` may add files to the checkpoint's folder."""
        candidate = self.candidate
        if not candidate.is_finite:
            self._abandon_candidate("The weights are no longer finite")
        state = State(candidate.step)
        if metrics:
            state = replace(state, val_step=candidate.step, metrics=metrics)
            self._log(metrics)

        def write(folder: Path) -> None:
            candidate.write(folder)
            write_extra(folder)

        revision = dataset_revision or candidate.dataset_revision
        assets = Assets(revision, candidate.loaded.assets, candidate.loaded.info.get("shapes"))
        info = {"updates": candidate.optimizer.updates}
        self.checkpoint = save_restore.save(
            self.writer, candidate.config, state, assets, write, info, candidate.samples_seen
        )
        candidate.dataset_revision = revision
        self.writer.set_status(step=candidate.step, val_loss=state.metrics.get("val_loss"))

    def restore(self, which: PathLike | int) -> None:
        """Continue from one of this run's checkpoints, or from another run's, which is then saved here."""
        store = RunFolder(self.dir).store
        at_path = None if isinstance(which, int) else Checkpoint.at(Path(which).expanduser().resolve())
        foreign = at_path if at_path and at_path.path.parent != store.path.resolve() else None
        target = foreign or store.find(at_path.name if at_path else str(which))
        if problems := target.problems(store.binding):
            raise InputError(f"{target.path} cannot be restored: {'; '.join(problems)}.")
        if foreign:
            self.candidate.load_foreign(foreign)
            self.save(foreign.receipt()["datasetRevision"], write_extra=lambda folder: (folder / ADOPTED).touch())
        else:
            self.go_back_to(target)

    def go_back_to(self, checkpoint: Checkpoint) -> None:
        """Drop the candidate's changes since one of this run's checkpoints, and make that the current one."""
        self.candidate.load(checkpoint)
        self.checkpoint = checkpoint
        self._rewind_files()

    def close(self) -> None:
        with self._resources:
            if self.candidate.step != self.checkpoint.step:
                say(f"The learner is closed with steps that were not saved. It stays at {self.checkpoint.name}.")
                self._rewind_files()
            self.writer.finish(**self.checkpoint.result())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reopened_candidate(self, origin: Origin, current: Checkpoint | None) -> Candidate:
        run = RunFolder(self.dir)
        trainable = run.manifest["learner"]["trainable"]
        config = load_config(run.config)
        if current is None:  # it was killed before its first save
            return Candidate(origin.source, origin.checkpoint, trainable, config, self._runtime)
        return Candidate(run, current, trainable, config, self._runtime)

    def _begin(self, current: Checkpoint | None) -> None:
        save_restore.begin_attempt(self.writer, self.candidate.config, self._runtime, current, {})
        if current is None:
            figures = self.candidate.loaded.info["figures"]
            self.save(metrics={name: value for name, value in figures.items() if name != "val_step"})
            return
        self.candidate.load(current)
        self.checkpoint = current
        rows = RunFolder(self.dir).metrics()
        if rows and rows[-1]["step"] > current.step:  # logged by a candidate that was killed
            self.writer.metrics.rewind(current.step, self.writer.seconds, "resume")

    def _log(self, values: dict[str, float]) -> None:
        self.writer.append([{"step": self.candidate.step, "t": round(self.writer.seconds, 3), **values}])

    def _rewind_files(self) -> None:
        """Bring CURRENT, the log and the status back to `self.checkpoint`."""
        run = RunFolder(self.dir)
        result = self.checkpoint.result()
        if self.checkpoint == run.store.current():
            self.writer.metrics.rewind(self.checkpoint.step, self.writer.seconds, "rollback")
        else:
            move_back(run, self.checkpoint.name)
            self.writer.write_manifest(**result)
        self.writer.set_status(step=self.checkpoint.step, val_loss=result["val_loss"])

    def _abandon_candidate(self, cause: str) -> NoReturn:
        self.checkpoint.check(RunFolder(self.dir).store.binding)
        self.go_back_to(self.checkpoint)
        raise TrainkitError(f"{cause}, so the candidate is dropped, and the learner is back at {self.checkpoint.name}.")
