"""`trainkit volunteer --data`: a volunteer that trains on its own files, and reports how the joint model does."""

from collections.abc import Callable, Iterator
from typing import Any

from trainkit.base.console import Progress, printable, say
from trainkit.federated.client import Client
from trainkit.federated.group import Group
from trainkit.federated.remote_volunteer import RemoteVolunteer
from trainkit.federated.sites.site import BudgetSpent, Site, SiteTurn
from trainkit.federated.volunteer import Volunteer
from trainkit.federated.wire import Refusal
from trainkit.runs.metrics import DENOMINATORS


class RemoteSite(RemoteVolunteer):
    """`build` makes a site from a job's recipe."""

    def __init__(
        self, client: Client, job: dict[str, Any], user: str, build: Callable[[dict[str, Any]], Site], reports: bool
    ) -> None:
        def build_volunteer(recipe: dict[str, Any]) -> Volunteer:
            self.site = build(recipe)
            return self.site.volunteer

        self.metrics: dict[str, Any] = {}  # of the latest joint model, on the held-back examples
        self._reports, self._scored, self._fingerprint = reports, "", ""
        super().__init__(client, job, user, build_volunteer)

    def receipts(self) -> Iterator[dict[str, Any]]:
        try:
            yield from super().receipts()
        except BudgetSpent as limit:
            say(str(limit))
            self._report()
        if self.status == "done":
            self._client.patience = 10
            number = self._client.json("GET", *self._job)["round"]
            self._catch_up(number, None)
            self._score(number)

    def own_results(self) -> dict[str, Any]:
        return {"examples": self.site.task.train_size, "epsilon": self.site.epsilon, **self.metrics}

    def _claims(self) -> dict[str, Any]:
        return {"examples": self.site.task.train_size, "key": self.site.key}

    def _message(self, turn: dict[str, Any]) -> tuple[bytes, str] | None:
        site, group = self.site, Group(**turn["group"]) if "group" in turn else None
        if group and self._fingerprint != group.fingerprint:
            self._fingerprint = group.fingerprint
            say(printable(f"group  {', '.join(group.keys)}. Every site should see the fingerprint {group.fingerprint}"))
        self._score(turn["round"])
        own = SiteTurn(turn["round"], self._weights, group)
        if message := site.state.stored_message(own.context):
            return message, "the update that was stored"
        if site.has_used_masks(own):
            say(f"round {turn['round']}  The coordinator has gone back, and masks are used once. Taking a new key.")
            site.change_key()
            return None
        with Progress(f"round {turn['round']}", self._volunteer.steps) as progress:
            update, loss = site.train(own, lambda: progress.advance(1))
        site.state.save(own.context, message := self._packed(turn, update))
        return message, f"loss {loss:.4f}" + ("" if (spent := site.epsilon) is None else f"  epsilon {spent:.3f}")

    def _end_turn(self, refusal: Refusal | None) -> None:
        super()._end_turn(refusal)
        if refusal and refusal.status == 400:  # it would be refused again
            self.site.state.last = {}
            self.site.state.save()

    def _score(self, number: int) -> None:
        if self._scored != self._sha256:
            self._scored, (self.metrics, self._sums) = self._sha256, self.site.score(self._weights)
            shown = "".join(f"  {name} {self.metrics[name]:.4f}" for name in DENOMINATORS if name in self.metrics)
            say(f"round {number}  the joint model on this site's held-back data:{shown}")
            self._report()

    def _report(self) -> None:
        if self._scored:
            scores = {"weights_sha256": self._scored, "sums": self._sums if self._reports else {}}
            claims = {"examples": self.site.task.train_size, "epsilon": self.site.epsilon}
            self._client.json("POST", *self._job, "scores", params={"user": self.user}, json=scores | claims)
