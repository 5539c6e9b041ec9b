"""One attempt at a run: from a checkpoint, or from scratch, until it finishes, pauses or fails."""

import json
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from trainkit.base import units
from trainkit.base.console import record, say
from trainkit.base.devices import peak_memory_bytes
from trainkit.base.errors import InputError, TrainkitError, explain
from trainkit.base.signals import StopSignals
from trainkit.experiment.build import Experiment
from trainkit.experiment.memory import refuse_what_cannot_fit
from trainkit.launch.final_scores import store_final_scores
from trainkit.launch.rendezvous import Rendezvous, under_torchrun
from trainkit.launch.result import Result, RunFailed
from trainkit.runs.checkpoints.checkpoint import Checkpoint
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import command
from trainkit.runs.manifest import Manifest
from trainkit.runs.metrics import to_records
from trainkit.runs.mirrors.mirror import Mirror
from trainkit.runs.mirrors.remote import Remote
from trainkit.runs.run import RunWriter
from trainkit.runs.trackers.destinations import destinations
from trainkit.runs.trackers.senders import Senders
from trainkit.runs.trackers.tensorboard import Events, require_tensorboard
from trainkit.tasks.encoder_outputs import ExamplesTask
from trainkit.training import save_restore
from trainkit.training.logger import Diverged, RunLogger
from trainkit.training.loop import fit
from trainkit.training.ranks import Ranks
from trainkit.training.runtime import Runtime
from trainkit.training.state import State
from trainkit.training.step import Trainer, fresh_model


