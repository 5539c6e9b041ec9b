"""`trainkit volunteer --data`: a volunteer that trains on its own files. All that leaves a site is sent from here."""

from collections.abc import Callable, Iterator
from typing import Any

from trainkit.base import units
from trainkit.base.console import Progress, join_names, printable, say
from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_json
from trainkit.federated.client.connection import Client
from trainkit.federated.client.volunteer_loop import RemoteVolunteer
from trainkit.federated.local_training import Volunteer
from trainkit.federated.protocol.secure_aggregation import Group
from trainkit.federated.protocol.wire import Refusal
from trainkit.federated.rounds.calibration import calibrated
from trainkit.federated.sites.site import BudgetSpent, Site, SiteTurn
from trainkit.federated.sites.terms import Conditions, Terms, agree, agree_to_peers, fingerprint_of

FEWEST_SCORED = 5  # held-back examples. Sums over fewer say too much of each.


class RemoteSite(RemoteVolunteer):
    """`build` makes a site from a job's recipe."""

    def __init__(
        self,
        client: Client,
        job: dict[str, Any],
        user: str,
        build: Callable[[dict[str, Any]], tuple[Site, Terms]],
        conditions: Conditions,
    ) -> None:
        def build_volunteer(recipe: dict[str, Any]) -> Volunteer:
            self.site, self._terms = build(recipe)
            self._join(recipe["keys"])
            return self.site.volunteer

        self.metrics: dict[str, Any] = {}  # of the latest joint model, on the held-back examples
        self.fingerprint = ""
        self._conditions = conditions
        self._seen_keys: dict[str, str] = {}  # of the sites, when this one last looked
        self._scored = ""  # the hash of the weights that `metrics` are of
        self._sent_in: int | None = None  # the round of its last update
        super().__init__(client, job, user, build_volunteer)
        self._id = sha256_json([user, str(self.site.state.folder)])[:16]  # the same after a restart, so it counts once

    @property
    def sends_scores(self) -> bool:
        if self._conditions.sends_scores is not None:
            return self._conditions.sends_scores
        scored = min(self.site.task.val_size, self.site.config.train.eval_examples)
        return scored >= FEWEST_SCORED and not self.site.config.job.protects_records

    def receipts(self) -> Iterator[dict[str, Any]]:
        try:
            yield from super().receipts()
        except BudgetSpent as limit:
            say(str(limit))
            self._client.patience = 10
            self._report_budget(is_spent=True)
            self.status = self._client.json("GET", *self._job_path)["status"]
        if self.status == "done":
            self._client.patience = 10
            round_number = self._client.json("GET", *self._job_path)["round"]
            self.catch_up(round_number, None)
            self._score(round_number)

    def finish_round(self) -> None:
        """Under secure aggregation, another site's restart needs this one's update again, with new masks."""
        if self.site.config.job.secure_aggregation and self.status == "running" and self._sent_in is not None:
            self.last_round = self._sent_in
            for _ in self.receipts():
                pass

    def wait_for_fingerprint(self) -> str:
        """Under secure aggregation it is known once every site has sent its key."""
        if self.site.config.job.secure_aggregation and (turn := self.next_turn()):
            self._agree_to_group(self._group_of(turn))
        return self.fingerprint or self._fingerprint_now()

    def own_results(self) -> dict[str, Any]:
        own = {"examples": self.site.task.train_size, "epsilon": self.site.epsilon, "fingerprint": self.fingerprint}
        return own | self.metrics

    def make_message(self, turn: dict[str, Any]) -> tuple[bytes, str] | None:
        site = self.site
        group = self._group_of(turn) if site.config.job.secure_aggregation else None
        if group:
            self._agree_to_group(group)
        self._score(turn["round"])
        site_turn = SiteTurn(turn["round"], self._weights, group, self._terms)
        if update := site.stored_update(site_turn):
            outcome = "the stored update, again"
        elif site.has_used_masks(site_turn):
            say(f"round {turn['round']}  The coordinator has gone back, and masks are used once. Asking for new ones.")
            site.renew_nonce()
            return None
        else:
            with Progress(f"round {turn['round']}", self._volunteer.steps) as progress:
                update, loss = site.train(site_turn, lambda: progress.advance(1))
            outcome = f"loss {loss:.4f}" + (f"  epsilon {site.epsilon:.3f}" if site.budget else "")
        self._report_budget(is_spent=False)
        self._sent_in = turn["round"]
        return self._packed(turn, site.masked(update, site_turn)), outcome

    def _join(self, known_keys: dict[str, str]) -> None:
        """Check the terms, and say what they mean. Until this returns, the site has only downloaded."""
        site = self.site
        is_masked = site.config.job.secure_aggregation
        self._keys = known_keys | {site.name: site.claims["key"]} if is_masked else {}
        self._note_changed_sites(self._keys)
        self._refuse_early_fingerprint(known_keys)
        agree(site.state, self._terms, self._keys, self._conditions.fingerprint)
        if site.budget and (recorded := self._client.json("GET", *self._job_path, "budget")["cost"]):
            before = site.budget.spent
            site.budget.raise_to(recorded)
            if site.budget.spent > before + 1e-6:
                say(
                    f"budget This site's state has epsilon {before:.3f} spent, and the coordinator has recorded "
                    f"{site.budget.spent:.3f} for its invite. The larger counts."
                )
        site.state.save()
        say("\n".join(self._what_leaves()))
        if not is_masked:
            self._show_fingerprint("The job's", {})

    def _what_leaves(self) -> Iterator[str]:
        site = self.site
        budget = self.site.budget
        yield f"sends  its name ({printable(site.name)}), the size of its training set ({site.task.train_size:,}),"
        extras = ["when it is online"]
        extras += ["a public key with a random number"] if site.config.job.secure_aggregation else []
        extras += ["the privacy budget that it has spent"] if budget else []
        yield f"       {', '.join(extras)},"
        yield "       and in each round an update of the model's weights,"
        if site.config.job.secure_aggregation:
            yield "       - masked: the coordinator sees only the sum over all sites"
        else:
            yield "       - not masked: the coordinator sees this site's own update"
        if budget:
            yield (
                f"       - with noise (DP-SGD): epsilon {budget.epsilon:g} at delta {budget.delta:.2g} for the whole "
                f"job, of which {budget.spent:.3f} is spent"
            )
        else:
            yield "       - without noise: the updates and the model can give away examples"
        if self._client.is_plain_http:
            yield "       - over plain HTTP: whoever is on the network sees what the coordinator sees"
        held_back = units.plural(site.task.val_size, "held-back example")
        if self.sends_scores:
            yield f"sends  the model's exact scores on its {held_back}, in each round. --no-scores keeps them here."
            yield "keeps  its files, and its training loss"
        else:
            yield f"keeps  its files, its training loss, and the model's scores on its {held_back}"

    def _claims(self) -> dict[str, Any]:
        return self.site.claims

    def _group_of(self, turn: dict[str, Any]) -> Group:
        return self.site.check_group(Group(**turn["group"]) if "group" in turn else None)

    def _agree_to_group(self, group: Group) -> None:
        if self.fingerprint != fingerprint_of(self._terms, group.keys):
            self._note_changed_sites(group.keys)
            agree(self.site.state, self._terms, group.keys, self._conditions.fingerprint)
            agree_to_peers(self.site.state, self._terms, group.keys, self.site.name)
            self.site.state.save()
            self._show_fingerprint(f"With {join_names(list(group.keys), 20)}, the", group.keys)

    def _note_changed_sites(self, keys: dict[str, str]) -> None:
        for name, key in (self._seen_keys or self.site.state.peers).items():
            if name not in keys:
                say(f"terms  {printable(name)} has left the job, so the coordinator now sees a sum over fewer sites.")
            elif keys[name] != key and name != self.site.name:
                say(f"terms  {printable(name)} has a new key, as after losing its state. Ask it whether that is so.")
        self._seen_keys = dict(keys)

    def _refuse_early_fingerprint(self, known_keys: dict[str, str]) -> None:
        """Until the coordinator has every site's key, the fingerprint is not the one that the sites will see."""
        job = self.site.config.job
        expected = self._conditions.fingerprint
        if not (expected and job.secure_aggregation) or expected.strip().lower() == self._fingerprint_now():
            return
        if waited_for := [name for name in job.sites or [] if name not in known_keys]:
            raise InputError(
                f"The job has no fingerprint yet, because {join_names(waited_for, 20)} must first join. Nothing was "
                "sent. Start each site once with --show-fingerprint, and compare what they print."
            )

    def _fingerprint_now(self) -> str:
        return fingerprint_of(self._terms, self._keys)

    def _show_fingerprint(self, whose: str, keys: dict[str, str]) -> None:
        self.fingerprint = fingerprint_of(self._terms, keys)
        say(f"terms  {whose} fingerprint is {self.fingerprint}. Every site should see the same.")

    def _end_turn(self, refusal: Refusal | None) -> None:
        super()._end_turn(refusal)
        if refusal and refusal.status == 400:  # it would be refused again
            self.site.forget_update()

    def _score(self, round_number: int) -> None:
        if self._scored == self._sha256:
            return
        self._scored = self._sha256
        self.metrics, sums = self.site.score(calibrated(self._weights, self._calibration))
        if shown := "".join(f"  {name} {self.metrics[name]:.4f}" for name in sums):
            say(f"round {round_number}  the joint model on this site's held-back data:{shown}")
        report = {"weights_sha256": self._scored, "examples": self.site.task.train_size, "epsilon": self.site.epsilon}
        report["sums"] = sums if self.sends_scores else {}
        self._client.json("POST", *self._job_path, "scores", params={"user": self.user}, json=report)

    def _report_budget(self, is_spent: bool) -> None:
        """Before the update that it pays for, so that the budget outlives this site's disk."""
        if budget := self.site.budget:
            report = {"cost": budget.cost.tolist(), "is_spent": is_spent}
            self._client.json("POST", *self._job_path, "budget", params={"user": self.user}, json=report)
