"""The process that follows a run's folder and sends it to one tracker. It ends when its stdin closes.

It is a process so that a client cannot slow the training, change its environment or keep it from exiting. Each line
that it prints is a message for the user. Its exit status is 0 if the tracker has everything.
"""

import json
import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from trainkit.base.credentials import MASK, masked_urls
from trainkit.base.process import on_stdin_closed
from trainkit.runs.folder import RunFolder
from trainkit.runs.trackers import mlflow, wandb
from trainkit.runs.trackers.destinations import Destination
from trainkit.runs.trackers.history import History, Position
from trainkit.runs.trackers.remote_run import Description, RemoteRun, final_figures

INTERVAL = 2.0  # seconds between uploads
LAST_RETRY = 60.0  # seconds; after an error the wait doubles up to this
FINAL_TRIES = 3
MAX_MESSAGE = 200
_MODULES = {"mlflow": mlflow, "wandb": wandb}


class Sender:
    def __init__(self, destination: Destination, run_dir: Path, say: Callable[[str], None]) -> None:
        self.ending = threading.Event()
        self.progress_at = time.monotonic()
        self._destination = destination
        self._dir = run_dir
        self._say = say
        self._history = History()
        self._remote: RemoteRun | None = None
        self._described: Description | None = None
        self._sent = Position()
        self._is_checked = False  # whether the history is known to go on from `_sent`

    def follow(self) -> bool:
        """Returns whether the tracker has everything."""
        has_failed = False
        final_tries = 0
        wait = INTERVAL
        while True:
            is_last = self.ending.is_set()
            final_tries += is_last
            try:
                self._send(is_last)
            except Exception as error:  # each client has errors of its own
                self._remote = None
                if not has_failed:
                    self._warn(_cause(error))
                if final_tries == FINAL_TRIES:
                    return False
                has_failed = True
                wait = min(2 * wait, LAST_RETRY)
            else:
                if is_last:
                    return True
                wait = INTERVAL
            self.ending.wait(wait)

    def _send(self, is_last: bool) -> None:
        run = RunFolder(self._dir)
        description = Description.of(run)
        remote = self._remote or self._connect(description)
        if self._history.read(run) or not self._is_checked:
            self._check(remote, is_last)
        if description != self._described:
            remote.describe(description)
            self._described = description
        for rows, position in self._history.batches(self._sent, is_last) if self._is_checked else ():
            remote.add(rows, str(position))
            self._sent = position
            self.progress_at = time.monotonic()
        if is_last:
            state = run.manifest["state"]
            remote.end("interrupted" if state == "running" else state, max(self._sent.step, 0), final_figures(run))

    def _connect(self, description: Description) -> RemoteRun:
        remote: RemoteRun = _MODULES[self._destination.tracker].Run(self._destination, self._dir, description)
        self._sent = Position.parse(remote.position)
        self._remote = remote
        self._described = None
        self._is_checked = False
        self._announce(remote)
        return remote

    def _check(self, remote: RemoteRun, is_last: bool) -> None:
        position = self._history.continued(self._sent, is_last)
        self._is_checked = position is not None
        if position and position.step < self._sent.step:
            self._say(f"note   {self._destination.title} cannot delete undone steps, so it gets a new run.")
            remote.replace()
            self._described = None
            self._announce(remote)
        self._sent = position or self._sent

    def _warn(self, cause: str) -> None:
        self._say(f"warning: Cannot send to {self._destination.title} ({cause}). Training goes on.")
        if self._destination.tracker == "mlflow" and re.search(r"\b40[13]\b", cause):
            self._say("note   A login such as MLFLOW_TRACKING_TOKEN goes only to the server in MLFLOW_TRACKING_URI.")

    def _announce(self, remote: RemoteRun) -> None:
        if remote.url:
            self._say(f"track  {masked_urls(remote.url)}")


def _cause(error: Exception) -> str:
    """The innermost error, which is the shortest. A server's reply may repeat a key."""
    inner: BaseException = error
    while cause := inner.__cause__ or inner.__context__:
        inner = cause
    text = masked_urls(" ".join(str(inner).split())) or type(inner).__name__
    for name, value in os.environ.items():
        if value and name.startswith(("MLFLOW", "WANDB", "DATABRICKS")) and name.endswith(("TOKEN", "PASSWORD", "KEY")):
            text = text.replace(value, MASK)
    return text[:MAX_MESSAGE]


def main(run_dir: Path, destination: Destination, patience: float) -> None:
    messages = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the clients print too

    def say(message: str) -> None:
        with suppress(OSError):  # the trainer may have been killed
            os.write(messages, f"{message}\n".encode())

    def end_in_time() -> None:
        sender.progress_at = time.monotonic()
        sender.ending.set()
        while time.monotonic() - sender.progress_at < patience:
            time.sleep(0.1)
        os._exit(1)

    sender = Sender(destination, run_dir, say)
    on_stdin_closed(end_in_time)
    with FileLock(run_dir / f".{destination.tracker}.lock"):  # a killed attempt's sender may still be finishing
        _MODULES[destination.tracker].prepare_process(destination, run_dir)
        os._exit(0 if sender.follow() else 1)  # a client's own exit handlers could wait for its server


if __name__ == "__main__":
    work = json.loads(os.environ.pop("TRAINKIT_TRACKER"))
    main(Path(work["run_dir"]), Destination(**work["destination"]), work["patience"])
