"""metrics.jsonl: append-only, one object a line.

A value that is not finite is written as null. A line with `rewind` says that training went back to its `step`,
which supersedes the earlier rows beyond that step.
"""

import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trainkit.base.files import fsync

Row = dict[str, Any]


def plain(value: Any) -> Any:
    """A value that strict JSON can hold: tensors and arrays as numbers and lists, NaN and infinities as None."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value)


def flat(row: Row) -> Row:
    """A flattened row: a dict's entries as `name.key`, a list of one as its element, and a bool as 0 or 1."""
    metrics: Row = {}
    for name, value in row.items():
        while isinstance(value, list) and len(value) == 1:
            value = value[0]
        if isinstance(value, dict):
            metrics |= flat({f"{name}.{key}": entry for key, entry in value.items()})
        else:
            metrics[name] = int(value) if isinstance(value, bool) else value
    return metrics


class MetricsWriter:
    """Appends rows. Only the holder of the run's lock may make one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._drop_incomplete_line()

    def append(self, rows: Iterable[Row]) -> None:
        lines = "".join(json.dumps(plain(row), separators=(",", ":")) + "\n" for row in rows)
        try:
            with self.path.open("ab") as file:
                file.write(lines.encode())
        except OSError as error:
            error.filename = str(self.path)
            raise

    def rewind(self, step: int, seconds: float, reason: str) -> None:
        self.append([{"step": step, "t": round(seconds, 3), "rewind": reason}])

    def sync(self) -> int:
        """Flush the rows to disk, and return the file's size."""
        fsync(self.path)
        return self.path.stat().st_size

    def _drop_incomplete_line(self) -> None:
        with self.path.open("a+b") as file:
            size = end = file.seek(0, os.SEEK_END)
            while end:
                start = file.seek(max(0, end - 4096))
                newline = file.read(end - start).rfind(b"\n")
                end = start + newline + 1
                if newline >= 0:
                    break
            if end < size:
                file.truncate(end)


def read_metrics(path: Path, size: int = -1) -> list[Row]:
    """The rows not undone by a rewind, one per step. `size` reads the file as it was when it had that many bytes."""
    try:
        with path.open("rb") as file:
            lines = file.read(size).split(b"\n")[:-1]  # what follows the last newline is incomplete
    except FileNotFoundError:
        return []
    return add_lines([], lines)


def add_lines(rows: list[Row], lines: Iterable[bytes]) -> list[Row]:
    """Bring `rows` up to date with the file's next lines."""
    for line in lines:
        try:
            row = json.loads(line)
            step = row["step"] + 0  # raises unless it is a number
            while rows and rows[-1]["step"] > step:
                rows.pop()
        except (ValueError, KeyError, TypeError):
            continue
        if "rewind" in row:
            continue
        if rows and rows[-1]["step"] == step:
            rows[-1] |= flat(row)
        else:
            rows.append(flat(row))
    return rows


def late_gain(rows: list[Row]) -> float:
    """The share by which the validation loss fell in the second half of a run. 0 unless it was lowest near the end."""
    # The last step may have a second row, for the whole validation set.
    losses = {row["step"]: row["val_loss"] for row in reversed(rows) if isinstance(row.get("val_loss"), float)}
    last = max(losses, default=0)
    halfway = min((loss for step, loss in losses.items() if 0 < step <= 0.55 * last), default=0)
    if halfway <= 0 or (lowest_at := min(losses, key=losses.__getitem__)) <= 0.8 * last:
        return 0
    return float(1 - losses[lowest_at] / halfway)
