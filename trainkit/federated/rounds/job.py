"""A job's rounds: accepting updates, and closing a round into a checkpoint. No network code and no timers.

Whatever a method returns is already on disk, so a job that is reopened after a kill continues where it was.
"""

import math
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.base import files, units
from trainkit.base.console import say
from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_file, sha256_json
from trainkit.federated.group import CLAIMS, Group
from trainkit.federated.protocol import shards
from trainkit.federated.protocol.recipe import recipe_of
from trainkit.federated.protocol.secure_aggregation import MasksDiffer
from trainkit.federated.protocol.tickets import TaskTicket
from trainkit.federated.protocol.updates import Step, applied, decoded, encoded, vector_sha256, with_step
from trainkit.federated.protocol.weights import Arrays, Vector
from trainkit.federated.protocol.wire import Refusal
from trainkit.federated.rounds.aggregators import capped, combine, rule_of, shares, weighted
from trainkit.federated.rounds.calibration import Calibration, calibrated, replaced_values, uncalibrated
from trainkit.federated.rounds.validator import JobSetup, Validator
from trainkit.runs import rounds
from trainkit.runs.checkpoint import OPTIMIZER, WEIGHTS, Checkpoint, file_problem
from trainkit.runs.folder import RunFolder
from trainkit.runs.mirror import Mirror
from trainkit.runs.rounds import RoundFolder
from trainkit.runs.run import RunWriter
from trainkit.runs.sites import Sites
from trainkit.training import checkpointing
from trainkit.training.logger import Diverged
from trainkit.training.state import State
from trainkit.training.tensors import mapped_arrays, read_arrays, write_arrays

Entry = dict[str, Any]  # a line of a round's ledger
KEPT_BYTES = 2_000_000_000  # of rounds' files, unless federated.keep_rounds says otherwise
_SENT = ("scales", "buffers", "levels")


@dataclass(frozen=True)
class JobState:
    """A snapshot of a job. It is immutable and replaced whole, so another thread may read it at any time."""

    checkpoint: Checkpoint
    state: State  # its step is the open round
    weights: Vector
    sha256: str
    previous_sha256: str | None  # the weights to which `last_step` is to be added
    outer: Arrays
    calibration: Calibration | None  # what turns `weights` into the checkpoint's
    entries: tuple[Entry, ...] = ()  # of the open round

    @property
    def round(self) -> int:
        return self.state.step

    @property
    def accepted(self) -> list[Entry]:
        return [entry for entry in self.entries if "file" in entry]

    @property
    def last_step(self) -> Arrays | None:
        return {name: self.outer[name] for name in _SENT} if "levels" in self.outer else None


