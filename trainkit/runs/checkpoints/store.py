"""The checkpoint store: numbered checkpoints, and a file CURRENT that names one.

It handles files and hashes; its callers serialise the tensors. A save goes:

1. write CURRENT.next, which names the new checkpoint
2. write the checkpoint under a hidden name, sync it, and rename it into view
3. rename CURRENT.next to CURRENT

A crash before the rename in step 2 leaves scratch files, which `recover` deletes. A crash after it leaves a complete
checkpoint named by CURRENT.next, and `recover` finishes that save. CURRENT never names an incomplete checkpoint.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

from trainkit.base import files, machine
from trainkit.base.console import say
from trainkit.base.errors import InputError, TrainkitError
from trainkit.runs.checkpoints.checkpoint import Binding, Checkpoint, seal
from trainkit.runs.metrics import LOSS, Metric, metric_named

T = TypeVar("T")


class Store:
    def __init__(self, path: Path, binding: Binding | None = None, metrics: Sequence[Metric] = ()) -> None:
        self.path = path
        self.binding = binding
        self._metrics = metrics
        self._pointer = path / "CURRENT"
        self._next = path / "CURRENT.next"

    # Reading. It takes no lock, so a checkpoint may be pruned at any moment.

    def checkpoints(self) -> list[Checkpoint]:
        """All checkpoints, oldest first, including those that a rollback undid."""
        found = map(Checkpoint.at, self.path.iterdir()) if self.path.is_dir() else []
        return sorted(checkpoint for checkpoint in found if checkpoint)

    def current(self) -> Checkpoint | None:
        """The checkpoint that CURRENT names; None if there is none yet, or if the pointer is damaged."""
        return self._named_in(self._pointer)

    def pointer_is_damaged(self) -> bool:
        if self._pointer.exists():
            return self.current() is None
        return not self._next.exists() and bool(self.checkpoints()) and not self._pointer.exists()

    def lineage(self) -> list[Checkpoint]:
        """The current checkpoint and its ancestors that are still kept, newest first."""
        existing = self.checkpoints()
        tip = self.current() or (existing[-1] if existing else None)
        if tip is None:
            return []
        ancestors = tip.receipt().get("ancestors", tip.info().get("ancestors"))
        older = [other for other in reversed(existing) if other.sequence < tip.sequence and other.step <= tip.step]
        return [tip, *(other for other in older if not isinstance(ancestors, list) or other.name in ancestors)]

    def best(self) -> Checkpoint | None:
        """The checkpoint in the current lineage with the best train.metric. The earliest wins a tie."""
        scored = []
        for checkpoint in self.lineage():
            info = checkpoint.info()
            if isinstance(score := info.get("score"), float):
                criterion = metric_named(_train_config(info).get("metric", LOSS.name), self._metrics)
                scored.append((criterion.sign * score, checkpoint))
        return min(scored)[1] if scored else None

    def best_if_default(self) -> Checkpoint | None:
        """The best checkpoint, if commands use it in place of the current one."""
        lineage = self.lineage()
        prefers_best = lineage and _train_config(lineage[0].info()).get("default_checkpoint") == "best"
        return self.best() if prefers_best else None

    def default(self) -> Checkpoint | None:
        """The one that commands use."""
        return self.best_if_default() or self.current()

    def find(self, which: str | int) -> Checkpoint:
        """Look up "default", "current", "best", a step of the current lineage, or any checkpoint by its name."""
        which = str(which)
        lineage = self.lineage()
        if not lineage:
            raise InputError(f"{self.path.parent.name} has no checkpoint yet.")
        if which == "default":
            return self.best_if_default() or self.find("current")
        if which == "current":
            if self.pointer_is_damaged():
                say(f"{self._pointer} is missing or damaged. Using the newest checkpoint, {lineage[0].name}.")
            return lineage[0]
        if which == "best":
            if best := self.best():
                return best
            raise InputError(
                f"{self.path.parent.name} has no best checkpoint: none was evaluated on a fixed validation set. "
                "Give current, or a step."
            )
        at_step = [checkpoint for checkpoint in lineage if which.isdecimal() and checkpoint.step == int(which)]
        if found := at_step or [checkpoint for checkpoint in self.checkpoints() if checkpoint.name == which]:
            return found[0]
        steps = ", ".join(map(str, sorted({checkpoint.step for checkpoint in lineage})))
        undone = ", ".join(checkpoint.name for checkpoint in self.checkpoints() if checkpoint not in lineage)
        raise InputError(
            f"{self.path.parent.name} has no checkpoint {which}. Give current, best, or a kept step: {steps}."
            + (f" A rollback set these aside; give them by name: {undone}." if undone else "")
        )

    def read(self, which: str | int, load: Callable[[Checkpoint], T]) -> T:
        """Check a checkpoint and `load` it. If a live run prunes it meanwhile, look again."""
        while True:
            checkpoint = self.find(which)
            try:
                checkpoint.check(self.binding)
                return load(checkpoint)
            except Exception:  # each library has its own error for a file that has gone
                if checkpoint.path.exists():
                    raise

    # Writing. The caller holds the run's lock.

    def save(
        self, step: int, write: Callable[[Path], None], info: dict[str, Any], dataset_revision: str, reviewed: int = 0
    ) -> Checkpoint:
        """Make a new current checkpoint from the files that `write` puts into the folder it is given."""
        if self.binding is None:
            raise AssertionError("a store that saves must know the binding of its checkpoints")
        files.make_folder(self.path)
        ancestors = [checkpoint.name for checkpoint in self.lineage()] if self.current() else []
        numbers = (path.name.partition("-")[0] for path in self.path.iterdir())  # the damaged ones count too
        sequence = max((int(number) for number in numbers if number.isdecimal()), default=0) + 1
        checkpoint = Checkpoint(sequence, step, self.path / f"{sequence:06}-step{step}")
        lineage = {
            "step": step,
            "parent": next(iter(ancestors), None),
            "ancestors": ancestors,
            "saved_at": machine.now(),
        }
        files.write_bytes(self._next, f"{checkpoint.name}\n".encode())
        with files.replacing(checkpoint.path) as folder:
            folder.mkdir()
            write(folder)
            seal(folder, lineage | info, self.binding, dataset_revision, reviewed)
        files.rename(self._next, self._pointer)
        return checkpoint

    def prune(self, keep: int | Literal["all"], spares: Callable[[Checkpoint], bool] = lambda _: False) -> None:
        """Keep the newest `keep` checkpoints of the lineage, and its best. Those that a rollback undid always stay."""
        if keep != "all" and (old := self.lineage()[keep:]):
            best = self.best()
            for checkpoint in old:
                if checkpoint != best and not spares(checkpoint):
                    with suppress(OSError):  # a reader on Windows holds it open; the next save tries again
                        files.remove(checkpoint.path)

    def move_to(self, checkpoint: Checkpoint) -> None:
        files.write_bytes(self._pointer, f"{checkpoint.name}\n".encode())

    def recover(self) -> Checkpoint | None:
        """After any crash or damage: make the newest undamaged checkpoint the current one. None if none was saved."""
        self.finish_interrupted_save()
        if checkpoint := self._newest_intact():
            self._fall_back_to(checkpoint)
        return checkpoint

    def finish_interrupted_save(self) -> None:
        files.remove_unfinished(self.path)
        if self._named_in(self._next):
            files.rename(self._next, self._pointer)
        self._next.unlink(missing_ok=True)

    def _newest_intact(self) -> Checkpoint | None:
        """Where to resume: the newest checkpoint of the lineage that is intact. None if nothing was ever saved."""
        if self.pointer_is_damaged():
            say(f"{self._pointer} is missing or damaged. Looking for the newest intact checkpoint.")
        lineage = self.lineage()
        for checkpoint in lineage:
            if not (problems := checkpoint.problems(self.binding)):
                return checkpoint
            say(f"The checkpoint {checkpoint.name} is damaged: {'; '.join(problems)}.")
        if lineage:
            raise TrainkitError(
                f"No checkpoint in {self.path} is intact. Restore one from a copy, "
                f"or train again with: trainkit run {self.path.parent / 'config.yaml'}"
            )
        return None

    def _fall_back_to(self, intact: Checkpoint) -> None:
        """Make `intact` the current checkpoint. The damaged ones after it are renamed, not deleted."""
        damaged = [checkpoint for checkpoint in self.lineage() if checkpoint.sequence > intact.sequence]
        if intact != self.current():
            self.move_to(intact)
        for checkpoint in damaged:
            files.rename(checkpoint.path, checkpoint.path.with_suffix(".damaged"))
            say(f"Going back to {intact.name}. The damaged one is kept as {checkpoint.name}.damaged.")

    def _named_in(self, pointer: Path) -> Checkpoint | None:
        """A live run may advance the pointer and prune its checkpoint between our two reads, so retry on a change."""
        missed = None
        with suppress(FileNotFoundError):
            while (name := files.read_bytes(pointer).decode(errors="replace").strip()) != missed:
                if found := [checkpoint for checkpoint in self.checkpoints() if checkpoint.name == name]:
                    return found[0]
                missed = name
        return None


def _train_config(info: dict[str, Any]) -> dict[str, Any]:
    return dict(info.get("config", {}).get("train", {}))
