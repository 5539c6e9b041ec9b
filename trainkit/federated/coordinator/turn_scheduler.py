"""Assigns a round's turns, so that nobody computes an update that the round does not need.

A turn is one volunteer's right to train on one shard in one round. With no turn held, a round can close early.
"""

import collections
import math
import secrets
import threading
from dataclasses import dataclass, replace

from trainkit.base import units
from trainkit.config.federated import DEFAULT_DEADLINE
from trainkit.federated.rounds.checkpoints import JobState, is_finished
from trainkit.federated.rounds.job import Job

# All in seconds.
REFUSED_WAIT = 30.0  # before a volunteer whose update was refused gets another turn in the round
MIN_RESERVATION = 10.0  # for which a turn is reserved for a client that sends no heartbeats
PRESENCE_WINDOW = 30.0  # since a volunteer last asked, within which it counts as present
HEARTBEAT_EVERY = 2.0
HEARTBEAT_TIMEOUT = 15.0  # without a heartbeat, after which a turn is free. A client retries at least every 10.
IDLE_WAIT = 5.0  # with no turn held, after which a round that has an update closes


@dataclass(frozen=True)
class Turn:
    task_id: str
    shard: int
    repeat: int  # how many volunteers were assigned this shard before, in this round
    since: float
    heard_at: float | None = None  # its last heartbeat; None if its volunteer sends none

    @property
    def expires_at(self) -> float:
        return math.inf if self.heard_at is None else self.heard_at + HEARTBEAT_TIMEOUT


