"""Polling the runs under a folder. Files that have not changed are not read again."""

import math
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainkit.base.files import UNFINISHED, stamp_of
from trainkit.base.hashing import sha256_json
from trainkit.dashboard.log import Log
from trainkit.dashboard.tail import is_number
from trainkit.runs import sweeps
from trainkit.runs.folder import MANIFEST, METRICS, SILENCE, STATUS, STOP, RunFolder
from trainkit.runs.metrics import LOSS, headline_metric, metric_named

FOREIGN_LOG = "log.csv"
_RUN_MARKER_FILES = (MANIFEST, FOREIGN_LOG, STATUS, "samples.json", "heard/clips.json")
_WRITTEN_IN_PLACE = (METRICS, FOREIGN_LOG, STATUS, "samples.json", "heard", "predictions")
_END_PHASES = {  # what other scripts call the phases in which nothing runs
    "completed": ("done", "finished", "complete", "completed"),
    "paused": ("paused", "stopped"),
    "failed": ("failed", "error", "crashed"),
    "cancelled": ("cancelled", "canceled"),
}
READ_BUDGET = 0.15  # seconds per poll for reading new logs to find their best loss
IDLE_RUNS_PER_POLL = 300  # with more runs than this, idle ones are polled in turn, so a resume shows later
MTIME_RESOLUTION = 2.0  # seconds; a file this fresh may change again and keep its mtime
MAX_CELLS = 30_000_000  # values held in memory over all runs; the logs opened longest ago are evicted first


class WatchedRun:
    """One run. Hold `lock` to use its log."""

    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, threading.RLock()
        self.summary: dict[str, Any] = {}  # empty if the folder is not a run
        self.folder = RunFolder(path)
        self.opened_at = 0.0
        self.best_is_stale = True
        self._log: Log | None = None
        self._stamp: list[Any] = []
        self._best_losses: dict[str, float] = {}
        self._first_seen: tuple[float, float] | None = None  # the time and the step, while it runs
        self.is_idle = False

    @property
    def is_own(self) -> bool:
        """Whether trainkit wrote it. manifest.json is a common name."""
        return "run_id" in self.folder.manifest or (self.path / METRICS).exists()

    @property
    def cells(self) -> int:
        return self._log.size if self._log else 0

    def poll(self) -> None:
        """trainkit renames a file into a run whenever it reopens it, so polling an idle run costs a single `stat`."""
        if self.is_idle and stamp_of(self.path) == self._stamp[0]:
            return
        stamp = [stamp_of(self.path), *(stamp_of(f"{self.path}/{name}") for name in _WRITTEN_IN_PLACE)]
        changed_at = max((part[0] for part in stamp if part), default=0) / 1e9
        is_settled = time.time() - changed_at > MTIME_RESOLUTION
        if stamp == self._stamp and self.summary.get("state") != "running" and time.time() - changed_at > SILENCE:
            return
        self.best_is_stale |= stamp != self._stamp
        self._stamp, self.folder = stamp, RunFolder(self.path)
        try:
            is_run = any((self.path / name).exists() for name in _RUN_MARKER_FILES)
            self.summary = self._summarise(changed_at) if is_run else {}
            self.is_idle = is_run and is_settled and self.is_own and self.summary["state"] != "running"
        except OSError:  # not ours to read
            self.summary = {}

    def log(self) -> Log:
        """The log, read to the end of its file."""
        self.opened_at = time.monotonic()
        return self._read(math.inf)

    def find_best(self, deadline: float) -> None:
        if self.lock.acquire(blocking=False):  # a chart may be reading a long log
            try:
                self._read(deadline)
                if not self.best_is_stale and not self.opened_at and self.summary["state"] != "running":
                    self._log = None
            finally:
                self.lock.release()

    def forget_log(self) -> None:
        self._log = None

    def _read(self, deadline: float) -> Log:
        path = self.path / (METRICS if (self.path / METRICS).exists() else FOREIGN_LOG)
        log = self._log = self._log if self._log and self._log.tail.path == path else Log(path)
        if log.catch_up(deadline):
            self._best_losses, self.best_is_stale = log.best_losses(), False
            logged = {"step": _number(float(log.steps[-1]))} if len(log.steps) and not self._status_step() else {}
            self.summary = self.summary | logged | self._best_fields()
        return log

    def _summarise(self, changed_at: float) -> dict[str, Any]:
        status, manifest = self.folder.status, self.folder.manifest
        phase = status["phase"] if isinstance(status.get("phase"), str) else None
        state = self._own_state() if self.is_own else _foreign_state(phase, time.time() - changed_at < SILENCE)
        step = self._status_step() or self.summary.get("step") or _number(status.get("step"))
        total, pause_taken = _number(status.get("total_steps")), state == "running" and status.get("pausing") is True
        pause_requested = pause_taken or (self.path / STOP).exists()
        tags = self.config().get("tags") if manifest.get("attempts") else None
        return {
            "name": self.path.name,
            "kind": self.folder.kind if self.is_own else "foreign",
            "state": state,
            "phase": state if phase is None or (self.is_own and state != "running") else phase,
            "updated_at": changed_at,
            "step": step,
            "total_steps": total,
            "seconds_left": self._seconds_left(state, changed_at, step, total),
            "tags": list(map(str, tags)) if isinstance(tags, list) else [],
            "pause_requested": pause_requested,
            "pause_taken": pause_taken,
            "version": sha256_json([self._stamp, state, pause_requested])[:16],
            **self._best_fields(),
            **self._figures(),
            **self._sweeps(state),
        }

    def _figures(self) -> dict[str, Any]:
        """Of the checkpoint that commands use: the metric that chose it, its headline metric, and the loss.

        None for a script's run.
        """
        if not self.folder.manifest.get("attempts"):
            return {"figures": None, "shares": [], "best_step": None, "warnings": 0}
        values = self.folder.figures
        declared = self.folder.declared_metrics
        chosen = self.config().get("train", {}).get("metric")
        names = ["" if chosen == LOSS.name else chosen, headline_metric(values, declared).name, LOSS.name]
        figures = {name: values[name] for name in names if is_number(values.get(name))}
        return {
            "figures": figures or None,
            "shares": [name for name in figures if metric_named(name, declared).is_share],
            "best_step": self.folder.best_figures.get("val_step"),
            "warnings": len(self.folder.scores.get("warnings", [])),
        }

    def _sweeps(self, state: str) -> dict[str, Any]:
        found = sweeps.memberships(self.path)
        entries = [{"id": name, "title": own.title, "is_search": own.is_search} for name, own in found.items()]
        return {"sweeps": entries, "is_dropped": state == "paused" and bool(sweeps.dropped_by_search(self.path))}

    def config(self) -> dict[str, Any]:
        with suppress(Exception):  # whatever is wrong with the file, the run's curves are still worth showing
            return dict(self.folder.config)
        return {}

    def _own_state(self) -> str:
        try:
            return self.folder.state
        except (TypeError, ValueError):
            return "damaged"

    def _status_step(self) -> float | None:
        return _number(self.folder.status.get("step"))

    def _best_fields(self) -> dict[str, Any]:
        metric, loss = next(iter(self._best_losses.items()), (None, None))
        return {"best_metric": metric, "best_loss": loss, "best_losses": self._best_losses}

    def _seconds_left(self, state: str, now: float, step: float | None, total: float | None) -> float | None:
        """The trainer's own estimate, or one from the pace seen so far."""
        if state != "running" or step is None or total is None:
            self._first_seen = None
            return None
        if self._first_seen is None or step < self._first_seen[1]:
            self._first_seen = (now, step)
        then, first = self._first_seen
        paced = (now - then) * max(0, total - step) / (step - first) if step > first else None
        return _number(self.folder.status.get("seconds_left")) or _number(paced)


