"""sites.json: what a job knows of its sites. Their revoked invites, public keys, budgets and latest scores."""

from pathlib import Path
from typing import Any

from trainkit.base import files
from trainkit.base.errors import InputError, TrainkitError
from trainkit.base.hashing import sealed

FILE, SCHEMA = "sites.json", 1
MAX_SITES = 1000
# A privacy cost has a value of Rényi differential privacy at each of these orders, which are Opacus's.
RDP_ORDERS = [1 + tenths / 10 for tenths in range(1, 100)] + list(range(12, 64))

Sums = dict[str, tuple[float, float]]  # for each metric, its sum and what that is to be divided by


class Sites:
    """Only the holder of the run's lock may change it. `records` is replaced whole, so any thread may read it."""

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / FILE
        stored = files.read_json(self._path)
        files.check_schema(stored, SCHEMA, self._path)
        if self._path.exists() and stored != sealed(stored):  # taking it as it is could restore revoked invites
            raise TrainkitError(f"{self._path} is damaged. Restore it, or delete it and revoke its invites again.")
        self.records: dict[str, dict[str, Any]] = stored.get("sites", {})

    def update(self, name: str, **fields: Any) -> None:
        """It is on the disk when this returns."""
        if name not in self.records and len(self.records) >= MAX_SITES and "revoked_before" not in fields:
            raise InputError(f"This job has {MAX_SITES:,} sites, the most that it can have.")
        records = self.records | {name: self.records.get(name, {}) | fields}
        files.write_json(self._path, sealed({"schema": SCHEMA, "sites": records}))
        self.records = records

    def is_revoked(self, name: str, invited_at: int) -> bool:
        return bool(invited_at <= self.records.get(name, {}).get("revoked_before", -1))

    def cost_of(self, name: str | None) -> list[float]:
        """The privacy cost that a site has reported, or [] if it has not. With no name it could be any of them."""
        costs = [record["cost"] for site, record in self.records.items() if "cost" in record and name in (None, site)]
        return [max(values) for values in zip(*costs, strict=True)]

    def record_budget(self, name: str, cost: list[float], is_spent: bool) -> None:
        """A cost never falls, whatever a site has forgotten."""
        self.update(name, cost=list(map(max, cost, self.cost_of(name) or cost)), is_spent=is_spent)

    def is_spent(self, name: str) -> bool:
        return bool(self.records.get(name, {}).get("is_spent"))

    def scores_of(self, weights_sha256: str) -> list[Sums]:
        scores = (record.get("scores") for record in self.records.values())
        return [one["sums"] for one in scores if one and one["weights_sha256"] == weights_sha256]

    def table(self) -> list[dict[str, Any]]:
        """A row for each site that has reported."""
        return [
            {"site": name, **{key: scores[key] for key in ("round", "examples", "epsilon")}, **pooled([scores["sums"]])}
            for name, record in sorted(self.records.items())
            if (scores := record.get("scores"))
        ]


def pooled(reports: list[Sums]) -> dict[str, float]:
    """Each metric over the examples of all reports: sum first, divide once."""
    metrics = dict.fromkeys(name for report in reports for name in report)
    pairs = {name: [report[name] for report in reports if name in report] for name in metrics}
    return {name: sum(total for total, _ in one) / sum(count for _, count in one) for name, one in pairs.items()}
