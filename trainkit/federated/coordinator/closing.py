"""When a hosted job's round closes, and what follows. To close one, the caller holds the job's `lock`."""

import time

from trainkit.federated.coordinator.hosted_job import HostedJob
from trainkit.federated.coordinator.turn_scheduler import TurnScheduler
from trainkit.federated.rounds.job import Job
from trainkit.training.logger import Diverged

_CLOSED_EARLY = {
    "deadline": "  (closed at its deadline)",
    "idle": "  (closed because nobody else was training)",
    "command": "  (closed by `aggregate`)",
}


def reason_to_close(job: Job, scheduler: TurnScheduler) -> str | None:
    """The value for the record's `closed_by`, or None while the round stays open."""
    if job.is_full:
        return "k"
    now = time.time()
    if now >= job.closes_at:
        return "deadline"
    return "idle" if now >= scheduler.idle_at(job, now) else None


def close_if_due(hosted: HostedJob) -> None:
    job = hosted.running_job
    if job and (reason := reason_to_close(job, hosted.scheduler)):
        close_round(hosted, reason)
    job = hosted.running_job  # that round may have been the last
    if job and job.roster.is_out_of_budget(job.state):
        hosted.log(f"no privacy budget is left for round {job.state.round}, so the job ends here")
        hosted.stop("completed")


def close_round(hosted: HostedJob, reason: str) -> None:
    job = hosted.job
    try:
        record = job.close(reason)
    except Diverged as error:
        hosted.stop("failed", error=str(error), diverged=True)
        raise
    names = ", ".join(repr(update["user"])[:40] for update in record["updates"][:8])
    loss = record["result"]["val_loss"]
    hosted.log(f"round {record['round']}  val_loss {loss:.4f}  from {names}{_CLOSED_EARLY.get(reason, '')}")
    if job.is_done:
        hosted.stop("completed")
        for warning in job.state.progress.warnings:
            hosted.log(f"warning: {warning}")
    else:
        hosted.publish()
