"""The trainer's side: it starts a sender for each remote tracker, and waits for them at the end."""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Self

from trainkit.base.console import say
from trainkit.base.errors import InputError, explain
from trainkit.config.train import TRACKER_KEYS, TrainConfig
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import command
from trainkit.runs.trackers.destinations import Destination, destinations

PATIENCE = 30.0  # seconds without progress after which a sender gives up, once training has ended


class Senders:
    """While open, the run's metrics go to each destination. No error of theirs reaches the caller."""

    def __init__(self, run_dir: Path, wanted: list[Destination]) -> None:
        self._dir = run_dir
        self._wanted = wanted
        self._running: list[tuple[Destination, subprocess.Popen[bytes], threading.Thread]] = []

    def __enter__(self) -> Self:
        for destination in self._wanted:
            say(f"track  The metrics and the config go to {destination}")
            try:
                process = self._start(destination)
            except OSError as error:
                say(f"warning: Cannot send to {destination.title} ({explain(error)}). Training goes on.")
                continue
            relay = threading.Thread(target=_relay, args=(process,), name="trainkit-tracker", daemon=True)
            relay.start()
            self._running.append((destination, process, relay))
        return self

    def __exit__(self, *_: object) -> None:
        for _destination, process, _thread in self._running:
            assert process.stdin
            with suppress(OSError), process.stdin:
                process.stdin.write(b"\n")  # closing is not enough if a forked process holds the pipe too
        for destination, process, relay in self._running:
            relay.join(PATIENCE / 3)
            if relay.is_alive():
                say(f"Finishing the upload to {destination.title}")
                relay.join()
            if process.wait():
                say(f"warning: {destination.title} is behind. This sends the rest: {command('resume', self._dir)}")

    def _start(self, destination: Destination) -> subprocess.Popen[bytes]:
        work = {"run_dir": str(self._dir.absolute()), "destination": asdict(destination), "patience": PATIENCE}
        return subprocess.Popen(
            [sys.executable, "-m", "trainkit.runs.trackers.sender"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"TRAINKIT_TRACKER": json.dumps(work)},  # other users can read a command line
            start_new_session=True,  # Ctrl-C is for the trainer
        )


def _relay(process: subprocess.Popen[bytes]) -> None:
    assert process.stdout
    with process.stdout:
        for line in process.stdout:
            say(line.decode(errors="replace").rstrip())


def senders_of(run: RunFolder) -> Senders:
    """For work that has to go on even if this machine lacks a tracker's package or key."""
    keys = {key: value for key, value in run.config.get("train", {}).items() if key in TRACKER_KEYS}
    try:
        return Senders(run.path, destinations(TrainConfig(**keys)) if keys else [])
    except InputError as error:
        say(f"warning: Nothing goes to a tracker. {error}")
        return Senders(run.path, [])


def update_trackers(run: RunFolder) -> None:
    """Bring them up to date with a run that is not training. The caller holds the run's lock."""
    with senders_of(run):
        pass
