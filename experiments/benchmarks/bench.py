"""What the benchmarks share."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trainkit.config.load import load_config
from trainkit.data.datasets import gather_all

CONFIGS = Path(__file__).parents[2] / "configs"
TRAINKIT = [sys.executable, "-m", "trainkit"]


@dataclass(frozen=True)
class Setting:
    given_text: Path | None
    nanogpt: Path | None
    seeds: int
    scratch: Path
    out: Path
    peers: Path | None  # a Python that has trackio, flwr, llama-cpp-python, catboost, lightgbm, trl and datasets
    data: Path | None  # a folder with the real data sets
    device: str  # for the benchmarks that can use a GPU

    @cached_property
    def text(self) -> Path:
        """Tiny Shakespeare. It is downloaded only for a benchmark that reads it."""
        return (self.given_text or gather_all(load_config(CONFIGS / "shakespeare.yaml").data)["path"][0].path).resolve()


def timed(command: list[str], **options: Any) -> tuple[float, str]:
    """A whole process's seconds, and what it printed."""
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, **options)
    seconds = time.perf_counter() - start
    if done.returncode not in (0, 2) or "Traceback" in done.stderr:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return seconds, done.stdout


def train(folder: Path, config: str, *overrides: str) -> tuple[float, Path]:
    """`trainkit run` as a user types it, with its runs and its cache in `folder`. Returns seconds and the run."""
    places = {"TRAINKIT_RUNS": str(folder / "runs"), "TRAINKIT_DATA": str(folder / "data")}
    before = set(folder.glob("runs/*"))
    seconds, _ = timed(
        [*TRAINKIT, "run", str(CONFIGS / f"{config}.yaml"), "device=cpu", *overrides], env=os.environ | places
    )
    [run] = set(folder.glob("runs/*")) - before
    return seconds, run


def manifest(run: Path) -> dict[str, Any]:
    return dict(json.loads((run / "manifest.json").read_text()))


@contextmanager
def served(command: list[str], after: str = ": ", **options: Any) -> Iterator[tuple["subprocess.Popen[str]", str]]:
    """A server's process, and the address that it prints after `after`."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True, **options) as process:
        try:
            line = next(line for line in process.stdout or () if f"{after}http://" in line)
            yield process, line[line.index("http://") :].strip()
        finally:
            process.kill()
