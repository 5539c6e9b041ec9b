"""sweep.json: the sweeps that a run is a trial of, and why a search dropped it.

It is a file of its own, since a sweep also takes runs that have ended, or that another process holds.
"""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from trainkit.base import files

FILE = "sweep.json"
SCHEMA = 1


@dataclass(frozen=True)
class Dropped:
    step: int | None  # None: at its end
    metric: str
    value: float  # the mean over the setting's seeds and folds
    rank: int  # among the settings that had got as far by then
    of: int
    kept: int  # how many of those could go on


@dataclass(frozen=True)
class Membership:
    title: str  # the sweep's config and arguments
    is_search: bool
    metric: str  # as `--metric` takes it
    dropped: Dropped | None = None


def memberships(run_dir: Path) -> dict[str, Membership]:
    """By the sweep's id, the latest last. An entry that cannot be read is left out."""
    found = {}
    entries = files.read_json(run_dir / FILE).get("sweeps")
    for sweep_id, entry in entries.items() if isinstance(entries, dict) else ():
        with suppress(TypeError, KeyError):
            found[sweep_id] = Membership(**entry | {"dropped": entry["dropped"] and Dropped(**entry["dropped"])})
    return found


def latest_metric(run_dir: Path) -> str | None:
    return files.read_json(run_dir / FILE).get("metric")


def dropped_by_search(run_dir: Path) -> Dropped | None:
    """By the latest sweep that took it."""
    return next((own.dropped for own in reversed(memberships(run_dir).values())), None)


def remember(run_dir: Path, sweep_id: str, membership: Membership) -> None:
    earlier = memberships(run_dir)
    if list(earlier.items())[-1:] == [(sweep_id, membership)]:
        return
    others = {name: own for name, own in earlier.items() if name != sweep_id}
    entries = {name: asdict(own) for name, own in (others | {sweep_id: membership}).items()}
    with suppress(OSError):  # such as a colleague's run
        files.write_json(run_dir / FILE, {"schema": SCHEMA, "metric": membership.metric, "sweeps": entries})
