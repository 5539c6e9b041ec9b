"""Writing a run. `trainkit run` and a user's own loop both go through `Run`."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from trainkit.base import files, machine
from trainkit.base.console import say
from trainkit.base.errors import InputError, explain
from trainkit.base.hashing import sha256_json
from trainkit.base.signals import StopSignals
from trainkit.config.changes import changes
from trainkit.config.yaml_text import dump_yaml
from trainkit.runs.code_changes import MAX_DIFF, CodeChanges, code_changes
from trainkit.runs.create import create_run
from trainkit.runs.folder import CONFIG, DIFF, MANIFEST, METRICS, STOP, RunFolder
from trainkit.runs.heartbeat import Heartbeat
from trainkit.runs.locate import PathLike, find_run, runs_root
from trainkit.runs.lock import locked
from trainkit.runs.manifest import Manifest
from trainkit.runs.metrics import Metric, checked_metrics, to_records
from trainkit.runs.metrics_log import MetricsWriter, Row, flat, plain
from trainkit.runs.predictions import check_same_items, set_aside_after, write_predictions
from trainkit.runs.trackers.tensorboard import Events

T = TypeVar("T")
END_STATES = ("completed", "paused", "failed", "cancelled")


class RunWriter:
    """An open run folder: its lock, manifest, metrics and heartbeat. Leaving the `with` block ends the run."""

    def __init__(self, path: Path) -> None:
        self.dir, self.run_id = path, path.name
        with ExitStack() as stack:
            stack.enter_context(locked(path))
            before = RunFolder(path)
            self.manifest = before.checked_manifest()
            files.remove_unfinished(path)
            for folder in path.iterdir():
                files.remove_abandoned(folder)
            self.metrics = MetricsWriter(path / METRICS)
            self._held = stack.pop_all()
        self._earlier_seconds = before.seconds
        self._began_at = time.monotonic()
        self._status = {"step": 0} | before.status
        self._attempt = self._held.enter_context(ExitStack())
        self._heartbeat = self._new_heartbeat()
        self._begun = self._ended = False
        self.events: Events | None = None

    @property
    def seconds(self) -> float:
        """Time spent, over all attempts."""
        return self._earlier_seconds + (time.monotonic() - self._began_at if self._begun else 0)

    def begin(self, config: dict[str, Any], entries: Manifest) -> None:
        """Start an attempt. Until this is called, closing the writer leaves the run as it was."""
        if self.manifest["state"] != "running" or self._status.get("phase") != "starting":
            (self.dir / STOP).unlink(missing_ok=True)  # it was meant for an earlier attempt
        self.set_status(phase="training", pausing=False)
        self._begun, self._began_at, self._heartbeat = True, time.monotonic(), self._new_heartbeat()
        self.hold(self._heartbeat)
        self.manifest.pop("error", None)
        self.manifest.pop("diverged", None)
        self.update_manifest({"state": "running", "finished_at": None, "config_sha256": sha256_json(config), **entries})
        self.write_config(config)

    def write_config(self, config: dict[str, Any]) -> None:
        files.write_bytes(self.dir / CONFIG, dump_yaml(config).encode())

    def hold(self, helper: AbstractContextManager[T]) -> T:
        """Keep `helper` open for as long as the attempt is. It closes after the manifest has recorded the end."""
        return self._attempt.enter_context(helper)

    def append(self, rows: list[Row]) -> None:
        self.metrics.append(rows)
        if self.events:
            self.events.add(rows)

    def set_status(self, **fields: Any) -> None:
        """Change what status.json says at the next heartbeat: `phase`, `step`, `total_steps` or any other field.

        A value that is a function is called at every heartbeat.
        """
        self._status.update(fields)

    def take_pause(self) -> bool:
        """Whether a pause was requested. Once this returns True the pause cannot be cancelled, as status.json shows."""
        if not self._status.get("pausing") and not self._ended and (self.dir / STOP).exists():
            self.set_status(pausing=True)
            self.write_status()
            try:
                (self.dir / STOP).unlink()  # races with a cancel: only one unlink succeeds
            except FileNotFoundError:
                self.set_status(pausing=False)
                self.write_status()
        return bool(self._status.get("pausing"))

    def write_manifest(self, **extra: Any) -> None:
        """Add `extra` to the manifest. It is on the disk when this returns."""
        self.update_manifest(plain(extra))

    def update_manifest(self, entries: Manifest) -> None:
        self.manifest.update(entries)
        files.write_json(self.dir / MANIFEST, self.manifest)

    def finish(self, state: str = "completed", **extra: Any) -> None:
        """Record how the run ended, with `extra` in the manifest, and release the folder's lock."""
        if state not in END_STATES:
            raise InputError(f"A run cannot end as {state!r}. Use one of: {', '.join(END_STATES)}.")
        if self._ended:
            return
        self._ended = True
        with self._held:
            self.end_attempt(state, **extra)

    def end_attempt(self, state: str, **extra: Any) -> None:
        """Record how the attempt ended, but keep the lock, so that `begin` can start another."""
        with self._attempt:
            self._earlier_seconds, self._begun = self.seconds, False
            self.set_status(phase=state, seconds_left=None, pausing=False)
            peak = max(
                self.manifest["peak_memory_bytes"], extra.pop("peak_memory_bytes", machine.peak_process_memory())
            )
            self.metrics.sync()
            ending = {"finished_at": machine.now(), "wall_seconds": round(self.seconds, 3), "peak_memory_bytes": peak}
            self.write_manifest(state=state, **ending | extra)
            self.write_status()  # before a mirror's last upload
            (self.dir / STOP).unlink(missing_ok=True)

    def write_status(self) -> None:
        self._heartbeat.beat()

    def reread(self) -> None:
        """Reload the manifest and status after other code changed them under this writer's lock."""
        run = RunFolder(self.dir)
        self.manifest = run.checked_manifest()
        self._status.update({name: value for name, value in run.status.items() if name != "mirror"})

    def _new_heartbeat(self) -> Heartbeat:
        return Heartbeat(self.dir, self._status, lambda: self.seconds)

    def fail(self, cause: str, state: str = "failed", **extra: Any) -> None:
        with suppress(OSError):  # on a full disk, the first error is the one to show
            self.finish(state, error=cause, **extra)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self._ended or not self._begun:
            self._held.close()
        elif error is None or (isinstance(error, SystemExit) and not error.code):
            self.finish(self._state_at_exit())
        else:
            self.fail(explain(error), "cancelled" if isinstance(error, KeyboardInterrupt) else "failed")

    def _state_at_exit(self) -> str:
        return "completed"