class Attempt:
    """The constructor validates everything that it can, and writes nothing to a run."""

    def __init__(
        self, experiment: Experiment, ranks: Ranks, checkpoint: Checkpoint | None, stop_at: int | None
    ) -> None:
        self.experiment, self.config, self.checkpoint, self.stop_at = experiment, experiment.config, checkpoint, stop_at
        self.mirror: Mirror | None = None
        self.first_step = checkpoint.step if checkpoint else 0
        if stop_at is not None and stop_at <= self.first_step:
            raise InputError(
                f"--stop-at should be after step {self.first_step:,}, the run's current step, not {stop_at:,}."
            )
        if self.config.train.batch < ranks.size:
            raise InputError(
                f"train.batch is {self.config.train.batch}, too few examples for {ranks.size} ranks. Raise it."
            )
        if ranks.size > 1 and self.config.train.parallel == "fsdp" and self.config.optim.kind == "muon":
            raise InputError(
                "Muon orthogonalises whole matrices, and under fsdp a rank holds only a slice of each. "
                "Use train.parallel=ddp, or optim.kind=adamw."
            )
        if self.config.mirror:
            Remote.at(self.config.mirror)
        if self.config.train.tensorboard:
            require_tensorboard()
        self.trackers = destinations(self.config.train) if ranks.rank == 0 else []
        self.runtime = Runtime.choose(self.config, ranks)
        refuse_what_cannot_fit(
            experiment, self.runtime, self.config.federated.volunteers if self.config.federated else 1
        )
        with self.runtime.applied():
            self.model = fresh_model(experiment.task, self.config.seed)
            if isinstance(experiment.task, ExamplesTask) and not self.config.federated:
                experiment.task.before_training(self.model, self.runtime, experiment.inputs_identity, not checkpoint)

    def train(self, run: RunWriter | None, signals: StopSignals) -> tuple[bool, int]:
        """Every rank runs this. Returns whether the run is finished, and the signal that stopped it, if one did."""
        trainer = Trainer(self.experiment.task, self.model, self.config, self.runtime, self.experiment.inputs.functions)
        if run and (parent := run.manifest.get("parent")):  # it has no validation set to fit one on
            trainer.task.calibration = parent["calibration"]
        state = save_restore.restore(trainer, self.checkpoint) if self.checkpoint else State()
        logger = RunLogger(trainer, run, self.experiment.assets, signals, state, saved=self.checkpoint is not None)
        with logger.progress:
            state = fit(trainer, logger, state, self.stop_at)
        finished = state.is_finished(self.config.train)
        if finished and state.step < self.config.last_step:
            evaluations = units.plural(state.evaluations_since_best, "evaluation")
            is_own_rule = not state.is_out_of_patience(self.config.train)
            advice = " It is plainly past its best. train.stop_past_best=false trains on." if is_own_rule else ""
            say(f"Stopping early: {evaluations} without a new best.{advice}")
        return finished, logger.signal

    def manifest_entries(self) -> Manifest:
        """What a new run's manifest says of its kind."""
        return {"kind": "train"}

    def lead(self, run: RunWriter, rendezvous: Rendezvous, signals: StopSignals, overrides: dict[str, Any]) -> Result:
        """Rank 0's part: record the attempt, connect the other ranks, train, and record the end."""
        try:
            save_restore.begin_attempt(
                run, self.config, self.runtime, self.checkpoint, overrides, torchrun=under_torchrun()
            )
            if len(run.manifest["attempts"]) > 1:
                run.write_manifest(declared_metrics=to_records(self.experiment.task.declared_metrics))
                run.metrics.rewind(self.first_step, run.seconds, "resume")
            say(self.describe())
            run.set_status(mirror=None)
            run.hold(Senders(run.dir, self.trackers))  # before the mirror, so that they end after it
            if self.config.mirror:
                self.mirror = run.hold(Mirror(run.dir, self.config.mirror, run.set_status, bool(self.config.federated)))
            if self.config.train.tensorboard:
                run.events = run.hold(Events(run.dir, self.first_step))
            with self.runtime.applied(), ExitStack() as group:
                if self.runtime.ranks.size > 1:
                    store = group.enter_context(rendezvous.start_ranks(self._plan(run), run.dir))
                    group.enter_context(self.runtime.ranks.connected(store, self.runtime.device))
                finished, signal = self.train(run, signals)
            self._finish(run, "completed" if finished else "paused")
        except Exception as error:
            if (message := _failure_message(error)) is None:
                raise
            record(f"error: {message}")
            run.fail(message, diverged=isinstance(error, Diverged))
            raise RunFailed(message, Result.of(run.dir)) from error
        return Result.of(run.dir, 0 if finished else signal)

    def describe(self) -> str:
        train, runtime = self.config.train, self.runtime
        model = Path(self.config.code or self.config.model.pretrained or self.config.model.kind).name
        model += "".join(f", {part} {Path(spec).name}" for part, spec in self.config.model.parts.items())
        size = f"{units.count(self.experiment.size.parameters)} parameters"
        if self.experiment.trainable != self.experiment.size.parameters:
            size += (
                f"; {units.count(self.experiment.trainable)} train{', in adapters' if self.config.model.lora else ''}"
            )
        place = (
            f"cpu, {units.plural(runtime.threads, 'thread')}" if runtime.device.type == "cpu" else runtime.device.type
        )
        if runtime.ranks.size > 1:
            place += f" on each of {runtime.ranks.size} ranks ({train.parallel})"
        prepared = self.experiment.prepared
        split = f"split  {prepared.split.description}\n" if prepared.split else ""
        split += f"mix    {prepared.task.source_mixture.describe()}\n" if prepared.task.source_mixture else ""
        return (
            f"data   {prepared.description}\n{split}"
            f"model  {model}, {size}\n"
            f"train  {train.last_step:,} steps of {train.batch:,} "
            f"with {Path(self.config.optim.kind).name}, {runtime.precision}, {place}"
        )

    def _plan(self, run: RunWriter) -> str:
        checkpoint = self.checkpoint.name if self.checkpoint else None
        return json.dumps(
            {
                "run_dir": str(run.dir),
                "config": self.config.to_dict(),
                "generation": checkpoint,
                "stop_at": self.stop_at,
            }
        )

    def _finish(self, run: RunWriter, state: str) -> None:
        folder = RunFolder(run.dir)
        current = folder.store.current()
        ending: dict[str, Any] = {"step": 0, "val_loss": None, "weights_sha256": None}
        ending |= current.result() if current else {}
        if state == "completed":
            best = folder.store.best_if_default()
            scored = self._scored(folder, best or folder.store.find("current"))
            for warning in scored.warnings:
                say(f"warning: {warning}")
            if folder.kind == "train":  # a job may get further rounds on a coordinator
                ending["best_figures"] = scored.metrics | {"val_step": scored.step} if best else {}
                ending["best_checkpoint"] = best.name if best else None
        run.finish(state, **ending, peak_memory_bytes=peak_memory_bytes(self.runtime.device))

    def _scored(self, run: RunFolder, checkpoint: Checkpoint) -> State:
        if self.runtime.ranks.size > 1 and self.config.train.parallel == "fsdp":  # no rank holds the whole model
            say(f"note   For intervals, and figures on the test data: {command('eval', run.path)} [--split test]")
            return State.from_info(checkpoint.info())
        return store_final_scores(self.experiment, self.model, run, checkpoint, self.runtime)


def _failure_message(error: Exception) -> str | None:
    """The message for an expected failure, or None for a bug."""
    if isinstance(error, TrainkitError):
        return str(error)
    if isinstance(error, OSError):
        return f"{explain(error)} What was saved before is intact, and `trainkit resume` continues from it."
    is_out_of_memory = re.search(
        "(allocate|out of|not enough) memory", str(error)
    )  # mps and the CPU have no class for it
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or is_out_of_memory:
        return "Out of memory. Resume with a lower train.micro_batch, which does not change the batch size."
    if "deterministic implementation" in str(error):
        return (
            f"{str(error).partition(', but')[0]}. Resume with train.deterministic=false, which gives up exact resume."
        )
    return None
