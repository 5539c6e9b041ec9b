"""A job's sites as its rounds see them: who has joined, who is missing, whose budget is spent, and their scores."""

from trainkit.config.federated import FederatedConfig
from trainkit.federated.protocol.secure_aggregation import CLAIMS, Group
from trainkit.federated.protocol.site_reports import Scores
from trainkit.federated.rounds.checkpoints import JobState
from trainkit.runs.run import RunWriter
from trainkit.runs.sites import Sites, pooled


class Roster:
    def __init__(self, run: RunWriter, rules: FederatedConfig, sites: Sites) -> None:
        self.sites = sites
        self.group: Group | None = None  # under secure aggregation, once all sites have joined
        self.unjoined: list[str] = []  # the sites whose keys the group still needs
        self._run = run
        self._rules = rules

    def assemble_group(self, rollbacks: int) -> None:
        """From the keys that the sites have registered."""
        if not (self._rules.secure_aggregation and self._rules.sites):
            return
        records = {name: self.sites.records.get(name, {}) for name in self._rules.sites}
        members = {name: {key: record[key] for key in CLAIMS} for name, record in records.items() if "nonce" in record}
        self.unjoined = [name for name in records if name not in members]
        self.group = None if self.unjoined else Group(members, self._rules.max_examples, rollbacks)

    @property
    def group_id(self) -> str | None:
        group = self.group
        return group.id if group else None

    def missing(self, state: JobState) -> list[str]:
        """Those of `federated.sites` that have no update in the open round."""
        present = {entry.get("site") for entry in state.accepted}
        return [name for name in self._rules.sites or [] if name not in present]

    def awaited(self, state: JobState) -> list[str]:
        """The missing sites without which the round does not close."""
        if not self._rules.waits_for_sites:
            return []
        return [name for name in self.missing(state) if not self.sites.is_spent(name)]

    def is_out_of_budget(self, state: JobState) -> bool:
        """Whether the open round can never close, because its sites have spent their privacy budgets."""
        if self._rules.secure_aggregation:
            return any(map(self.sites.is_spent, self.missing(state)))
        names = self._rules.sites or [name for name, record in self.sites.records.items() if "cost" in record]
        return bool(names) and all(map(self.sites.is_spent, names)) and not state.accepted

    def record_scores(self, state: JobState, site: str, scores: Scores) -> None:
        """Store a site's scores of the current weights, and log the same over all sites that have reported."""
        if scores.weights_sha256 != state.sha256:
            return
        self.sites.update(site, scores=scores.model_dump() | {"round": state.round})
        metrics = pooled(self.sites.scores_of(state.sha256))
        row = {f"sites_{name.removeprefix('val_')}": value for name, value in metrics.items()}
        epsilons = [summary["epsilon"] for summary in self.sites.table() if summary["epsilon"] is not None]
        if epsilons:
            row["epsilon"] = max(epsilons)
        self._run.append([{"step": state.round, "t": round(self._run.seconds, 3), **row}])
