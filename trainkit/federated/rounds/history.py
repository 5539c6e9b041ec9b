"""A job's closed rounds: the record of each, and which of them keep their files."""

import time
from collections import Counter
from pathlib import Path
from typing import Any

from trainkit.base import files, units
from trainkit.base.console import say
from trainkit.base.hashing import sha256_file
from trainkit.config.federated import FederatedConfig
from trainkit.federated.rounds.checkpoints import JobState
from trainkit.federated.rounds.ledger import Entry
from trainkit.runs.checkpoints.checkpoint import OPTIMIZER, WEIGHTS, Checkpoint
from trainkit.runs.rounds import LEDGER, START, RoundFolder

KEPT_BYTES = 2_000_000_000  # of rounds' files, unless federated.keep_rounds says otherwise
_RECORDED = ("task_id", "user", "shard", "examples", "distance", "val_loss", "file", "bytes")  # of an update


class RoundHistory:
    def __init__(self, run_dir: Path, rules: FederatedConfig, open_round: int) -> None:
        self._run_dir = run_dir
        self._keep_rounds = rules.keep_rounds
        records = (RoundFolder.of(run_dir, number).record() for number in range(open_round))
        self.records = [record for record in records if record]
        self.shard_use = Counter(update["shard"] for record in self.records for update in record["updates"])

    def add(self, folder: RoundFolder, result: Checkpoint) -> None:
        """Write the record of a round from the checkpoint that it made."""
        folder.write_record(result)
        self.records.append(folder.record())

    def prune(self, open_round: int, bytes_per_round: int) -> None:
        """Delete the updates of old rounds. Their records stay."""
        keep = self._keep_rounds or max(1, KEPT_BYTES // bytes_per_round)
        if keep == "all":
            return
        for number in reversed(range(open_round - keep)):
            folder = RoundFolder.of(self._run_dir, number)
            if folder.is_pruned or not folder.path.is_dir():
                break
            folder.prune()
            if number == 0 and self._keep_rounds is None:
                say(f"Only the last {units.plural(keep, 'round')} keep their updates. federated.keep_rounds sets that.")


def new_record(
    state: JobState,
    folder: RoundFolder,
    closed_by: str,
    rule: dict[str, Any],
    updates: list[Entry],
    shares: list[float],
) -> dict[str, Any]:
    """The open round's record, still without its result. This links the round's starting weights into `folder`."""
    refused = [entry for entry in state.entries if "refusal" in entry]
    return {
        "round": state.round,
        "closed_by": closed_by,
        "ts": round(time.time(), 3),
        "rule": rule,
        "start": {"generation": state.checkpoint.name, "weights_sha256": state.sha256},
        "updates": [
            {key: update[key] for key in _RECORDED} | {"share": share}
            for update, share in zip(updates, shares, strict=True)
        ],
        "refused": [{"user": entry["user"], "refusal": entry["refusal"]} for entry in refused],
        "files": {
            **_link_start(state.checkpoint, folder.path),
            LEDGER: sha256_file(folder.path / LEDGER),
            **{update["file"]: update["sha256"] for update in updates},
        },
    }


def _link_start(checkpoint: Checkpoint, folder: Path) -> dict[str, str]:
    """Hard-link the starting weights into the round's folder, to outlive their checkpoint. Returns the hashes."""
    files.remove(folder / START)
    with files.replacing(folder / START) as scratch:
        scratch.mkdir()
        for name in (WEIGHTS, OPTIMIZER):
            files.link_or_copy(checkpoint.path / name, scratch / name)
    return {f"{START}/{name}": checkpoint.receipt()["files"][name] for name in (WEIGHTS, OPTIMIZER)}
