"""Which of a run's rows a tracker still lacks.

Neither tracker can delete or change a value, and a resume may train steps again that were already sent. So the remote
run stores a `Position`, which says how far it has got and has a hash of its values.
"""

import bisect
import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import reduce
from operator import itemgetter
from typing import Self

from trainkit.base.errors import TrainkitError
from trainkit.base.hashing import sha256_json
from trainkit.runs.folder import METRICS, RunFolder
from trainkit.runs.manifest import AttemptRecord
from trainkit.runs.metrics_log import Row, add_lines
from trainkit.runs.trackers.remote_run import numbers_in

SCHEMA = 1
BATCH = 900  # values in a request. MLflow takes 1,000.
ROLLBACK = b'"rewind":"rollback"'  # in metrics.jsonl
_TIMINGS = ("_per_s", "seconds")  # how the names end of values that differ whenever a step is trained again


@dataclass(frozen=True)
class Position:
    step: int = -1
    values: int = 0  # how many that step had. It gains more if a pause came before its evaluation.
    sha256: str = ""  # of all the values so far
    rollbacks: int = 0
    attempt: str = ""  # when the attempt that sent them started
    settings: str = ""  # the hash of that attempt's

    @classmethod
    def parse(cls, text: str | None) -> Self:
        fields = json.loads(text or "{}")
        if fields.pop("schema", SCHEMA) > SCHEMA:
            raise TrainkitError("a later trainkit wrote its run there; upgrade this one")
        return cls(**fields)

    def __str__(self) -> str:
        return json.dumps({"schema": SCHEMA, **asdict(self)})


class History:
    """metrics.jsonl, read as it grows."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._offset = 0
        self._rollbacks = 0

    def read(self, run: RunFolder) -> bool:
        """Returns whether training went back to an earlier step."""
        with (run.path / METRICS).open("rb") as file:
            file.seek(self._offset)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(whole + newline)
        self._rollbacks += whole.count(ROLLBACK)
        self._attempts = run.manifest["attempts"]
        self._is_job = run.kind == "federated"
        self._is_complete = run.manifest["state"] == "completed"
        add_lines(self.rows, whole.split(b"\n"))
        return b'"rewind":' in whole

    def continued(self, sent: Position, is_ending: bool) -> Position | None:
        """From where to go on. `Position()` if what was sent is wrong now, and None if it is too early to tell."""
        if sent.step < 0:
            return sent
        is_rolled_back = self._rollbacks > sent.rollbacks
        count = self._count_through(sent.step)
        is_past = count < len(self.rows)
        is_there = count > 0 and self.rows[count - 1]["step"] == sent.step
        if not (is_past or (is_there and (is_ending or is_rolled_back))):
            return Position() if is_rolled_back or self._is_complete else None
        values = [_values(row) for row in self.rows[:count]]
        if is_there:
            del values[-1][sent.values :]
        sha256 = _hashed("", (value for own in values for value in own))
        if sha256 == sent.sha256 or not (is_rolled_back or self._has_changed_since(sent)):
            return replace(sent, sha256=sha256)
        return Position()

    def batches(self, sent: Position, is_ending: bool) -> Iterator[tuple[list[Row], Position]]:
        """The rows after `sent`, and the position after each batch. The last step waits: its values may yet change."""
        attempt = self._attempts[-1]
        sent = replace(sent, rollbacks=self._rollbacks, attempt=attempt["started_at"], settings=_settings(attempt))
        batch: list[Row] = []
        size = 0
        for row in self.rows[self._count_through(sent.step - 1) : None if is_ending else -1]:
            values = _values(row)
            is_begun = row["step"] == sent.step
            new = values[sent.values :] if is_begun else values
            numbers = {name: value for _, name, value in new} if is_begun else numbers_in(row)
            if batch and size + len(numbers) > BATCH:
                yield batch, sent
                batch, size = [], 0
            if numbers:
                batch.append({"step": row["step"], "t": row.get("t", 0), **numbers})
                size += len(numbers)
                sent = replace(sent, step=row["step"], values=len(values), sha256=_hashed(sent.sha256, new))
        if batch:
            yield batch, sent

    def _count_through(self, step: int) -> int:
        return bisect.bisect_right(self.rows, step, key=itemgetter("step"))

    def _has_changed_since(self, sent: Position) -> bool:
        """If not, the steps that were trained again differ only by rounding, as on other hardware."""
        later = [attempt for attempt in self._attempts if attempt["started_at"] >= sent.attempt] or self._attempts[-1:]
        return self._is_job or any(_settings(attempt) != sent.settings for attempt in later)


def _values(row: Row) -> list[tuple[int, str, float]]:
    return [(row["step"], name, value) for name, value in numbers_in(row).items() if not name.endswith(_TIMINGS)]


def _hashed(earlier: str, values: Iterable[tuple[int, str, float]]) -> str:
    return reduce(lambda sha256, value: hashlib.sha256(f"{sha256}{value!a}".encode()).hexdigest(), values, earlier)


def _settings(attempt: AttemptRecord) -> str:
    config = attempt["config"]
    return sha256_json([config["optim"], config["train"] | {"threads": None}, attempt["ranks"]])
