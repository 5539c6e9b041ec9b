"""The checkpoint store: numbered generations, and a file CURRENT that names one.

It handles files and hashes; its callers serialise the tensors. A save goes:

1. write CURRENT.next, which names the coming generation
2. write the generation under a hidden name, sync it, and rename it into view
3. rename CURRENT.next to CURRENT

A crash before the rename in step 2 leaves scraps, and one after it leaves a whole generation that CURRENT.next
names. `recover` clears the first and finishes the second. At no moment does CURRENT name anything unfinished.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

from trainkit.base import files, machine
from trainkit.base.console import say
from trainkit.base.errors import InputError, TrainkitError
from trainkit.runs.generation import Binding, Generation, seal

T = TypeVar("T")


class Store:
    def __init__(self, path: Path, binding: Binding | None = None) -> None:
        self.path, self.binding = path, binding
        self._pointer, self._next = path / "CURRENT", path / "CURRENT.next"

    # Reading. It takes no lock, so a generation may be pruned at any moment.

    def generations(self) -> list[Generation]:
        """All of them, oldest first, with those that a rollback set aside."""
        found = map(Generation.at, self.path.iterdir()) if self.path.is_dir() else []
        return sorted(generation for generation in found if generation)

    def current(self) -> Generation | None:
        """The generation that CURRENT names; None if there is none yet, or if the pointer is damaged."""
        return self._named_in(self._pointer)

    def pointer_is_damaged(self) -> bool:
        if self._pointer.exists():
            return self.current() is None
        return not self._next.exists() and bool(self.generations()) and not self._pointer.exists()

    def line(self) -> list[Generation]:
        """The current generation and its ancestors that are still kept, newest first."""
        existing = self.generations()
        tip = self.current() or (existing[-1] if existing else None)
        if tip is None:
            return []
        ancestors = tip.receipt().get("ancestors", tip.info().get("ancestors"))
        older = [other for other in reversed(existing) if other.sequence < tip.sequence and other.step <= tip.step]
        return [tip, *(other for other in older if not isinstance(ancestors, list) or other.name in ancestors)]

    def best(self) -> Generation | None:
        """The generation of the current line with the lowest score; of equals, the earliest."""
        scores = [(generation.info().get("score"), generation) for generation in self.line()]
        scored = [(score, generation) for score, generation in scores if isinstance(score, float)]
        return min(scored)[1] if scored else None

    def find(self, which: str | int) -> Generation:
        """Look up "current", "best", a step of the current line, or any generation by its name."""
        which, line = str(which), self.line()
        if not line:
            raise InputError(f"{self.path.parent.name} has no checkpoint yet.")
        if which == "current":
            if self.pointer_is_damaged():
                say(f"{self._pointer} is missing or damaged. Taking the newest generation, {line[0].name}.")
            return line[0]
        if which == "best":
            if best := self.best():
                return best
            raise InputError(
                f"{self.path.parent.name} has no best checkpoint: none was scored on a fixed validation set. "
                "Give current, or a step."
            )
        at_step = [generation for generation in line if which.isdecimal() and generation.step == int(which)]
        if found := at_step or [generation for generation in self.generations() if generation.name == which]:
            return found[0]
        steps = ", ".join(map(str, sorted({generation.step for generation in line})))
        aside = ", ".join(generation.name for generation in self.generations() if generation not in line)
        raise InputError(
            f"{self.path.parent.name} has no checkpoint {which}. Give current, best, or a kept step: {steps}."
            + (f" These were set aside, and go by name: {aside}." if aside else "")
        )

    def read(self, which: str | int, load: Callable[[Generation], T]) -> T:
        """Check a generation and `load` it. If a live run prunes it meanwhile, look again."""
        while True:
            generation = self.find(which)
            try:
                generation.check(self.binding)
                return load(generation)
            except Exception:  # each library has its own error for a file that has gone
                if generation.path.exists():
                    raise

    # Writing. The caller holds the run's lock.

    def save(
        self, step: int, write: Callable[[Path], None], info: dict[str, Any], dataset_revision: str, reviewed: int = 0
    ) -> Generation:
        """Make a new current generation from the files that `write` puts into the folder it is given."""
        if self.binding is None:
            raise AssertionError("a store that saves must know what its generations are bound to")
        files.make_folder(self.path)
        ancestors = [generation.name for generation in self.line()] if self.current() else []
        numbers = (path.name.partition("-")[0] for path in self.path.iterdir())  # the damaged ones count too
        sequence = max((int(number) for number in numbers if number.isdecimal()), default=0) + 1
        generation = Generation(sequence, step, self.path / f"{sequence:06}-step{step}")
        lineage = {
            "step": step,
            "parent": next(iter(ancestors), None),
            "ancestors": ancestors,
            "saved_at": machine.now(),
        }
        files.write_bytes(self._next, f"{generation.name}\n".encode())
        with files.replacing(generation.path) as folder:
            folder.mkdir()
            write(folder)
            seal(folder, lineage | info, self.binding, dataset_revision, reviewed)
        files.rename(self._next, self._pointer)
        return generation

    def prune(self, keep: int | Literal["all"], spares: Callable[[Generation], bool] = lambda _: False) -> None:
        """Keep the newest of the current line, and its best. What a rollback set aside is never touched."""
        if keep != "all" and (old := self.line()[keep:]):
            best = self.best()
            for generation in old:
                if generation != best and not spares(generation):
                    with suppress(OSError):  # a reader on Windows holds it open; the next save tries again
                        files.remove(generation.path)

    def move_to(self, generation: Generation) -> None:
        files.write_bytes(self._pointer, f"{generation.name}\n".encode())

    def recover(self) -> Generation | None:
        """After any crash or damage: make the newest undamaged checkpoint the current one. None if none was saved."""
        self.finish_interrupted_save()
        if checkpoint := self._newest_sound():
            self._fall_back_to(checkpoint)
        return checkpoint

    def finish_interrupted_save(self) -> None:
        files.remove_unfinished(self.path)
        if self._named_in(self._next):
            files.rename(self._next, self._pointer)
        self._next.unlink(missing_ok=True)

    def _newest_sound(self) -> Generation | None:
        """Where to resume: the first generation of the line that passes its checks. None if nothing was ever saved."""
        if self.pointer_is_damaged():
            say(f"{self._pointer} is missing or damaged. Looking for the newest sound generation.")
        line = self.line()
        for generation in line:
            if not (problems := generation.problems(self.binding)):
                return generation
            say(f"The checkpoint {generation.name} is damaged: {'; '.join(problems)}.")
        if line:
            raise TrainkitError(
                f"No checkpoint in {self.path} is sound. Restore one from a copy, "
                f"or train again with: trainkit run {self.path.parent / 'config.yaml'}"
            )
        return None

    def _fall_back_to(self, sound: Generation) -> None:
        """Make `_newest_sound` the current generation. The damaged ones after it are renamed, and not deleted."""
        damaged = [generation for generation in self.line() if generation.sequence > sound.sequence]
        if sound != self.current():
            self.move_to(sound)
        for generation in damaged:
            files.rename(generation.path, generation.path.with_suffix(".damaged"))
            say(f"Going back to {sound.name}. The damaged one is kept as {generation.name}.damaged.")

    def _named_in(self, pointer: Path) -> Generation | None:
        """A live run may move the pointer on, and prune what it named, between the two looks."""
        missed = None
        with suppress(FileNotFoundError):
            while (name := files.read_bytes(pointer).decode(errors="replace").strip()) != missed:
                if found := [generation for generation in self.generations() if generation.name == name]:
                    return found[0]
                missed = name
        return None
