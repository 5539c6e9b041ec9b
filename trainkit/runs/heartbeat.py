"""status.json: what the writer is doing, rewritten by a thread so that it stays fresh through a long step."""

import os
import platform
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from trainkit.base.files import write_json
from trainkit.runs.folder import STATUS
from trainkit.runs.metrics_log import plain

EVERY = 1.0  # seconds


def stamped(status: dict[str, Any], folder: Path) -> dict[str, Any]:
    """`status`, with what a reader needs to tell whether this process still writes to `folder`."""
    writer = {"host": platform.node(), "pid": os.getpid(), "inode": folder.stat().st_ino}
    return {**plain(status), "updated_at": time.time(), "writer": writer}


class Heartbeat:
    def __init__(self, folder: Path, status: dict[str, Any], clock: Callable[[], float]) -> None:
        self.status, self._folder, self._clock = status, folder, clock
        self._ended, self._writing = threading.Event(), threading.Lock()  # the lock keeps the writes in order
        self._thread = threading.Thread(target=self._run, name="trainkit-heartbeat", daemon=True)

    def __enter__(self) -> Self:
        self.beat()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        self.beat(durable=True)

    def _run(self) -> None:
        while not self._ended.wait(EVERY):
            self.beat()

    def beat(self, durable: bool = False) -> None:
        with self._writing, suppress(OSError):  # a status that cannot be written must not end a run
            live = self.status | {"seconds": round(self._clock(), 3)}
            status = stamped(
                {name: value() if callable(value) else value for name, value in live.items()}, self._folder
            )
            write_json(self._folder / STATUS, status, durable)
