"""One job on a coordinator: opening, starting and stopping it.

The coordinator holds the run's lock whether the job is running or stopped, and is its only writer. A thread that
changes the job holds `HostedJob.lock`, as those in submissions.py, closing.py, watcher.py and site_routes.py do.
"""

import math
import threading
import time
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from trainkit.base import console
from trainkit.base.errors import explain
from trainkit.config.changes import overridden
from trainkit.config.load import Overrides, load_config
from trainkit.federated.coordinator.job_info import job_info
from trainkit.federated.coordinator.turn_scheduler import TurnScheduler
from trainkit.federated.protocol.wire import Refusal
from trainkit.federated.rounds.job import Job
from trainkit.federated.rounds.setup import reopened_setup
from trainkit.runs import requests
from trainkit.runs.folder import LOG, RunFolder
from trainkit.runs.mirrors.mirror import Mirror
from trainkit.runs.rollback import move_back
from trainkit.runs.run import RunWriter
from trainkit.runs.sites import Sites
from trainkit.runs.trackers.senders import senders_of
from trainkit.training import save_restore


class HostedJob:
    def __init__(self, path: Path, mirror_url: str | None) -> None:
        self.scheduler = TurnScheduler()
        self.lock = threading.RLock()
        self.is_closed = False
        self.waiting_since = math.inf  # the time of the last update, if it left its round open
        self._job: Job | None = None
        with ExitStack() as stack:
            self.run = stack.enter_context(RunWriter(path))
            folder = RunFolder(path)
            self.sites = Sites(path)
            self.config = load_config(folder.config)
            url = mirror_url or self.config.mirror
            self.mirror = stack.enter_context(Mirror(path, url, self.run.set_status, in_rounds=True)) if url else None
            self.publish()
            if self.run.manifest["state"] == "running" or self.run.manifest.get("goes_on"):
                self._start()
            if self.mirror and (folder.status.get("mirror") or {}).get("lag_steps") != 0:
                self.mirror.request_upload()
            self._resources = stack.pop_all()

    @cached_property
    def start_figures(self) -> dict[str, Any]:
        """Of the model before round 0. They are there once the job has been opened."""
        rows = (row for row in RunFolder(self.run.dir).metrics() if row["step"] == 0 and "val_loss" in row)
        first = next(rows, dict[str, Any]())
        return {"round": 0, **{key: first.get(key) for key in ("val_loss", "val_acc")}}

    @property
    def job(self) -> Job:
        """A job that is not running loads its data and its model only on first use."""
        if job := self._job:
            return job
        with self.lock:
            if self.is_closed:
                raise Refusal(404, f"The job {self.info['id']} is no longer here.")
            if self._job is None:
                self._job = Job(self.run, reopened_setup(RunFolder(self.run.dir), ()), self.mirror, self.sites)
            return self._job

    @property
    def running_job(self) -> Job | None:
        return self._job if self.info["status"] == "running" else None

    def set_status(self, status: str, overrides: Overrides = ()) -> None:
        """Only `overrides` can restart a job that is running or done."""
        with self.lock:
            if self.is_closed or (self.info["status"] in (status, "done") and not overrides):
                return
            if status == "running":
                self._start(overrides)
            else:
                self.stop(status)

    def stop(self, state: str, **result: Any) -> None:
        """End the run's attempt in `state`. The caller holds `lock`."""
        current = RunFolder(self.run.dir).store.current()
        self.run.end_attempt(state, **(current.result() if current else {}) | result)
        self.publish()
        self.log(f"{state}, at round {self.info['round']}" + (f": {result['error']}" if "error" in result else ""))
        if self.mirror:
            self.mirror.request_upload()

    def roll_back(self, to: Any) -> requests.Message:
        """Pause the job, and make the checkpoint `to` its current one. The caller holds `lock`."""
        RunFolder(self.run.dir).store.find(to)  # fail before pausing if there is no such step
        self.set_status("paused")
        try:
            return move_back(RunFolder(self.run.dir), to)
        finally:
            self.run.reread()
            self._job = None
            self.publish()
            if self.mirror:
                self.mirror.request_upload()

    def close(self) -> None:
        """Release the run's lock. If the job is running, the next coordinator continues it."""
        with self.lock:
            if not self.is_closed:
                self.is_closed = True
                with self._resources:
                    if self.running_job:
                        self.stop("paused", goes_on=True)

    def publish(self) -> None:
        """Replace `info`, the protocol's job object, which routes read without the lock."""
        open_round = 0
        val_loss = None
        if self._job:
            open_round = self._job.state.round
            val_loss = self._job.state.val_loss
        elif current := RunFolder(self.run.dir).store.current():
            open_round = current.step
            val_loss = current.result().get("val_loss")
        self.info = job_info(self.run.run_id, self.run.manifest, self.config, open_round, val_loss)

    def log(self, message: str) -> None:
        """To the run's log and to the console."""
        transcript = console.Transcript()
        transcript.attach(self.run.dir / LOG)
        transcript.add(message)
        console.say(f"{self.info['id']}: {message}")

    def _start(self, overrides: Overrides = ()) -> None:
        folder = RunFolder(self.run.dir)
        setup = reopened_setup(folder, overrides) if overrides or self._job is None else self._job.setup
        if self.running_job:
            self.stop("paused")
        current = folder.store.current()
        self.config = setup.config
        changed = overridden(overrides, setup.config.to_dict())
        self.run.manifest["goes_on"] = False
        save_restore.begin_attempt(self.run, setup.config, setup.runtime, current, changed, hosted=True)
        try:
            job = self._job = Job(self.run, setup, self.mirror, self.sites)
            if current:
                self.run.metrics.rewind(job.state.round, self.run.seconds, "resume")
            self.run.hold(senders_of(RunFolder(self.run.dir)))
        except BaseException as error:
            self.stop("failed", error=explain(error), goes_on=True)
            raise
        self.scheduler.resume(job.state, time.time())
        self.publish()
        self.log(f"running, at round {job.state.round} of {job.rules.rounds}")
        if job.is_done:
            self.stop("completed")
