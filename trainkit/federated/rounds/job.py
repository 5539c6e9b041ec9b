"""The rules of a round: which updates it accepts, and how it closes into a checkpoint. No network code and no timers.

Whatever a method returns is already on disk, so a job that is reopened after a kill continues where it was.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_json
from trainkit.federated.protocol import shards
from trainkit.federated.protocol.recipe import recipe_of
from trainkit.federated.protocol.secure_aggregation import MasksDiffer
from trainkit.federated.protocol.site_reports import capped_examples
from trainkit.federated.protocol.tickets import TaskTicket
from trainkit.federated.protocol.updates import WeightStep, applied, encoded, vector_sha256, with_step
from trainkit.federated.protocol.weights import Arrays
from trainkit.federated.protocol.wire import Refusal
from trainkit.federated.rounds.aggregators import Outcome, combine, rule_of, shares, weighted
from trainkit.federated.rounds.checkpoints import JobCheckpoints, JobState, WriteExtra, is_finished
from trainkit.federated.rounds.history import RoundHistory, new_record
from trainkit.federated.rounds.ledger import Entry, Ledger, store_update
from trainkit.federated.rounds.roster import Roster
from trainkit.federated.rounds.setup import JobSetup
from trainkit.federated.rounds.validator import Validator
from trainkit.runs.mirrors.mirror import Mirror
from trainkit.runs.rounds import RoundFolder, set_aside
from trainkit.runs.run import RunWriter
from trainkit.runs.sites import Sites
from trainkit.training.logger import Diverged
from trainkit.training.tensor_files import mapped_arrays


class Job:
    """The caller holds the run's lock, and lets one thread at a time change the job."""

    state: JobState

    def __init__(
        self, run: RunWriter, setup: JobSetup, mirror: Mirror | None = None, sites: Sites | None = None
    ) -> None:
        self.run = run
        self.setup = setup
        self.rules = setup.config.job
        self.roster = Roster(run, self.rules, sites or Sites(run.dir))
        self.validator = Validator(setup)
        self.spec = self.validator.spec
        self.recipe_id = sha256_json(recipe_of(setup.config, setup.assets))[:16]
        self.rollbacks: int = run.manifest.get("rollbacks", 0)
        self.steps: dict[str, WeightStep] = {}  # by the weights that each starts from; replaced whole, as `state` is
        self._mirror = mirror
        self._checkpoints = JobCheckpoints(run, setup, self.validator)
        loaded = self._checkpoints.load()
        self._make_current(loaded or self._checkpoints.save_initial())
        if mirror and not loaded:
            mirror.saved(self.state.checkpoint)
        self.regroup()
        self.ledger = Ledger(run.dir, self.state.round, self.state.entries)
        self.history = RoundHistory(run.dir, self.rules, self.state.round)
        self._show_status()

    @property
    def is_done(self) -> bool:
        return is_finished(self.setup.config, self.state.progress)

    @property
    def is_full(self) -> bool:
        return len(self.state.accepted) >= self.rules.k

    @property
    def closes_at(self) -> float:
        """The time of the open round's deadline."""
        wait = math.inf if self.rules.waits_for_sites else self.rules.longest_wait
        return min((entry["ts"] + wait for entry in self.state.accepted), default=math.inf)

    def regroup(self) -> None:
        """Assemble the group of sites again. Updates that were masked for another group are set aside."""
        self.roster.assemble_group(self.rollbacks)
        if any(entry.get("group") != self.roster.group_id for entry in self.state.entries):
            self._restart_round()

    def check_fresh(self, ticket: TaskTicket, round_number: int, base_sha256: Any = None) -> None:
        """Refuse, without spending its ticket, an update that was not made from the open round's weights."""
        state = self.state
        assignment = ticket.dealt
        if assignment and assignment.rollbacks != self.rollbacks:
            raise Refusal(401, "The ticket is void: the job has been rolled back since it was issued. Get a new one.")
        assigned_round = assignment.round if assignment else round_number
        if not round_number == assigned_round == state.round or base_sha256 not in (None, state.sha256):
            raise Refusal(
                409, f"The round is stale: round {state.round} is open, with other weights. Fetch them again."
            )
        site = assignment.site if assignment else None
        if site and any(entry.get("site") == site for entry in state.accepted):
            raise Refusal(409, f"{site} has an update in this round already, and a site counts once.")
        group_id = assignment.group if assignment else None
        if self.rules.secure_aggregation and not (group_id and group_id == self.roster.group_id):
            raise Refusal(409, "The group of sites has changed, so the round starts again.")

    def submit(self, ticket: TaskTicket, read: Callable[[], Arrays]) -> Entry:
        """Spend a ticket on the update that `read` returns. The entry has `file`, or `refusal` if a check failed."""
        state = self.state
        entry = self._new_entry(ticket)
        try:
            update = read()
            if "masked" in update:  # nothing can be learnt of it, so nothing can be checked
                entry |= dict.fromkeys(["distance", "val_loss", "val_acc"])
            else:
                entry |= self.validator.check_update(applied(update, state.weights), state.weights, state.val_loss)
        except InputError as refusal:
            entry["refusal"] = str(refusal)
        else:
            entry |= store_update(self._open_folder, update, state.accepted)
            entry["examples"] = entry.get("examples") or self._examples_in(entry["shard"])
            entry["closes"] = len(state.accepted) + 1 >= self.rules.k
            entry["is_last"] = entry["closes"] and state.round + 1 >= self.rules.rounds
        entry["ts"] = round(time.time(), 3)
        self.ledger.add(entry)
        self.state = replace(state, entries=(*state.entries, entry))
        return entry

    def close(
        self, reason: str, row: dict[str, Any] | None = None, write_extra: WriteExtra | None = None
    ) -> dict[str, Any]:
        """Combine the open round's updates into the next checkpoint, and return the round's record.

        `row` goes into the metrics, and `write_extra` may add files to the checkpoint.
        """
        state = self.state
        folder = self._open_folder
        updates = self._updates_to_combine()
        rule = rule_of(self.rules, state.round, self.validator.hidden_matrices, self.validator.densities)
        distances = [update["distance"] for update in updates]
        factors = shares(self.rules.aggregator, [update["examples"] for update in updates], distances)
        outcome = self._combine(rule, updates, factors)

        record = new_record(state, folder, reason, rule, updates, factors)
        row = {**(row or {}), "updates": len(updates)}
        if not self.rules.secure_aggregation:
            row["update_norm"] = float(np.median(distances))
        progress = state.progress.stepped()
        saved = self._checkpoints.save(progress, outcome.weights, outcome.outer, record, row, write_extra)
        # First, because the next round's turns are assigned as soon as `state` is replaced.
        self.history.shard_use.update(update["shard"] for update in updates)
        self._make_current(saved)
        self.history.add(folder, saved.checkpoint)
        if self._mirror:
            self._mirror.saved(saved.checkpoint)

        self._checkpoints.prune(self._mirror)
        start_bytes = 8 * self.spec.size  # the weights and the outer momentum
        self.history.prune(saved.round, start_bytes + sum(update["bytes"] for update in updates))
        self._show_status()
        return self.history.records[-1]

    @property
    def _open_folder(self) -> RoundFolder:
        return RoundFolder.of(self.run.dir, self.state.round)

    def _new_entry(self, ticket: TaskTicket) -> Entry:
        assignment = ticket.dealt
        entry: Entry = {
            "task_id": ticket.task_id,
            "user": ticket.user,
            "round": self.state.round,
            "start": self.state.checkpoint.name,
            "volunteer": assignment.volunteer if assignment else None,
            "shard": assignment.shard if assignment and not self.rules.local_data else None,
        }
        if assignment:
            entry |= assignment.model_dump(include={"site", "examples", "group"}, exclude_none=True)
        return entry

    def _examples_in(self, shard: int | None) -> float:
        """An update's weight in the mean. An outside issuer's ticket names no shard, so it counts as an average one."""
        if shard is None:
            return self.setup.task.train_size / self.rules.shards
        return len(shards.members(self.setup.prepared, self.setup.config, shard))

    def _updates_to_combine(self) -> list[Entry]:
        """In an order that does not depend on when they arrived. Raises if the round cannot close."""
        state = self.state
        run_id = self.run.run_id
        if self.is_done:
            raise InputError(f"{run_id} is done. To continue: trainkit resume {run_id} federated.rounds=N")
        if not state.accepted:
            raise InputError(f"Round {state.round} has no update yet, so there is nothing to combine.")
        if self.rules.secure_aggregation and (missing := self.roster.missing(state)):
            raise InputError(
                f"Round {state.round} waits for {', '.join(missing)}, and the others' updates cannot be "
                f"unmasked. To go on with other sites: trainkit resume {run_id} federated.sites=A,B,C"
            )
        updates = sorted(state.accepted, key=lambda entry: [repr(entry[key]) for key in ("shard", "user", "task_id")])
        if not self.rules.local_data:
            return updates
        counts = capped_examples([entry["examples"] for entry in updates], self.rules.max_examples)
        # Copies, so that the ledger keeps the claims.
        return [entry | {"examples": count} for entry, count in zip(updates, counts, strict=True)]

    def _combine(self, rule: dict[str, Any], updates: list[Entry], factors: list[float]) -> Outcome:
        """The sum of masked updates gets the checks that each of them could not."""
        state = self.state
        stored = [mapped_arrays(self._open_folder.path / update["file"]) for update in updates]
        try:
            vectors, factors = weighted(stored, factors, state.weights)
            if self.rules.secure_aggregation:
                self.validator.check_update(vectors[0], state.weights, state.val_loss)
        except (MasksDiffer, InputError) as error:
            del stored  # unmap the files before their folder is moved
            self._restart_round()
            raise Diverged(f"Round {state.round}'s sum is refused. {error} `trainkit resume` tries again.") from None
        return combine(rule, state.weights, self.spec.parameter_count, vectors, factors, state.outer)

    def _restart_round(self) -> None:
        set_aside(self._open_folder)
        self.state = replace(self.state, entries=())

    def _make_current(self, state: JobState) -> None:
        """First record how a volunteer gets from the previous weights to these, without downloading them whole."""
        if state.round == 0:
            self.steps = {vector_sha256(state.weights): WeightStep(0, state.sha256, "same", [])}
        elif state.last_step and state.previous_sha256:
            step = WeightStep(state.round, state.sha256, *encoded(state.last_step, self.rules.compress))
            self.steps = with_step(self.steps, state.previous_sha256, step, max_bytes=2 * self.spec.size)
        self.state = state

    def _show_status(self) -> None:
        self.run.set_status(step=self.state.round, total_steps=self.rules.rounds, val_loss=self.state.val_loss)
