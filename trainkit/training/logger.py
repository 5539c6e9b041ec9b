"""The loop's output (metrics, progress, checkpoints), and its one input: a request to stop.

Every rank has a logger and makes the same calls, because some are collectives. Only rank 0's has a run folder.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from trainkit.base import units
from trainkit.base.console import Progress, say
from trainkit.base.errors import TrainkitError
from trainkit.base.signals import StopSignals
from trainkit.runs.folder import RunFolder
from trainkit.runs.metrics import BASELINE, COUNTS, metric_named
from trainkit.runs.predictions import write_base_answers
from trainkit.runs.run import RunWriter
from trainkit.training import save_restore
from trainkit.training.evaluate import Interrupted, store_predictions
from trainkit.training.save_restore import Assets, Snapshot
from trainkit.training.state import State
from trainkit.training.step import StepResult, Trainer
from trainkit.training.time_left import TimeLeft

FLUSH_EVERY = 0.5  # seconds. Every step is logged, but the host syncs with the device only this often.
TIMED_STEPS = 4  # and TIMED_SECONDS, before the run says how long it will take
TIMED_SECONDS = 4.0
WORTH_SAYING = 30.0  # seconds


class Diverged(TrainkitError):
    @staticmethod
    def at(step: int, symptom: str, lr: float) -> "Diverged":
        return Diverged(
            f"Training diverged at step {step:,}: {symptom}. No checkpoint was saved from that step on. "
            f"Lower optim.lr (it is {lr:g}), lengthen optim.warmup, or check that optim.clip is on."
        )


class RunLogger:
    def __init__(
        self,
        trainer: Trainer,
        run: RunWriter | None,
        assets: Assets,
        signals: StopSignals,
        state: State,
        saved: bool,
    ) -> None:
        self.trainer, self.run, self.assets = trainer, run, assets
        self.signal = 0  # the signal that any rank has received
        self.stop_requested = False
        self.progress = Progress("step", trainer.config.train.last_step, state.step)
        self._time_left = TimeLeft(trainer.config.train)
        self.progress.estimate = self._time_left.at
        self._has_said_time = False
        self._signals = signals
        self._saved = state if saved else None
        self._pending: list[tuple[int, float, StepResult]] = []
        self._flushed_at = time.monotonic()
        self._set_status(
            step=state.step, total_steps=trainer.config.train.last_step, val_loss=state.metrics.get("val_loss")
        )

    def poll(self) -> None:
        """Agree with the other ranks on whether to stop, and on whether it is time to write the buffered metrics."""
        asked = self.run is not None and self.run.take_pause()
        due = time.monotonic() - self._flushed_at > FLUSH_EVERY
        self.signal, *flags = self.trainer.runtime.ranks.all_max([self._signals.received, asked, due])
        self.stop_requested |= bool(self.signal or flags[0])
        if flags[1]:
            self._flush()

    def stepped(self, state: State, result: StepResult) -> None:
        self._pending.append((state.step, self.run.seconds if self.run else 0.0, result))

    @contextmanager
    def evaluation(self, examples: int) -> Iterator[Callable[[int], None]]:
        """Yields the callback to run before each of an evaluation's batches."""
        done = 0

        def before_batch(size: int) -> None:
            nonlocal done
            self.poll()
            if self.stop_requested:
                raise Interrupted
            self.progress.update(self.progress.done, f"evaluating {done / examples:.0%}")
            done += size

        with self._phase("evaluating"):
            self._time_left.evaluation_seconds = 0
            yield before_batch

    def evaluated(self, state: State) -> None:
        self._check_loss(state.step, "the validation loss", state.metrics["val_loss"])
        if self.run:
            self.run.append([{"step": state.step, "t": round(self.run.seconds, 3), **state.metrics}])
            self.run.set_status(val_loss=state.metrics["val_loss"])
        if not state.is_at_end(self.trainer.config.train):
            shown = "  ".join(
                f"{name} {units.number(value)}"
                for name, value in state.metrics.items()
                if value is not None and self._is_printed(name)
            )
            say(f"step {state.step:,}  {shown}{'  (best)' if state.is_best else ''}")

    def store_base_answers(self, answers: dict[str, str]) -> None:
        if self.run and answers and self.trainer.config.train.predictions is not False:
            write_base_answers(self.run.dir, answers)

    def store_predictions(self, state: State) -> None:
        """A request to stop skips them. They are then stored when the run resumes."""
        trainer, folder = self.trainer, self.run.dir if self.run else None

        def before_forward(*_: object) -> None:
            self.progress.update(self.progress.done, "storing predictions")
            if trainer.runtime.ranks.size == 1 and self._signals.received:
                raise Interrupted

        if self.stop_requested:
            return
        with self._phase("predicting"), suppress(Interrupted), ExitStack() as hooks:
            # Generation may call only a wrapped network. With a hook, a model could not use the compiled kernels.
            for module in () if trainer.task.generates else (trainer.model, *trainer.model.children()):
                if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    hooks.enter_context(module.register_forward_pre_hook(before_forward))
            store_predictions(trainer.task, trainer.model, trainer.runtime, folder, state.step)

    def save(self, state: State) -> None:
        if state == self._saved:
            return
        with self._phase("saving"):
            snapshot = Snapshot.take(self.trainer)
            if self.trainer.runtime.ranks.all_max([not snapshot.is_finite])[0]:
                raise Diverged.at(state.step, "the weights are no longer finite", self.trainer.config.optim.lr)
            if self.run:
                save_restore.save(self.run, self.trainer.config, state, self.assets, snapshot.write, snapshot.info)
                RunFolder(self.run.dir).store.prune(self.trainer.config.train.keep)
        self._saved = state

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        """Any work but training. Buffered metrics are written first, and the time is excluded from the throughput."""
        self._flush()
        self._set_status(phase=name)
        started = time.monotonic()
        try:
            yield
        finally:
            self._time_left.evaluation_seconds += 0 if name == "saving" else time.monotonic() - started
            self._set_status(phase="training")
            self._flushed_at = time.monotonic()

    def _flush(self) -> None:
        pending, self._pending = self._pending, []
        if not pending:
            return
        tensors = [tensor for _, _, result in pending for tensor in (result.loss, result.grad_norm)]
        values = iter(torch.stack(tensors).tolist())  # the only wait for the device
        seconds, self._flushed_at = time.monotonic() - self._flushed_at, time.monotonic()
        self._time_left.add_steps(len(pending), seconds)
        task, rows = self.trainer.task, []
        unit = "tokens" if task.tokens_per_example else "examples"
        throughput = (
            len(pending) * self.trainer.config.train.batch * (task.tokens_per_example or 1) / max(seconds, 1e-9)
        )
        try:
            for step, at, result in pending:
                row = {"step": step, "t": round(at, 3), "loss": _rounded(next(values)), "lr": result.lr}
                row |= {name: _rounded(value) for name, value in result.figures.items()}
                row |= {name: _rounded(float(value)) for name, value in result.extras.items()}
                norm = next(values)
                was_skipped = self.trainer.runtime.precision == "float16" and not math.isfinite(norm)
                rows.append(row if was_skipped else row | {"grad_norm": _rounded(norm)})
                self._check_loss(step, "the loss", row["loss"])
                if not math.isfinite(rows[-1].get("grad_norm", 0)):
                    raise Diverged.at(step, "the gradient is not finite", self.trainer.config.optim.lr)
        finally:
            rows[-1][f"{unit}_per_s"] = round(throughput, 1)
            if self.run:
                self.run.append(rows)
            loss = sum(row["loss"] for row in rows) / len(rows)
            name = next(iter(pending[-1][2].figures), "loss")  # a task's first figure says more than its loss
            shown = f"{name} {sum(row[name] for row in rows) / len(rows):.3f}"
            self.progress.update(int(rows[-1]["step"]), f"{shown}  {units.count(throughput)} {unit}/s")
            self._set_status(step=rows[-1]["step"], loss=loss, seconds_left=self.progress.seconds_left)
        self._say_time_once()

    def _say_time_once(self) -> None:
        if self._has_said_time or self._time_left.steps < TIMED_STEPS or self._time_left.seconds < TIMED_SECONDS:
            return
        self._has_said_time = True
        if (left := self.progress.seconds_left or 0) > WORTH_SAYING:
            say(f"time   about {units.duration(left)} more, with its evaluations")

    def _is_printed(self, name: str) -> bool:
        if name in COUNTS or name.startswith(BASELINE):
            return False
        return metric_named(name, self.trainer.task.declared_metrics).is_printed_each_time

    def _check_loss(self, step: int, what: str, loss: float) -> None:
        if not math.isfinite(loss) or loss > self.trainer.task.loss_ceiling:
            raise Diverged.at(step, f"{what} is {loss:.4g}", self.trainer.config.optim.lr)

    def _set_status(self, **fields: Any) -> None:
        if self.run:
            self.run.set_status(**fields)


def _rounded(value: float) -> float:
    """Rounded to float32's 7 significant digits."""
    return float(f"{value:.7g}")
