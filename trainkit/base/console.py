"""Notes and progress, on stderr: a bar on a terminal, plain lines elsewhere."""

import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from trainkit.base import units
from trainkit.base.credentials import masked_urls

if TYPE_CHECKING:
    import rich.progress

T = TypeVar("T")

BAR_DELAY = 0.3  # seconds; work that ends sooner shows no bar
LINE_EVERY = 5.0  # seconds between plain lines, at first; the gap grows with the time spent
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class Transcript:
    """A copy of the printed messages. It is buffered in memory until there is a run folder to write it to."""

    def __init__(self) -> None:
        self._waiting: list[str] = []
        self._path: Path | None = None

    def attach(self, path: Path) -> None:
        self._path = path
        self._flush()

    def add(self, line: str) -> None:
        self._waiting.append(masked_urls(line) + "\n")
        self._flush()

    def _flush(self) -> None:
        if self._path:
            # A log that cannot be written must not end a run.
            with suppress(OSError), self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(self._waiting)
                self._waiting.clear()


_transcripts: list[Transcript] = []
_muted = False
_already_printed: set[str] | None = None


@contextmanager
def transcript() -> Iterator[Transcript]:
    _transcripts.append(Transcript())
    try:
        yield _transcripts[-1]
    finally:
        _transcripts.pop()


@contextmanager
def unrecorded() -> Iterator[None]:
    """Within the block, messages are shown and are not put in any run's log."""
    paused = _transcripts.copy()
    _transcripts.clear()
    try:
        yield
    finally:
        _transcripts[:] = paused


@contextmanager
def silenced() -> Iterator[None]:
    """Within the block, messages are neither shown nor recorded."""
    global _muted
    was_muted = _muted
    _muted = True
    try:
        with unrecorded():
            yield
    finally:
        _muted = was_muted


def mute() -> None:
    """Silence this process: with several ranks, only rank 0 prints."""
    global _muted
    _muted = True


@contextmanager
def once_each(printed: set[str] | None = None) -> Iterator[None]:
    """Within the block, each distinct message is printed only once. Several blocks may share their `printed`."""
    global _already_printed
    _already_printed = set() if printed is None else printed
    try:
        yield
    finally:
        _already_printed = None


def escape_controls(text: str, keep: str = "") -> str:
    """Users' text for a terminal, with escape sequences, line breaks and direction overrides escaped."""
    return _CONTROLS.sub(lambda found: found[0] if found[0] in keep else repr(found[0])[1:-1], text)


def printable(text: object) -> str:
    """Text from another machine, escaped and cut to 1,000 characters."""
    return escape_controls(str(text)[:1000])


def join_names(names: Sequence[str], most: int) -> str:
    """The first `most` user-supplied names, escaped, for use in a message."""
    return escape_controls(", ".join([*names[:most], "..."] if len(names) > most else names))


def command_line(*words: str) -> str:
    """Quoted for this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def record(message: str) -> None:
    """Put a line in the run's log without showing it."""
    for copy in _transcripts:
        copy.add(message)


def say(message: str) -> None:
    message = escape_controls(message, keep="\n")
    if _already_printed is not None:
        if message in _already_printed:
            return
        _already_printed.add(message)
    record(message)
    show(message)


def show(message: str) -> None:
    """Print a line without putting it in the run's log."""
    if not _muted:
        with suppress(OSError):  # the terminal may have hung up
            print(escape_controls(message, keep="\n"), file=sys.stderr, flush=True)


class Progress:
    """Progress through `total` units of work, with the time left. Use it in a `with` block."""

    def __init__(self, label: str, total: int | None, done: int = 0, unit: Callable[[int], str] = "{:,}".format):
        self.label, self.total, self.done, self._unit = label, total, done, unit
        self.estimate: Callable[[int], float | None] | None = None  # of the seconds left, if the pace is uneven
        self._first, self._started = done, time.monotonic()
        self._next_line = LINE_EVERY
        self._on_terminal = not _muted and sys.stderr.isatty()
        self._bar: rich.progress.Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            with suppress(OSError):
                self._bar.stop()

    @property
    def seconds_left(self) -> float | None:
        if self.estimate:
            return self.estimate(self.done)
        if self.total is None or self.done <= self._first:
            return None
        return (time.monotonic() - self._started) * max(0, self.total - self.done) / (self.done - self._first)

    def advance(self, amount: int) -> None:
        self.update(self.done + amount)

    def over(self, items: Iterable[T]) -> Iterator[T]:
        """The items, each of which counts as one unit."""
        for item in items:
            yield item
            self.advance(1)

    def update(self, done: int, detail: str = "") -> None:
        self.done = done
        elapsed = time.monotonic() - self._started
        if self._on_terminal and elapsed > BAR_DELAY:
            self._draw(self._describe(detail))
        if elapsed > self._next_line:
            self._next_line = elapsed + min(max(LINE_EVERY, elapsed / 10), 300)
            (record if self._on_terminal else say)(f"{self.label} {self._describe(detail)}")

    def _describe(self, detail: str) -> str:
        amount = self._unit(self.done) + (f"/{self._unit(self.total)}" if self.total else "")
        left = "" if self.seconds_left is None else f"{units.duration(self.seconds_left)} left"
        return "  ".join(part for part in (amount, detail, left) if part)

    def _draw(self, text: str) -> None:
        if self._bar is None:
            import rich.console
            import rich.progress

            self._bar = rich.progress.Progress(
                rich.progress.TextColumn("{task.description}", style="bold", markup=False),
                rich.progress.BarColumn(bar_width=None),
                rich.progress.TextColumn("{task.fields[text]}", markup=False),
                console=rich.console.Console(stderr=True, soft_wrap=True),
                refresh_per_second=3,
                transient=True,
                redirect_stdout=False,
            )
            self._bar.add_task(self.label, total=self.total, text=text)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=self.done, text=text)
