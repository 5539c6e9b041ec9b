"""The machine's load over the last hour. Memory is in GiB, temperature in degrees Celsius and power in watts."""

import collections
import math
import shutil
import subprocess
import threading
import time
from typing import Any, Self

import psutil

EVERY = 2.0  # seconds
HISTORY_SECONDS = 3600.0
_QUERY = ["--query-gpu=utilization.gpu,memory.used,memory.total,temperature.gpu,power.draw,name"]
_QUERY += ["--format=csv,noheader,nounits"]
_FIELDS = {
    "util": 1,
    "mem": 1024,
    "mem_total": 1024,
    "temp": 1,
    "power": 1,
}  # the divisor for each of nvidia-smi's values


class Machine:
    def __init__(self) -> None:
        self._samples: collections.deque[dict[str, Any]] = collections.deque(maxlen=round(HISTORY_SECONDS / EVERY))
        self._names: list[str] = []
        self._tool = shutil.which("nvidia-smi")
        self._problem = None if self._tool else "There is no nvidia-smi here. Other makers' GPUs are not shown."
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="trainkit-machine", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()

    def report(self, since: float) -> dict[str, Any]:
        return {
            "name": next(iter(self._names), None),
            "available": bool(self._names),
            "gpus": self._names,
            "problem": self._problem,
            "cores": psutil.cpu_count(),
            "ram_total": round(psutil.virtual_memory().total / 2**30, 3),
            "samples": [sample for sample in self._samples.copy() if sample["t"] > since],
        }

    def _run(self) -> None:
        psutil.cpu_percent()  # the first reading only starts the count
        due = time.monotonic() + 0.1
        while not self._ended.wait(due - time.monotonic()):
            due, gpus, memory = time.monotonic() + EVERY, self._gpus(), psutil.virtual_memory()
            host = {"cpu": psutil.cpu_percent(), "ram": round((memory.total - memory.available) / 2**30, 3)}
            first = gpus[0] if gpus else dict.fromkeys(_FIELDS)
            self._samples.append({"t": round(time.time(), 3), **host, **first, "gpus": gpus})

    def _gpus(self) -> list[dict[str, float | None]]:
        if self._tool is None:
            return []
        try:
            done = subprocess.run([self._tool, *_QUERY], capture_output=True, text=True, errors="replace", timeout=10)
            printed = (done.stdout + done.stderr).strip()
        except (OSError, subprocess.TimeoutExpired):
            printed = "it does not answer"
        rows = [cells for line in printed.splitlines() if len(cells := line.split(",", len(_FIELDS))) > len(_FIELDS)]
        self._names = [cells[-1].strip() for cells in rows] or self._names  # one failed call does not blank the hour
        self._problem = None if rows else f"nvidia-smi finds no GPU: {printed.partition(chr(10))[0][:200]}"
        return [{name: _reading(cells[at], _FIELDS[name]) for at, name in enumerate(_FIELDS)} for cells in rows]


def _reading(cell: str, unit: float) -> float | None:
    try:
        return round(float(cell) / unit, 3) if math.isfinite(float(cell)) else None
    except ValueError:  # [N/A], [Not Supported], [Unknown Error]
        return None
