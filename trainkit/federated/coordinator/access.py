"""Which jobs an invite opens."""

from dataclasses import dataclass

from trainkit.federated.coordinator.hosted_job import HostedJob
from trainkit.federated.coordinator.registry import Coordinator
from trainkit.federated.protocol import tickets
from trainkit.federated.protocol.wire import Refusal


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
            hosted.admit(tickets.site_in(invite), to_train)
        return hosted

    def may_read(self, job_id: str, invite: str | None) -> bool:
        try:
            self.job(job_id, invite)
        except Refusal:
            return False
        return True