class Run(RunWriter):
    """A run folder for a training loop of your own. `resume_id` (a folder, an id, a name or a prefix) reopens one.

    `metrics` says of the names that it logs whether higher is better, so that `compare` can rank by them.
    """

    def __init__(
        self,
        name: str,
        config: Mapping[str, Any],
        root: PathLike = "experiments/runs",
        seed: int = 0,
        resume_id: str | None = None,
        metrics: Sequence[Metric] = (),
    ) -> None:
        declared = to_records(checked_metrics(metrics, "metrics"))
        root = runs_root(None if root == "experiments/runs" else root)  # TRAINKIT_RUNS overrides the default
        self.config = dict(config)
        if resume_id is None:
            path = create_run(root, name, seed, plain(config), {}, {})
        elif (earlier := find_run(resume_id, root)).kind != "script":
            raise InputError(f"{earlier.id} was made by trainkit itself. Continue it with `trainkit resume`.")
        else:
            path = earlier.path
        super().__init__(path)
        self._signals: StopSignals | None = None
        self._is_new = resume_id is None
        self._stop_seen = False
        self._logged = bool(self.metrics.path.stat().st_size)
        self._last_step = math.inf  # unknown until this attempt logs: after a kill, status.json is behind
        with ExitStack() as on_error:
            on_error.push(self)
            entries = self._changed_config(plain(config))
            if declared:
                entries["declared_metrics"] = declared
            self.begin(plain(config), entries)
            on_error.pop_all()

    def log(self, **values: Any) -> None:
        """Append a row of metrics. By default, `step` is one more than the last.

        Going back to an earlier step supersedes the rows and predictions beyond it.
        """
        self._require_open()
        if "rewind" in values:
            raise InputError("`rewind` marks a resume in metrics.jsonl. Give this metric another name.")
        step = values.pop("step", None)
        step = self._status["step"] + self._logged if step is None else int(step)
        values = {name: plain(value) for name, value in values.items() if value is not None}
        if self._is_new and not self._logged:
            self._record_later_imports()
        if step < self._last_step:
            set_aside_after(self.dir, step)
        self.metrics.append([{"step": step, "t": round(self.seconds, 3), **values}])
        followed = {"loss", *(record["name"] for record in self.manifest.get("declared_metrics", []))}
        headline = {name: value for name, value in flat(values).items() if name in followed or name.startswith("val_")}
        self.set_status(step=step, **headline)
        self._logged, self._last_step = True, step

    def log_predictions(self, items: Sequence[Any], outputs: Sequence[Any], step: int | None = None) -> None:
        """Record the model's output on fixed validation items, for the dashboard. Default `step`: the last logged.

        An item is its reference text, or a dict with any of `reference`, `prompt`, `image`, `audio`, `group` and fields
        of your own. An output is text, or a dict with `text`, `label`, `confidence`, `image` or `audio`.
        """
        self._require_open()
        if isinstance(items, str) or isinstance(outputs, str) or len(items) != len(outputs):
            raise InputError("log_predictions takes a list of items, and a list with one output for each.")
        records = [item if isinstance(item, Mapping) else {"reference": item} for item in items]
        check_same_items(self.dir, records)
        write_predictions(self.dir, self._status["step"] if step is None else int(step), lambda: records, outputs)

    @property
    def stop_requested(self) -> bool:
        """Whether `trainkit pause` or a signal has asked the loop to save and exit.

        Signals are caught only once this has been read, so a loop that never reads it keeps its usual Ctrl-C.
        """
        if self._signals is None and not self._ended:
            self._signals = self.hold(StopSignals())
        self._stop_seen |= bool(self._signals and self._signals.received) or self.take_pause()
        return self._stop_seen

    def _record_later_imports(self) -> None:
        """A script may import its model after it has opened the run."""
        known = self.manifest["code_modules"]
        later = code_changes(self.manifest["code_commit"], known_modules=known)
        if not later.modules:
            return
        path = self.dir / DIFF
        diff = (path.read_bytes() if path.exists() else b"") + later.diff
        if later.diff:
            files.write_bytes(path, diff[:MAX_DIFF])
        self.update_manifest(CodeChanges(diff, known | later.modules).manifest_entries())

    def _changed_config(self, config: dict[str, Any]) -> Manifest:
        """If the run is reopened with another config, the manifest's entry that keeps them all."""
        if self.manifest["config_sha256"] == sha256_json(config):
            return {}
        for key, (old, new) in changes(before := RunFolder(self.dir).config, config).items():
            say(f"change {key}: {old} -> {new}")
        earlier = self.manifest.get("configs", [{"first_step": 0, "config": before}])
        return {"configs": [*earlier, {"first_step": self._status["step"], "config": config}]}

    def _require_open(self) -> None:
        if self._ended:
            raise InputError(f"{self.run_id} has finished. Reopen it with resume_id to log more.")

    def _state_at_exit(self) -> str:
        return "paused" if self._stop_seen else "completed"
