"""What a run looks like from a tracker, and what each tracker's module has to provide."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Protocol

from trainkit.base.hashing import sha256_json
from trainkit.config.published import published
from trainkit.runs import sweeps
from trainkit.runs.folder import RunFolder
from trainkit.runs.metrics_log import Row


@dataclass(frozen=True)
class Description:
    """All that is sent beside the metrics. It holds no path, host, note, error message or example."""

    id: str  # the same on every machine. A run's own id is unique only within its folder.
    name: str
    group: str
    started_at: float
    config: dict[str, Any]
    labels: list[str]  # the config's `tags`
    tags: dict[str, str]

    @staticmethod
    def of(run: RunFolder) -> "Description":
        manifest = run.manifest
        origin = [manifest["run_id"], manifest["started_at"], manifest["host"], manifest["attempts"][0]["config"]]
        config = published(run.config)
        tags = {"run_id": manifest["run_id"], "kind": run.kind, "code_commit": manifest["code_commit"]}
        if memberships := sweeps.memberships(run.path):
            tags["sweep"] = list(memberships)[-1]
        started_at = datetime.fromisoformat(manifest["started_at"]).timestamp()
        return Description(
            sha256_json(origin)[:20], manifest["run_id"], config["name"], started_at, config, config["tags"], tags
        )


class RemoteRun(Protocol):
    """Its constructor finds the tracker's run for a description, or makes it. Any call may raise, or hang."""

    position: str | None  # as `add` was last given it, on whatever machine
    url: str | None

    def describe(self, description: Description) -> None: ...

    def add(self, rows: list[Row], position: str) -> None: ...

    def replace(self) -> None:
        """Mark this run as undone, and go on in an empty one."""

    def end(self, state: str, step: int, figures: dict[str, float]) -> None: ...


def numbers_in(row: Row) -> dict[str, float]:
    return {name: value for name, value in row.items() if name not in ("step", "t") and isinstance(value, int | float)}


def final_figures(run: RunFolder) -> dict[str, float]:
    """Of the checkpoint that commands use, which is not always the last. Empty until the run is complete."""
    if run.manifest["state"] != "completed":
        return {}
    test = run.scores.get("test", {}).get("figures", {})
    figures = run.figures | {f"test_{name.removeprefix('val_').removeprefix('test_')}": test[name] for name in test}
    return {f"final/{name}": value for name, value in numbers_in(figures).items()}
