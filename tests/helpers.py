"""What many tests share: a small text, a tiny config, and real processes."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

from trainkit.config.load import load_config
from trainkit.experiment.build import prepare_task
from trainkit.experiment.inputs import new_inputs
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import list_runs

REPOSITORY = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "trainkit"]
WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "log", "and", "then", "slept", "café", "naïve"]


def prose(words=1500, seed=0):
    draws = random.Random(seed)
    return "".join(draws.choice(WORDS) + (".\n" if number % 9 == 8 else " ") for number in range(words))


def table_rows(count=60):
    """A header, and plants of three species that their measurements tell apart."""
    draws, species = random.Random(0), ["fern", "moss", "oak"]
    rows = [["height", "leaves", "soil", "species"]]
    for number in range(count):
        height = "NA" if number % 17 == 5 else f"{1000 + 300 * (number % 3) + draws.uniform(0, 100):.2f}"
        rows.append(
            [height, str(3 * (number % 3) + draws.randrange(2)), draws.choice(["clay", "löss"]), species[number % 3]]
        )
    return rows


def table_text(rows=None, delimiter=","):
    return "".join(delimiter.join(row) + "\n" for row in rows or table_rows())


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def run_process(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.025)
    return value


def newest_run():
    runs = list_runs()
    return runs[-1] if runs else None


def wait_for_checkpoint(process, after_step=0):
    """The newest run, once it has saved beyond a step."""

    def saved():
        assert process.poll() is None, process.communicate()
        run = newest_run()
        current = run and run.store.current()
        return run if current and current.step > after_step else None

    return wait_for(saved)


def losses(run_dir):
    return [row["loss"] for row in RunFolder(Path(run_dir)).metrics() if "loss" in row]


def files_holding(text, *folders):
    """The names of the files under the folders whose bytes hold the text."""
    paths = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    return sorted(path.name for path in paths if text.encode() in path.read_bytes())


def flip_byte(path, position=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if position is None else position] ^= 1
    path.write_bytes(content)


class Crash(BaseException):
    """Stands for the end of the process: nothing catches it."""


class Saboteur:
    """Counts the operations that change the disk, and makes one of them fail.

    After a `Crash` all later ones fail too, so that no clean-up runs, as after a kill.
    """

    OPERATIONS = [(os, name) for name in ("fsync", "replace", "rename", "mkdir", "unlink", "rmdir", "chmod")]
    OPERATIONS += [(Path, "write_bytes"), (Path, "touch")]

    def __init__(self, patch, fail_at, error):
        self.count, self.fail_at, self.error = 0, fail_at, error
        for owner, name in self.OPERATIONS:
            patch.setattr(owner, name, self._wrapped(name, getattr(owner, name)))

    @property
    def struck(self):
        return self.count >= self.fail_at

    def _wrapped(self, name, real):
        def operation(*arguments, **options):
            self.count += 1
            if self.count == self.fail_at and name == "write_bytes":
                real(arguments[0], arguments[1][: len(arguments[1]) // 2])
            if self.count == self.fail_at or (self.struck and isinstance(self.error, Crash)):
                raise self.error
            return real(*arguments, **options)

        return operation


def announced(process):
    """The address that a server prints once it listens."""
    line = process.stdout.readline()
    assert "http://" in line, (line, process.communicate())
    return line[line.index("http://") :].strip()


def labelled_task(data):
    """The task that a `data` block of tables or images resolves to, with dense inputs."""
    return prepare_task(new_inputs(load_config({"data": data, "model": {"kind": "mlp"}})))[1].task


def copy_examples(*patterns):
    for pattern in patterns:
        for path in (REPOSITORY / "experiments/examples").glob(pattern):
            shutil.copy(path, path.name)
