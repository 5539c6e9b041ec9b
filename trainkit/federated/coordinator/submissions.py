"""From a submitted update to its receipt."""

import math
import time
from typing import Any

from trainkit.base.errors import InputError
from trainkit.federated.coordinator.access import check_site
from trainkit.federated.coordinator.closing import close_if_due, close_round
from trainkit.federated.coordinator.hosted_job import HostedJob
from trainkit.federated.protocol.tickets import SiteInvite, TaskTicket
from trainkit.federated.protocol.updates import decoded
from trainkit.federated.protocol.weights import WeightSpec
from trainkit.federated.protocol.wire import Refusal
from trainkit.federated.rounds.ledger import Entry
from trainkit.web.framing import MAX_HEADER, unpack


def max_update_bytes(hosted: HostedJob) -> int:
    """Of a packed message. It is read from the manifest, so the job need not be open."""
    values = WeightSpec.from_json(hosted.run.manifest.get("layout", [])).size + 1  # a masked update has one more
    return 4 + MAX_HEADER + 4 * values


def submit_update(hosted: HostedJob, ticket: TaskTicket, message: bytes | bytearray) -> dict[str, Any]:
    """Returns the receipt. A ticket that is sent again gets the answer that it got the first time."""
    with hosted.lock:
        job = hosted.job
        entry = job.ledger.find(ticket.task_id) or _spend(hosted, ticket, message)
        if "refusal" in entry:
            raise Refusal(400, f"{entry['refusal']} The ticket is spent.")
        hosted.waiting_since = math.inf if entry["closes"] else time.time()
        if entry["closes"] and entry in job.state.entries:
            close_round(hosted, "k")
        return _receipt(hosted.info["id"], entry)


def _spend(hosted: HostedJob, ticket: TaskTicket, message: bytes | bytearray) -> Entry:
    job = hosted.job
    assignment = ticket.dealt
    site = SiteInvite(assignment.site, assignment.invited_at) if assignment and assignment.site else None
    check_site(hosted, site, to_train=True)
    if job.rules.local_data and not (assignment and assignment.examples):
        raise Refusal(401, "This job's data is at its sites, so it takes only the tickets of its turns.")
    header, payload = unpack(message)
    if type(header.get("round")) is not int:
        raise InputError("The packed message's header should have `round`, a whole number.")
    close_if_due(hosted)
    if hosted.info["status"] != "running" or job.is_full:
        raise Refusal(409, f"The job is {hosted.info['status']}, and takes no update now.")
    job.check_fresh(ticket, header["round"], header.get("base"))
    forms = ("masked",) if job.rules.secure_aggregation else ("float32", "int8", "sparse")
    return job.submit(ticket, lambda: decoded(job.spec, header.get("form", "float32"), payload, forms))


def _receipt(job_id: str, entry: Entry) -> dict[str, Any]:
    return {
        "kind": "task",
        "task_id": entry["task_id"],
        "user": entry["user"],
        "job": job_id,
        "round": entry["round"],
        "new_round": entry["round"] + entry["closes"],
        "status": "done" if entry["is_last"] else "running",
        "val_loss": entry["val_loss"],
        "val_acc": entry["val_acc"],
        "ts": entry["ts"],
    }
