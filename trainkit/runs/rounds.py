"""rounds/: a federated job's record of each round, and the files from which the round can be recomputed.

rounds/00012/ledger.jsonl      a line for each update received, accepted or refused
             0.safetensors     an accepted update, named by its line
             start/            the weights and the outer state that the round began with
             round.json        written when it closes, and kept for ever
rounds/set-aside/              rounds that a rollback undid, or that were started again
"""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainkit.base import files
from trainkit.base.hashing import sealed
from trainkit.runs.checkpoints.checkpoint import Checkpoint, file_problem
from trainkit.runs.metrics_log import MetricsWriter

SCHEMA = 2
FOLDER, SET_ASIDE = "rounds", "set-aside"
LEDGER, RECORD, START, PRUNED = "ledger.jsonl", "round.json", "start", "pruned"


@dataclass(frozen=True)
class RoundFolder:
    path: Path

    @staticmethod
    def of(run_dir: Path, number: int) -> "RoundFolder":
        return RoundFolder(run_dir / FOLDER / f"{number:05}")

    @property
    def number(self) -> int:
        return int(self.path.name.partition("-")[0])

    @property
    def is_pruned(self) -> bool:
        return (self.path / PRUNED).exists()

    def entries(self) -> list[dict[str, Any]]:
        """The ledger. A ticket has two lines only if the first was never acknowledged, so the last counts."""
        try:
            lines = (self.path / LEDGER).read_bytes().split(b"\n")[:-1]
        except FileNotFoundError:
            return []
        by_ticket = {}
        for line in lines:
            try:
                entry = json.loads(line)
            except ValueError:
                continue
            if isinstance(entry, dict) and entry == sealed(entry):
                by_ticket[repr(entry["task_id"])] = entry
        return list(by_ticket.values())

    def add(self, entry: dict[str, Any]) -> None:
        """It is on the disk when this returns."""
        files.make_folder(self.path)
        ledger, is_new = self.path / LEDGER, not (self.path / LEDGER).exists()
        writer = MetricsWriter(ledger)
        writer.append([sealed({"schema": SCHEMA, **entry})])
        writer.sync()
        if is_new:
            files.fsync(self.path)

    def record(self) -> dict[str, Any]:
        """{} if the round is open, or its record is damaged."""
        record = files.read_json(self.path / RECORD)
        if record != sealed(record):
            return {}
        files.check_schema(record, SCHEMA, self.path / RECORD)
        return record

    def write_record(self, made: Checkpoint) -> None:
        """The checkpoint holds the whole record, so a crash between the save and this loses nothing."""
        info = made.info()
        result = {"generation": made.name, "weights_sha256": info["weights_sha256"], **info["figures"]}
        files.make_folder(self.path)
        files.write_json(self.path / RECORD, sealed({"schema": SCHEMA, **info["round"], "result": result}))

    def problems(self) -> list[str]:
        """Every problem with a closed round. It hashes all the files."""
        if not (record := self.record()):
            return [f"{RECORD} {'has changed since it was written' if (self.path / RECORD).exists() else 'is missing'}"]
        found = {name: file_problem(self.path, name, sha256) for name, sha256 in record["files"].items()}
        return [problem for name, problem in found.items() if problem and (name == LEDGER or not self.is_pruned)]

    def prune(self) -> None:
        """Keep only the record and the ledger."""
        if not self.is_pruned:
            files.write_bytes(self.path / PRUNED, b"")
        for path in [self.path / START, *self.path.glob("*.safetensors")]:
            files.remove(path)


def all_rounds(run_dir: Path) -> list[RoundFolder]:
    """Including the rounds that a rollback undid."""
    paths = [*run_dir.glob(f"{FOLDER}/{SET_ASIDE}/[0-9]*"), *run_dir.glob(f"{FOLDER}/[0-9]*")]
    return [RoundFolder(path) for path in sorted(paths) if path.is_dir() and path.name.partition("-")[0].isdecimal()]


def align(run_dir: Path, current: Checkpoint) -> None:
    """Make rounds/ hold the rounds that led to `current`, and move the others to set-aside/. It is crash-safe."""
    folders = all_rounds(run_dir)
    by_result = {record["result"]["generation"]: (one, record) for one in folders if (record := one.record())}
    if current.step and current.name not in by_result:
        last = RoundFolder.of(run_dir, current.step - 1)
        if not (last.path / RECORD).exists():
            last.write_record(current)
            by_result[current.name] = (last, last.record())
    wanted, name = {}, current.name
    while name in by_result:
        folder, record = by_result.pop(name)
        wanted[folder.number], name = folder, record["start"]["generation"]
    for live in (one for one in folders if one.path.parent.name == FOLDER):
        is_open = live.number == current.step and not (live.path / RECORD).exists()
        if is_open and all(entry["start"] == current.name for entry in live.entries()):
            continue
        if live.number >= current.step or wanted.get(live.number, live) != live:
            set_aside(live)
    for number, folder in wanted.items():
        if folder != (place := RoundFolder.of(run_dir, number)):
            files.rename(folder.path, place.path)


def set_aside(folder: RoundFolder) -> None:
    files.make_folder(undone_folder := folder.path.parent / SET_ASIDE)
    names = (undone_folder / f"{folder.path.name}-{number}" for number in itertools.count(1))
    files.rename(folder.path, next(name for name in names if not name.exists()))
