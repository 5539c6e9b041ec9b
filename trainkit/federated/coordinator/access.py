"""Which jobs an invite opens, and which sites may train them."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Header

from trainkit.federated.coordinator.hosted_job import HostedJob
from trainkit.federated.coordinator.registry import Coordinator
from trainkit.federated.protocol import tickets
from trainkit.federated.protocol.wire import Refusal

Text = Annotated[str | None, Header()]  # a header that a route may get, such as X-Invite


@dataclass(frozen=True)
class Access:
    coordinator: Coordinator
    secret: str

    def job(self, job_id: str, invite: str | None, to_train: bool = False) -> HostedJob:
        """A job on public data needs no invite to be read. An invite that names no job opens those from templates."""
        hosted = self.coordinator.find(job_id)
        if to_train or not self.coordinator.is_public(hosted):
            scope = tickets.invite_scope(self.secret, invite, [job_id])
            if scope == tickets.TEMPLATE_JOBS and hosted.info["template"] is None:
                raise Refusal(401, "This job needs an invite of its own. Ask its owner for a link.")
            check_site(hosted, tickets.site_in(invite), to_train)
        return hosted

    def may_read(self, job_id: str, invite: str | None) -> bool:
        try:
            self.job(job_id, invite)
        except Refusal:
            return False
        return True


def check_site(hosted: HostedJob, site: tickets.SiteInvite | None, to_train: bool) -> None:
    """Refuse a validly signed invite that has been revoked, or that may not train this job."""
    if site and hosted.sites.is_revoked(site.name, site.made_at):
        raise Refusal(401, f"The invite for {site.name} has been revoked. Ask the job's owner for a new link.")
    names = hosted.info["sites"]
    if to_train and names and not (site and site.name in names):
        raise Refusal(401, f"Only the sites {', '.join(names)} train this job, each with its own link. Ask its owner.")
