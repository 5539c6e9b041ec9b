"""What a hosted job needs between requests: its deadlines, its `stop` file, and other commands' requests."""

import math
import time

from trainkit.base.errors import TrainkitError, explain
from trainkit.federated.coordinator.closing import close_if_due, close_round, reason_to_close
from trainkit.federated.coordinator.hosted_job import HostedJob
from trainkit.runs import requests
from trainkit.runs.folder import STOP

RETRY = 5.0  # seconds between tries to close a round, on a full disk
LONG_WAIT = 15.0  # seconds after which the log names the sites that a round waits for


class JobWatcher:
    def __init__(self, hosted: HostedJob) -> None:
        self._hosted = hosted
        self._retry_at = 0.0

    def needs_attention(self) -> bool:
        """It is cheap, and does not wait for the job's lock."""
        hosted = self._hosted
        job = hosted.running_job
        is_due = (
            job is not None
            and time.time() >= self._retry_at
            and (reason_to_close(job, hosted.scheduler) is not None or job.roster.is_out_of_budget(job.state))
        )
        should_pause = job is not None and (hosted.run.dir / STOP).exists()
        return is_due or should_pause or self._has_waited_long or requests.are_waiting(hosted.run.dir)

    def handle_pending(self) -> None:
        hosted = self._hosted
        with hosted.lock:
            if hosted.is_closed:
                return
            try:
                if hosted.running_job and hosted.run.take_pause():
                    hosted.stop("paused")
                requests.answer_all(hosted.run.dir, self._answer)
                close_if_due(hosted)
                if self._has_waited_long:
                    self._log_missing_sites()
            except (TrainkitError, OSError) as error:
                self._retry_at = time.time() + RETRY
                hosted.log(f"error: {explain(error)}")

    @property
    def _has_waited_long(self) -> bool:
        return time.time() >= self._hosted.waiting_since + LONG_WAIT

    def _answer(self, request: requests.Message) -> requests.Message:
        hosted = self._hosted
        if request["do"] == "rollback":
            return hosted.roll_back(request["to"])
        if request["do"] == "resume":
            hosted.set_status("running", request["overrides"])
        elif request["round"] == hosted.job.state.round:  # otherwise it has closed meanwhile
            close_round(hosted, "command")
        return {"status": hosted.info["status"]}

    def _log_missing_sites(self) -> None:
        self._hosted.waiting_since = math.inf
        job = self._hosted.running_job
        if job and job.state.accepted and (missing := job.roster.missing(job.state)):
            self._hosted.log(f"round {job.state.round} waits for {', '.join(map(repr, missing))}")
