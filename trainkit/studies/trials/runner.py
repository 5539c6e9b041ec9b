"""What a sweep asks of the place where its trials run."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from trainkit.base import console
from trainkit.studies.trials.finder import Finder
from trainkit.studies.trials.trial import Trial

if TYPE_CHECKING:
    from trainkit.experiment.build import Experiment


class Job(Protocol):
    """A trial that has been launched."""

    trial: Trial

    def ask_to_pause(self) -> None: ...

    def has_ended(self) -> bool: ...

    def collect(self) -> bool:
        """Give the trial its run as it now is, or its error. Returns whether to launch it again."""


class Runner(ABC):
    running_word = "running"  # for the launched trials, in the progress line

    def __init__(self, root: Path) -> None:
        self.root = root
        self.finder = Finder(root)
        self._printed: set[str] = set()

    def say_once(self, message: str) -> None:
        with console.once_each(self._printed):
            console.say(message)

    @abstractmethod
    def check(self, experiment: "Experiment") -> bool:
        """Refuse a trial that cannot run here. Returns whether it takes whichever GPU it is given."""

    @abstractmethod
    def prepare(self, trials: list[Trial]) -> int:
        """Called before these trials are launched. Returns how many may be launched at a time."""

    @abstractmethod
    def launch(self, trial: Trial, on_new_run: Callable[[list[Trial]], None]) -> Job:
        """`on_new_run` is called once a trial that had no run has one."""

    @abstractmethod
    def look_around(self) -> int:
        """Called every second or so while trials run. Returns how many may now be launched at a time."""


def cause_in(printed: str) -> str:
    """Why a trial's process failed, from what it printed. A bug's traceback is shown."""
    if "Traceback" in printed:
        console.say(printed[printed.index("Traceback") :])
    return printed.splitlines()[-1]