class RunsWatcher:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._runs: dict[str, WatchedRun] = {}
        self._lock = threading.Lock()
        self._polls = 0
        self._listed: tuple[int, int] | None = None

    def summaries(self) -> list[dict[str, Any]]:
        """The running ones first, then the most recently changed."""
        with self._lock:
            self._list()
            self._polls += 1
            for number, run in enumerate(self._runs.values()):
                if not run.is_idle or (number + self._polls) % (1 + len(self._runs) // IDLE_RUNS_PER_POLL) == 0:
                    run.poll()
            runs = sorted((run for run in self._runs.values() if run.summary), key=_place_in_list)
            deadline = time.monotonic() + READ_BUDGET
            for run in runs:
                if run.best_is_stale and time.monotonic() < deadline:
                    run.find_best(deadline)
            return [run.summary for run in runs]

    def find(self, name: str) -> WatchedRun | None:
        """Only a name that the folder lists is ever made into a path."""
        with self._lock:
            if name not in self._runs:
                self._list()
            if (run := self._runs.get(name)) is None:
                return None
            run.poll()
            self._trim(run)
            return run if run.summary else None

    def _list(self) -> None:
        stamp = stamp_of(self.root)
        if stamp and stamp == self._listed:
            return
        self._listed = stamp if stamp and time.time() - stamp[0] / 1e9 > MTIME_RESOLUTION else None
        try:
            with os.scandir(self.root) as entries:
                names = [entry.name for entry in entries if not entry.name.startswith(UNFINISHED) and entry.is_dir()]
        except OSError:
            names = []
        self._runs = {name: self._runs.get(name) or WatchedRun(self.root / name) for name in names}

    def _trim(self, wanted: WatchedRun) -> None:
        held = 0
        for run in sorted((run for run in self._runs.values() if run.opened_at), key=lambda run: -run.opened_at):
            if run is not wanted and run.lock.acquire(blocking=False):
                held += run.cells
                if held > MAX_CELLS:
                    run.forget_log()
                run.lock.release()


def _place_in_list(run: WatchedRun) -> tuple[bool, float, str]:
    """Running ones go by name, or they would change places at every heartbeat."""
    is_running = run.summary["state"] == "running"
    return not is_running, 0 if is_running else -run.summary["updated_at"], run.summary["name"]


def _foreign_state(phase: str | None, is_fresh: bool) -> str:
    """Another script holds no lock, so the only sign that it is alive is how recently it wrote."""
    ended = next((state for state, words in _END_PHASES.items() if phase and phase.lower() in words), None)
    return ended or ("running" if is_fresh else "interrupted" if phase else "idle")


def _number(value: Any) -> float | None:
    return (int(value) if value == int(value) else float(value)) if is_number(value) else None