class Job:
    """The caller holds the run's lock, and lets one thread at a time change the job."""

    job_state: JobState

    def __init__(
        self, run: RunWriter, setup: JobSetup, mirror: Mirror | None = None, sites: Sites | None = None
    ) -> None:
        self.run, self.setup, self.mirror, self.sites = run, setup, mirror, sites or Sites(run.dir)
        self.steps: dict[str, Step] = {}  # it is replaced whole, as `job_state` is
        self.rules, self._validator = setup.config.job, Validator(setup)
        self.layout, self._store = self._validator.layout, RunFolder(run.dir).store
        self.recipe_id = sha256_json(recipe_of(setup))[:16]
        self.rollbacks: int = run.manifest.get("rollbacks", 0)
        if checkpoint := self._store.recover():
            self._make_current(self._load(checkpoint))
        else:
            run.update_manifest({"layout": self.layout.to_json()})
            self._save(self._validator.weights(), {}, None, {})
        self.regroup()
        folders = rounds.all_rounds(run.dir)
        self._spent = {
            repr(entry["task_id"]): entry for one in folders if one != self._open_folder for entry in one.entries()
        }
        self._spent |= {repr(entry["task_id"]): entry for entry in self.job_state.entries}
        self.history = [record for number in range(self.job_state.round) if (record := self._folder(number).record())]
        self.shard_use = Counter(update["shard"] for record in self.history for update in record["updates"])
        self._show_status()

    @property
    def is_done(self) -> bool:
        return self.ends_at(self.job_state.state)

    @property
    def is_full(self) -> bool:
        return len(self.job_state.accepted) >= self.rules.k

    @property
    def closes_at(self) -> float:
        """The time of the open round's deadline."""
        wait = math.inf if self.rules.waits_for_sites else self.rules.longest_wait
        return min((entry["ts"] + wait for entry in self.job_state.accepted), default=math.inf)

    @property
    def missing_sites(self) -> list[str]:
        """Those of `federated.sites` that have no update in the open round."""
        present = {entry.get("site") for entry in self.job_state.accepted}
        return [name for name in self.rules.sites or [] if name not in present]

    @property
    def awaited_sites(self) -> list[str]:
        return [name for name in self.missing_sites if self.rules.waits_for_sites and not self.sites.is_spent(name)]

    @property
    def is_out_of_budget(self) -> bool:
        """Whether the open round can never close, because its sites have spent their privacy budgets."""
        if self.rules.secure_aggregation:
            return any(map(self.sites.is_spent, self.missing_sites))
        names = self.rules.sites or [name for name, record in self.sites.records.items() if "cost" in record]
        return bool(names) and all(map(self.sites.is_spent, names)) and not self.job_state.accepted

    @property
    def frozen(self) -> list[memoryview]:
        """The bytes of the frozen parameters. A volunteer has to download them if they are pretrained."""
        return self._validator.frozen()

    def initial_weights(self) -> Vector:
        """For a task with a reference model, whose `build_model` gives the pretrained weights at any time."""
        return Validator(self.setup).weights()

    def weights_of(self, checkpoint: Checkpoint) -> Vector:
        return self._validator.weights(checkpoint.path / WEIGHTS)

    def regroup(self) -> None:
        """Assemble the group from the sites' keys. Updates that were masked for another group are set aside."""
        names = self.rules.sites or [] if self.rules.secure_aggregation else []
        records = {name: self.sites.records.get(name, {}) for name in names}
        members = {name: {key: record[key] for key in CLAIMS} for name, record in records.items() if "nonce" in record}
        self.unjoined = [name for name in names if name not in members]
        self.group = Group(members, self.rules.max_examples, self.rollbacks) if names and not self.unjoined else None
        if any(entry.get("group") != (self.group and self.group.id) for entry in self.job_state.entries):
            self._restart_round()

    def parse(self, form: Any, payload: memoryview) -> Arrays:
        forms = ("masked",) if self.rules.secure_aggregation else ("float32", "int8", "sparse")
        return decoded(self.layout, form, payload, forms)

    def spent(self, ticket: TaskTicket) -> Entry | None:
        return self._spent.get(repr(ticket.task_id))

    def has_seen(self, task_id: str) -> bool:
        return repr(task_id) in self._spent

    def check_fresh(self, ticket: TaskTicket, number: int, base: Any = None) -> None:
        """Refuse, without spending its ticket, an update that was not made from the open round's weights."""
        if ticket.dealt and ticket.dealt.rollbacks != self.rollbacks:
            raise Refusal(401, "The ticket is void: the job has been rolled back since it was issued. Get a new one.")
        current = self.job_state
        if (
            number != current.round
            or base not in (None, current.sha256)
            or (ticket.dealt and ticket.dealt.round != number)
        ):
            raise Refusal(
                409, f"The round is stale: round {current.round} is open, with other weights. Fetch them again."
            )
        if (site := ticket.dealt and ticket.dealt.site) and any(one.get("site") == site for one in current.accepted):
            raise Refusal(409, f"{site} has an update in this round already, and a site counts once.")
        if self.rules.secure_aggregation and not (self.group and ticket.dealt and ticket.dealt.group == self.group.id):
            raise Refusal(409, "The group of sites has changed, so the round starts again.")

    def submit(self, ticket: TaskTicket, read: Callable[[], Arrays]) -> Entry:
        """Spend a ticket on the update that `read` returns. The entry has `file`, or `refusal` if a check failed."""
        current, assignment = self.job_state, ticket.dealt
        entry: Entry = {
            "task_id": ticket.task_id,
            "user": ticket.user,
            "round": current.round,
            "start": current.checkpoint.name,
        }
        entry |= {"volunteer": assignment and assignment.volunteer, "shard": assignment and assignment.shard}
        if assignment:
            entry |= assignment.model_dump(include={"site", "examples", "group"}, exclude_none=True)
        if self.rules.local_data:
            entry["shard"] = None
        try:
            if "masked" in (update := read()):  # nothing can be learnt of it, so nothing can be checked
                entry |= dict.fromkeys(["distance", "val_loss", "val_acc"])
            else:
                entry |= self._check(applied(update, current.weights))
        except InputError as refusal:
            entry["refusal"] = str(refusal)
        else:
            entry |= self._store_update(update) | {"examples": entry.get("examples") or self._examples(entry["shard"])}
            entry["closes"] = len(current.accepted) + 1 >= self.rules.k
            entry["is_last"] = entry["closes"] and current.round + 1 >= self.rules.rounds
        entry["ts"] = round(time.time(), 3)
        self._open_folder.add(entry)
        self._spent[repr(ticket.task_id)] = entry
        self.job_state = replace(current, entries=(*current.entries, entry))
        return entry

    def close(
        self, reason: str, row: dict[str, Any] | None = None, write_extra: Callable[[Path], None] = lambda _: None
    ) -> dict[str, Any]:
        """Combine the open round's updates into the next checkpoint, and return the round's record.

        `row` goes into the metrics, and `write_extra` may add files to the checkpoint.
        """
        current, folder = self.job_state, self._open_folder
        if self.is_done:
            raise InputError(
                f"{self.run.run_id} is done. To continue: trainkit resume {self.run.run_id} federated.rounds=N"
            )
        if not current.accepted:
            raise InputError(f"Round {current.round} has no update yet, so there is nothing to combine.")
        if self.rules.secure_aggregation and self.missing_sites:
            raise InputError(
                f"Round {current.round} waits for {', '.join(self.missing_sites)}, and the others' updates cannot be "
                f"unmasked. To go on with other sites: trainkit resume {self.run.run_id} federated.sites=A,B,C"
            )
        updates = sorted(
            current.accepted, key=lambda entry: (repr(entry["shard"]), repr(entry["user"]), repr(entry["task_id"]))
        )
        if self.rules.local_data:  # the ledger keeps the claims
            counts = capped([entry["examples"] for entry in updates], self.rules.max_examples)
            updates = [entry | {"examples": count} for entry, count in zip(updates, counts, strict=True)]
        rule = rule_of(self.rules, current.round, self._validator.hidden_matrices)
        factors = shares(
            self.rules.aggregator, *([entry[key] for entry in updates] for key in ("examples", "distance"))
        )
        vectors, counted = self._read_updates(updates, factors)
        outcome = combine(rule, current.weights, self.layout.trained, vectors, counted, current.outer)
        del vectors
        shown = ("task_id", "user", "shard", "examples", "distance", "val_loss", "file", "bytes")
        record = {
            "round": current.round,
            "closed_by": reason,
            "ts": round(time.time(), 3),
            "rule": rule,
            "start": {"generation": current.checkpoint.name, "weights_sha256": current.sha256},
            "updates": [
                {key: one[key] for key in shown} | {"share": share} for one, share in zip(updates, factors, strict=True)
            ],
            "refused": [
                {key: entry[key] for key in ("user", "refusal")} for entry in current.entries if "refusal" in entry
            ],
            "files": self._store_start() | {entry["file"]: entry["sha256"] for entry in updates},
        }
        row = {**(row or {}), "updates": len(updates)}
        if not self.rules.secure_aggregation:
            row["update_norm"] = float(np.median([entry["distance"] for entry in updates]))
        self._save(outcome.weights, outcome.outer, record, row, write_extra)
        self.history.append(folder.record())
        self._prune(sum(entry["bytes"] for entry in updates) + 8 * self.layout.size)
        self._show_status()
        return self.history[-1]

    def ends_at(self, state: State) -> bool:
        return state.step >= self.rules.rounds or state.is_out_of_patience(self.setup.config.train)

    @property
    def _open_folder(self) -> RoundFolder:
        return self._folder(self.job_state.round)

    def _folder(self, number: int) -> RoundFolder:
        return RoundFolder.of(self.run.dir, number)

    def _read_updates(self, entries: list[Entry], factors: list[float]) -> tuple[list[Vector], list[float]]:
        """The sum of masked updates gets the checks that each of them could not."""
        current, stored = self.job_state, [mapped_arrays(self._open_folder.path / one["file"]) for one in entries]
        try:
            vectors, factors = weighted(stored, factors, current.weights)
            if self.rules.secure_aggregation:
                self._check(vectors[0])
        except (MasksDiffer, InputError) as error:
            del stored
            self._restart_round()
            raise Diverged(f"Round {current.round}'s sum is refused. {error} `trainkit resume` tries again.") from None
        return vectors, factors

    def _check(self, update: Vector) -> dict[str, Any]:
        current = self.job_state
        return self._validator.check_update(update, current.weights, current.state.metrics["val_loss"])

    def _restart_round(self) -> None:
        rounds.set_aside(self._open_folder)
        self.job_state = replace(self.job_state, entries=())

    def _make_current(self, job_state: JobState) -> None:
        """First record how a volunteer gets from the previous weights to these, without downloading them whole."""
        if job_state.round == 0:
            self.steps = {vector_sha256(job_state.weights): Step(0, job_state.sha256, "same", [])}
        elif (sent := job_state.last_step) and job_state.previous_sha256:
            step = Step(job_state.round, job_state.sha256, *encoded(sent, self.rules.compress))
            self.steps = with_step(self.steps, job_state.previous_sha256, step, most_bytes=2 * self.layout.size)
        self.job_state = job_state

    def _examples(self, shard: int | None) -> float:
        """An update's weight in the mean. An outside issuer's ticket names no shard, so it counts as an average one."""
        if shard is None:
            return self.setup.task.train_size / self.rules.shards
        return len(shards.members(self.setup.prepared, self.setup.config, shard))

    def _store_update(self, update: Arrays) -> dict[str, Any]:
        taken = {entry["file"] for entry in self.job_state.accepted}
        name = next(name for n in range(len(taken) + 1) if (name := f"{n}.safetensors") not in taken)
        files.make_folder(self._open_folder.path)
        with files.replacing(self._open_folder.path / name) as scratch, ThreadPoolExecutor(1) as pool:
            write_arrays(scratch, update)
            sha256 = pool.submit(sha256_file, scratch)  # in parallel with the fsync
            files.fsync(scratch)
        return {"file": name, "sha256": sha256.result(), "bytes": sum(part.nbytes for part in update.values())}

    def _store_start(self) -> dict[str, str]:
        """Hard-link the starting weights into the round's folder, to outlive their checkpoint. Returns the hashes."""
        checkpoint, folder = self.job_state.checkpoint, self._open_folder.path
        files.remove(folder / rounds.START)
        with files.replacing(folder / rounds.START) as scratch:
            scratch.mkdir()
            for name in (WEIGHTS, OPTIMIZER):
                files.link_or_copy(checkpoint.path / name, scratch / name)
        hashes = {f"{rounds.START}/{name}": checkpoint.receipt()["files"][name] for name in (WEIGHTS, OPTIMIZER)}
        return hashes | {rounds.LEDGER: sha256_file(folder / rounds.LEDGER)}

    def _save(
        self,
        weights: Vector,
        outer: Arrays,
        record: dict[str, Any] | None,
        row: dict[str, Any],
        write_extra: Callable[[Path], None] = lambda _: None,
    ) -> None:
        """Evaluate the weights and save them as the current checkpoint. With no `record`, they are the initial ones."""
        run, config = self.run, self.setup.config
        calibration = self._validator.calibrate(weights) if record else None
        if record and calibration:
            record = record | {"calibration": calibration}
        sums, metrics = self._validator.evaluate(calibrated(weights, calibration))
        if record and not (
            np.isfinite(weights).all() and metrics["val_loss"] <= min(self.setup.task.loss_ceiling, 1e300)
        ):
            raise Diverged(
                f"Round {record['round']} diverged: its validation loss would be {metrics['val_loss']:.4g}, so it was "
                "not saved. Resume with a lower federated.outer_lr, or a robust federated.aggregator."
            )
        state = (self.job_state.state.stepped() if record else State()).scored(
            self.setup.task, sums, config.train.metric, covers_all=False
        )
        if config.model.pretrained and not record:
            state = replace(state, before=state.metrics)
        if self.ends_at(state):
            state = state.measured(self.setup.task, self._validator.full_sums(sums), covers_all=True)

        def write(folder: Path) -> None:
            self._validator.write(folder / WEIGHTS)
            write_arrays(folder / OPTIMIZER, outer | replaced_values(weights, calibration))
            write_extra(folder)

        run.append([{"step": state.step, "t": round(run.seconds, 3), **row, **state.metrics}])
        self._validator.store_predictions(run.dir, state.step, is_last=self.ends_at(state))
        checkpoint = checkpointing.save(run, config, state, self.setup.assets, write, {"round": record})
        previous = record["start"]["weights_sha256"] if record else None
        if record:  # first, because the next round's turns are assigned as soon as job_state is replaced
            self.shard_use.update(update["shard"] for update in record["updates"])
        sha256 = checkpoint.info()["weights_sha256"]
        self._make_current(JobState(checkpoint, state, weights, sha256, previous, outer, calibration))
        if record:
            self._folder(record["round"]).write_record(checkpoint)
        if self.mirror:
            self.mirror.saved(checkpoint)

    def _load(self, checkpoint: Checkpoint) -> JobState:
        rounds.align(self.run.dir, checkpoint)
        info, folder = checkpoint.info(), self._folder(checkpoint.step)
        if folder.path.is_dir():
            files.remove_unfinished(folder.path)
        entries = []
        for entry in folder.entries():
            if "file" in entry and (problem := file_problem(folder.path, entry["file"], entry["sha256"])):
                say(f"Round {checkpoint.step}: {problem}, so {entry['user']}'s update is left out until sent again.")
            else:
                entries.append(entry)
        previous = info["round"] and info["round"]["start"]["weights_sha256"]
        calibration = (info["round"] or {}).get("calibration")
        outer = read_arrays(checkpoint.path / OPTIMIZER)
        weights = uncalibrated(self.weights_of(checkpoint), outer)
        state = State.from_info(info)
        return JobState(
            checkpoint, state, weights, info["weights_sha256"], previous, outer, calibration, tuple(entries)
        )

    def _prune(self, bytes_per_round: int) -> None:
        self._store.prune(self.setup.config.train.keep, self.mirror.lacks if self.mirror else lambda _: False)
        keep = self.rules.keep_rounds or max(1, KEPT_BYTES // bytes_per_round)
        if keep == "all":
            return
        for folder in map(self._folder, range(self.job_state.round - keep)[::-1]):
            if folder.is_pruned or not folder.path.is_dir():
                break
            folder.prune()
            if folder.number == 0 and self.rules.keep_rounds is None:
                say(f"Only the last {units.plural(keep, 'round')} keep their updates. federated.keep_rounds sets that.")

    def _show_status(self) -> None:
        state = self.job_state.state
        self.run.set_status(step=state.step, total_steps=self.rules.rounds, val_loss=state.metrics["val_loss"])
