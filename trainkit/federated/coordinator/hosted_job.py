"""One job on a coordinator. The coordinator holds its lock whether it is running or stopped, and is its only writer."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trainkit.base import console
from trainkit.base.errors import InputError, TrainkitError, explain
from trainkit.config.changes import overridden
from trainkit.config.load import Overrides, load_config
from trainkit.federated.coordinator.turn_scheduler import TurnScheduler
from trainkit.federated.protocol.recipe import job_info
from trainkit.federated.protocol.site_reports import Scores, record_scores
from trainkit.federated.protocol.tickets import SiteInvite, TaskTicket
from trainkit.federated.protocol.wire import Refusal
from trainkit.federated.rounds.job import Entry, Job
from trainkit.federated.rounds.validator import JobSetup
from trainkit.runs import requests
from trainkit.runs.folder import LOG, STOP, RunFolder
from trainkit.runs.mirror import Mirror
from trainkit.runs.rollback import move_back
from trainkit.runs.run import RunWriter
from trainkit.runs.sites import Sites
from trainkit.training import checkpointing
from trainkit.training.logger import Diverged
from trainkit.web.framing import unpack

SetUp = Callable[[RunFolder, Overrides], JobSetup]  # opens a run's data and code
RETRY = 5.0  # seconds between tries to close a round, on a full disk
LONG_WAIT = 15.0  # seconds after which the log names the sites that a round waits for
_CLOSED_EARLY = {
    "deadline": "  (closed at its deadline)",
    "idle": "  (closed because nobody else was training)",
    "command": "  (closed by `aggregate`)",
}


class HostedJob:
    def __init__(self, path: Path, set_up: SetUp, mirror_url: str | None) -> None:
        self._set_up, self._retry_at, self._names_missing_at = set_up, 0.0, math.inf
        self._job: Job | None = None
        self.scheduler, self.lock, self.is_closed = TurnScheduler(), threading.RLock(), False
        with ExitStack() as stack:
            self.run = stack.enter_context(RunWriter(path))
            folder, self.sites = RunFolder(path), Sites(path)
            self.config = load_config(folder.config)
            url = mirror_url or self.config.mirror
            self.mirror = stack.enter_context(Mirror(path, url, self.run.set_status, in_rounds=True)) if url else None
            self._publish()
            if self.run.manifest["state"] == "running" or self.run.manifest.get("goes_on"):
                self._start()
            if self.mirror and (folder.status.get("mirror") or {}).get("lag_steps") != 0:
                self.mirror.request_upload()
            self._resources = stack.pop_all()

    @property
    def job(self) -> Job:
        """A job that is not running loads its data and its model only on first use."""
        if job := self._job:
            return job
        with self.lock:
            if self.is_closed:
                raise Refusal(404, f"The job {self.info['id']} is no longer here.")
            self._job = self._job or Job(self.run, self._set_up(RunFolder(self.run.dir), ()), self.mirror, self.sites)
            return self._job

    @property
    def size(self) -> int:
        """The number of values in an update."""
        return sum(math.prod(shape) for _, shape, *_ in self.run.manifest.get("layout", []))

    @property
    def running_job(self) -> Job | None:
        return self._job if self.info["status"] == "running" else None

    def submit(self, ticket: TaskTicket, message: bytes | bytearray) -> dict[str, Any]:
        """Returns the receipt. A ticket that is sent again gets the answer that it got the first time."""
        with self.lock:
            job = self.job
            if (entry := job.spent(ticket)) is None:
                dealt = ticket.dealt
                self.admit(SiteInvite(dealt.site, dealt.invited_at) if dealt and dealt.site else None, to_train=True)
                if job.rules.local_data and not (dealt and dealt.examples):
                    raise Refusal(401, "This job's data is at its sites, so it takes only the tickets of its turns.")
                header, payload = unpack(message)
                if type(header.get("round")) is not int:
                    raise InputError("The packed message's header should have `round`, a whole number.")
                self._close_if_due()
                if self.info["status"] != "running" or job.is_full:
                    raise Refusal(409, f"The job is {self.info['status']}, and takes no update now.")
                job.check_fresh(ticket, header["round"], header.get("base"))
                entry = job.submit(ticket, lambda: job.parse(header.get("form", "float32"), payload))
            if "refusal" in entry:
                raise Refusal(400, f"{entry['refusal']} The ticket is spent.")
            self._names_missing_at = math.inf if entry["closes"] else time.time() + LONG_WAIT
            if entry["closes"] and entry in job.job_state.entries:
                self._close_round("k")
            return self._receipt(entry)

    def admit(self, site: SiteInvite | None, to_train: bool) -> None:
        """Refuse a validly signed invite that has been revoked, or that may not train this job."""
        if site and self.sites.is_revoked(site.name, site.made_at):
            raise Refusal(401, f"The invite for {site.name} has been revoked. Ask the job's owner for a new link.")
        if to_train and (names := self.info["sites"]) and not (site and site.name in names):
            raise Refusal(
                401, f"Only the sites {', '.join(names)} train this job, each with its own link. Ask its owner."
            )

    def revoke(self, site: str, before: int) -> None:
        with self.lock:
            self.sites.update(
                site, revoked_before=max(before, self.sites.records.get(site, {}).get("revoked_before", 0))
            )
            self._log(f"revoked the invites of {site!r}")
            self._mirror_now()

    def register(self, site: str, claims: dict[str, Any]) -> None:
        """Record a site's entry in the group. Every mask depends on it, so the open round starts again."""
        with self.lock:
            self._close_if_due()
            known_key = self.sites.records.get(site, {}).get("key")
            self.sites.update(site, **claims)
            self.job.regroup()
            how = {None: "has joined", claims["key"]: "is back"}.get(known_key, "is back, with a new key")
            self._log(f"{site!r} {how}")

    def record_budget(self, site: str, cost: list[float], is_spent: bool) -> None:
        with self.lock:
            self.sites.record_budget(site, cost, is_spent)
            if is_spent:
                self._log(f"{site!r} has spent its privacy budget")
                self._close_if_due()

    def report(self, site: str, scores: Scores) -> None:
        with self.lock:
            record_scores(self.job, site, scores)

    def set_status(self, status: str, overrides: Overrides = ()) -> None:
        with self.lock:
            is_same = status == self.info["status"] and not overrides
            if self.is_closed or is_same or (self.info["status"] == "done" and not overrides):
                return
            if status == "running":
                self._start(overrides)
            else:
                self._stop(status)

    def needs_attention(self) -> bool:
        job = self.running_job
        is_due = bool(job and time.time() >= self._retry_at and (self._reason_to_close(job) or job.is_out_of_budget))
        is_due = is_due or time.time() >= self._names_missing_at
        return is_due or (job is not None and (self.run.dir / STOP).exists()) or requests.are_waiting(self.run.dir)

    def handle_pending(self) -> None:
        """Handle the `stop` file and other commands' requests, and close the round if it is due."""
        with self.lock:
            if self.is_closed:
                return
            try:
                if self.running_job and self.run.take_pause():
                    self._stop("paused")
                requests.answer_all(self.run.dir, self._handle_request)
                self._close_if_due()
                self._name_missing_sites()
            except (TrainkitError, OSError) as error:
                self._retry_at = time.time() + RETRY
                self._log(f"error: {explain(error)}")

    def close(self) -> None:
        """Release the job's lock. If the job is running, the next coordinator continues it."""
        with self.lock:
            if not self.is_closed:
                self.is_closed = True
                with self._resources:
                    if self.running_job:
                        self._stop("paused", goes_on=True)

    def _handle_request(self, request: requests.Message) -> requests.Message:
        if request["do"] == "rollback":
            RunFolder(self.run.dir).store.find(request["to"])  # fail before pausing if there is no such step
            self.set_status("paused")
            try:
                return move_back(RunFolder(self.run.dir), request["to"])
            finally:
                self.run.reread()
                self._job = None
                self._publish()
                self._mirror_now()
        if request["do"] == "resume":
            self.set_status("running", request["overrides"])
        elif request["round"] == self.job.job_state.round:  # otherwise it has closed meanwhile
            self._close_round("command")
        return {"status": self.info["status"]}

    def _start(self, overrides: Overrides = ()) -> None:
        folder = RunFolder(self.run.dir)
        setup = self._set_up(folder, overrides) if overrides or self._job is None else self._job.setup
        if self.running_job:
            self._stop("paused")
        current = folder.store.current()
        self.config, changed = setup.config, overridden(overrides, setup.config.to_dict())
        self.run.manifest["goes_on"] = False
        checkpointing.begin_attempt(self.run, setup.config, setup.runtime, current, changed, hosted=True)
        try:
            job = self._job = Job(self.run, setup, self.mirror, self.sites)
            if current:
                self.run.metrics.rewind(job.job_state.round, self.run.seconds, "resume")
        except BaseException as error:
            self._stop("failed", error=explain(error), goes_on=True)
            raise
        self.scheduler.resume(job.job_state, time.time())
        self._publish()
        self._log(f"running, at round {job.job_state.round} of {job.rules.rounds}")
        if job.is_done:
            self._stop("completed")

    def _stop(self, state: str, **extra: Any) -> None:
        current = RunFolder(self.run.dir).store.current()
        self.run.end_attempt(state, **(current.result() if current else {}) | extra)
        self._publish()
        self._log(f"{state}, at round {self.info['round']}" + (f": {extra['error']}" if "error" in extra else ""))
        self._mirror_now()

    def _name_missing_sites(self) -> None:
        if time.time() >= self._names_missing_at:
            self._names_missing_at = math.inf
            if (job := self.running_job) and job.job_state.accepted and job.missing_sites:
                self._log(f"round {job.job_state.round} waits for {', '.join(map(repr, job.missing_sites))}")

    def _close_if_due(self) -> None:
        if (job := self.running_job) and (reason := self._reason_to_close(job)):
            self._close_round(reason)
        if (job := self.running_job) and job.is_out_of_budget:
            self._log(f"no privacy budget is left for round {job.job_state.round}, so the job ends here")
            self._stop("completed")

    def _reason_to_close(self, job: Job) -> str | None:
        """The value for the record's `closed_by`, or None while the round stays open."""
        if job.is_full:
            return "k"
        if (now := time.time()) >= job.closes_at:
            return "deadline"
        return "idle" if now >= self.scheduler.idle_at(job, now) else None

    def _close_round(self, reason: str) -> None:
        try:
            record = self.job.close(reason)
        except Diverged as error:
            self._stop("failed", error=str(error), diverged=True)
            raise
        names = ", ".join(repr(update["user"])[:40] for update in record["updates"][:8])
        loss = record["result"]["val_loss"]
        self._log(f"round {record['round']}  val_loss {loss:.4f}  from {names}{_CLOSED_EARLY.get(reason, '')}")
        if self.job.is_done:
            self._stop("completed")
            for warning in self.job.job_state.state.warnings:
                self._log(f"warning: {warning}")
        else:
            self._publish()

    def _receipt(self, entry: Entry) -> dict[str, Any]:
        return {
            "kind": "task",
            **{key: entry[key] for key in ("task_id", "user")},
            "job": self.info["id"],
            "round": entry["round"],
            "new_round": entry["round"] + entry["closes"],
            "status": "done" if entry["is_last"] else "running",
            **{key: entry[key] for key in ("val_loss", "val_acc", "ts")},
        }

    def _publish(self) -> None:
        """Replace `info`, the protocol's job object, which routes read without the lock."""
        if self._job:
            number, metrics = self._job.job_state.round, self._job.job_state.state.metrics
        else:
            current = RunFolder(self.run.dir).store.current()
            number, metrics = (current.step, current.result()) if current else (0, {})
        self.info = job_info(self.run.run_id, self.run.manifest, self.config, number, metrics.get("val_loss"))

    def _mirror_now(self) -> None:
        if self.mirror:
            self.mirror.request_upload()

    def _log(self, message: str) -> None:
        log = console.Transcript()
        log.attach(self.run.dir / LOG)
        log.add(message)
        console.say(f"{self.info['id']}: {message}")
