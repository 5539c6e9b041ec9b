"""The routes for a site's scores and its privacy budget, and the changes to the record of a job's sites."""

from typing import Annotated, Any

from fastapi import FastAPI, Query
from starlette.responses import Response

from trainkit.federated.coordinator.access import Access, Text
from trainkit.federated.coordinator.closing import close_if_due
from trainkit.federated.coordinator.hosted_job import HostedJob
from trainkit.federated.protocol.site_reports import BudgetReport, Scores
from trainkit.federated.protocol.tickets import site_in
from trainkit.federated.protocol.wire import Refusal
from trainkit.web.app import reply

USER_LIMITS: dict[str, Any] = {"min_length": 1, "max_length": 60, "pattern": r"^[^\x00-\x1f\x7f-\x9f]+$"}
User = Annotated[str, Query(**USER_LIMITS)]


def add_site_routes(app: FastAPI, access: Access) -> None:
    @app.post("/jobs/{job_id}/scores")
    def scores(job_id: str, scores: Scores, user: User, x_invite: Text = None) -> Response:
        hosted = access.job(job_id, x_invite, to_train=True)
        if not hosted.info["local_data"]:
            raise Refusal(400, "This job has no sites with their own data, so it takes no scores.")
        with hosted.lock:
            summable = {metric.name for metric in hosted.job.setup.task.declared_metrics if metric.denominator}
            if not scores.sums.keys() <= summable:
                raise Refusal(400, f"This job's scores are sums of {', '.join(sorted(summable))}, and of no others.")
            hosted.job.roster.record_scores(hosted.job.state, _name_in(x_invite) or user, scores)
        return reply({"ok": True})

    @app.get("/jobs/{job_id}/budget")
    def budget(job_id: str, x_invite: Text = None) -> Response:
        hosted = access.job(job_id, x_invite, to_train=True)
        return reply({"cost": hosted.sites.cost_of(_name_in(x_invite))})

    @app.post("/jobs/{job_id}/budget")
    def spend(job_id: str, report: BudgetReport, user: User, x_invite: Text = None) -> Response:
        hosted = access.job(job_id, x_invite, to_train=True)
        if not hosted.config.job.privacy:
            raise Refusal(400, "This job has no differential privacy, so it records no budget.")
        site = _name_in(x_invite) or user
        with hosted.lock:
            hosted.sites.record_budget(site, report.cost, report.is_spent)
            if report.is_spent:
                hosted.log(f"{site!r} has spent its privacy budget")
                close_if_due(hosted)
        return reply({"ok": True})


def register_site(hosted: HostedJob, site: str, claims: dict[str, Any]) -> None:
    """Record a site's entry in the group. Every mask depends on it, so the open round starts again."""
    with hosted.lock:
        close_if_due(hosted)
        known_key = hosted.sites.records.get(site, {}).get("key")
        hosted.sites.update(site, **claims)
        hosted.job.regroup()
        if known_key is None:
            hosted.log(f"{site!r} has joined")
        elif known_key == claims["key"]:
            hosted.log(f"{site!r} is back")
        else:
            hosted.log(f"{site!r} is back, with a new key")


def revoke_site(hosted: HostedJob, site: str, before: int) -> None:
    """Void the site's invites that were made until `before`, in Unix milliseconds."""
    with hosted.lock:
        earlier = hosted.sites.records.get(site, {}).get("revoked_before", 0)
        hosted.sites.update(site, revoked_before=max(before, earlier))
        hosted.log(f"revoked the invites of {site!r}")
        if hosted.mirror:
            hosted.mirror.request_upload()


def _name_in(invite: str | None) -> str | None:
    site = site_in(invite)
    return site.name if site else None