class TurnScheduler:
    """Its state is only in memory. After a restart more volunteers may train than are needed, and nothing is lost."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # routes hand out turns, and another thread closes rounds
        self._round = ""  # the checkpoint that the turns are for
        self._turns: dict[str, Turn] = {}  # by volunteer. An expired turn stays, since its heartbeats may resume.
        self._times_assigned: collections.Counter[int] = collections.Counter()
        self._durations: collections.deque[float] = collections.deque(maxlen=50)  # of the latest turns, in seconds
        self._seen: dict[str, float] = {}
        self._left: dict[str, float] = {}
        self._busy_until = 0.0  # the round does not count as idle before this time

    def assign(
        self, job: Job, state: JobState, volunteer: str, holds: int | None, now: float, heartbeats: bool = False
    ) -> Turn | str:
        """A turn, or the reason to wait. Asking again returns the same turn. `holds` is the volunteer's shard."""
        with self._lock:
            self._sync_round(state, now)
            if volunteer in self._left:
                return "You have left this job. To come back, ask as a new volunteer."
            if is_finished(job.setup.config, state.progress):
                return "The last round has closed."
            self._seen[volunteer] = now
            heard_at = now if heartbeats else None
            if job.roster.unjoined:
                return f"Secure aggregation needs every site. Waiting for {', '.join(job.roster.unjoined)} to join."
            reserved = self._reserved(job, now)
            # Its ticket is spent if the round has started again.
            if volunteer in reserved and job.ledger.find(reserved[volunteer].task_id):
                del reserved[volunteer]
            if volunteer in reserved:
                self._turns[volunteer] = replace(reserved[volunteer], heard_at=heard_at)
                return self._turns[volunteer]
            self._turns.pop(volunteer, None)
            own = [entry for entry in state.entries if entry["volunteer"] == volunteer]
            if any("file" in entry for entry in own):
                return self._wait_message(job, state, now)
            if own and now - own[-1]["ts"] < min(REFUSED_WAIT, job.rules.longest_wait):
                return "Your last update was refused. You get another turn soon."
            if len(state.accepted) + len(reserved) >= job.rules.k:
                return "This round has all the volunteers that it needs. You are in line for the next."
            busy = collections.Counter(entry["shard"] for entry in state.accepted)
            busy.update(turn.shard for turn in reserved.values())
            used = job.history.shard_use
            shard = min(
                range(job.rules.shards), key=lambda shard: (used[shard] + busy[shard], busy[shard], shard != holds)
            )
            repeat = max(busy[shard], self._times_assigned[shard])
            turn = Turn(secrets.token_hex(12), shard, repeat, now, heard_at)
            self._turns[volunteer] = turn
            self._times_assigned[shard] = turn.repeat + 1
            return turn

    def heartbeat(self, state: JobState, volunteer: str, task_id: str, shard: int, now: float) -> None:
        """Renew a turn of the open round. A turn assigned before a restart is registered again."""
        with self._lock:
            self._sync_round(state, now)
            if volunteer not in self._left:
                turn = self._turns.get(volunteer) or Turn(task_id, shard, 0, now)
                self._turns[volunteer] = replace(turn, heard_at=now)

    def record_duration(self, volunteer: str, now: float) -> None:
        with self._lock:
            if volunteer in self._turns:
                self._durations.append(now - self._turns[volunteer].since)

    def leave(self, volunteer: str, now: float, may_return: bool = False) -> None:
        """Free the volunteer's turn. Its id is remembered, since its last request for a turn may be in flight.

        A site has only one id, with which it may return.
        """
        with self._lock:
            if self._turns.pop(volunteer, None):  # a waiting volunteer may take it
                self._busy_until = max(self._busy_until, now)
            self._seen.pop(volunteer, None)
            recent = {other: at for other, at in self._left.items() if now - at < PRESENCE_WINDOW}
            self._left = recent if may_return else recent | {volunteer: now}

    def resume(self, state: JobState, now: float) -> None:
        """After a restart or a pause, a round that has begun waits until its volunteers have had time to come back."""
        with self._lock:
            self._sync_round(state, now)
            if state.accepted or self._turns:
                self._busy_until = now + HEARTBEAT_TIMEOUT

    def present(self, now: float) -> int:
        with self._lock:
            self._seen = {volunteer: at for volunteer, at in self._seen.items() if now - at < PRESENCE_WINDOW}
            expired = {volunteer for volunteer, turn in self._turns.items() if now >= turn.expires_at}
            return len((self._seen.keys() | self._turns.keys()) - expired)

    def idle_at(self, job: Job, now: float) -> float:
        """When the open round closes as idle, unless a volunteer is heard from. Infinity if it never does."""
        with self._lock:
            state = job.state
            # Holders of an outside issuer's tickets train without asking, so nobody knows whether any are training.
            had_outsiders = job.history.shard_use[None] and not job.rules.local_data
            has_outsiders = had_outsiders or any(entry["volunteer"] is None for entry in state.entries)
            waits = job.rules.deadline or job.rules.secure_aggregation or job.roster.awaited(state)
            if waits or has_outsiders or not state.accepted:
                return math.inf
            self._sync_round(state, now)
            ends = [*(entry["ts"] for entry in state.entries), *(turn.expires_at for turn in self._turns.values())]
            return max(self._busy_until, *ends) + IDLE_WAIT

    def _wait_message(self, job: Job, state: JobState, now: float) -> str:
        count = f"Your update is in. The round has {len(state.accepted)} of {job.rules.k}"
        if job.state is not state or job.is_full:
            return f"{count}, and is closing."
        if awaited := job.roster.awaited(state):
            return f"{count}, and waits for {', '.join(awaited)}."
        if training := sum(now < turn.expires_at for turn in self._turns.values()):
            others = units.plural(training, "other volunteer")
            limit = f", for {max(0, job.closes_at - now):.0f} s at most" if job.closes_at < math.inf else ""
            return f"{count}, and waits for {others}{limit}."
        left = max(0, min(job.closes_at, self.idle_at(job, now)) - now)
        return f"{count}, and closes in {left:.0f} s unless others join."

    def _reserved(self, job: Job, now: float) -> dict[str, Turn]:
        """The turns that count towards k. An overdue turn does not, though its update is accepted if it comes in time.

        With heartbeats a turn is overdue only after minutes, in case its training hangs. Without them it is overdue
        after three times the duration of the slowest recent turn.
        """
        longest = job.rules.longest_wait
        slowest = max(self._durations, default=math.inf)
        silent = min(longest, max(MIN_RESERVATION, 3 * slowest))
        live = max(DEFAULT_DEADLINE, longest, 3 * max(self._durations, default=0))
        return {
            volunteer: turn
            for volunteer, turn in self._turns.items()
            if now < turn.expires_at and now - turn.since < (silent if turn.heard_at is None else live)
        }

    def _sync_round(self, state: JobState, now: float) -> None:
        if state.checkpoint.name != self._round:
            self._round = state.checkpoint.name
            self._turns = {}
            self._times_assigned = collections.Counter()
            self._busy_until = 0.0
            self.present(now)
        ended = {entry["task_id"] for entry in state.entries}
        self._turns = {volunteer: turn for volunteer, turn in self._turns.items() if turn.task_id not in ended}
