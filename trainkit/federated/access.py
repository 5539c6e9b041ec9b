"""Which jobs an invite opens."""

from dataclasses import dataclass

from trainkit.federated import tickets
from trainkit.federated.coordinator import Coordinator
from trainkit.federated.hosted import HostedJob
from trainkit.federated.wire import Refusal


@dataclass(frozen=True)
class Access:
    coordinator: Coordinator
    secret: str

    def job(self, job_id: str, invite: str | None, to_train: bool = False) -> HostedJob:
        """A job that was made by ticket needs no invite to be read."""
        hosted = self.coordinator.find(job_id)
        if to_train or hosted.info["template"] is None:
            tickets.invite_scope(self.secret, invite, [job_id])
            hosted.admit(tickets.site_in(invite), to_train)
        return hosted

    def may_read(self, job_id: str, invite: str | None) -> bool:
        try:
            self.job(job_id, invite)
        except Refusal:
            return False
        return True
