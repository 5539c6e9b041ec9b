"""Turning signals into a request to stop gracefully."""

import os
import signal
import threading
from contextlib import suppress
from types import FrameType
from typing import Any, Self

# SIGHUP: the terminal closed. SIGUSR1: what batch schedulers are usually told to send ahead of a time limit.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1") if hasattr(signal, name)]


class StopSignals:
    """While open, the first signal is only recorded in `received`. A Ctrl-C after it exits at once."""

    def __init__(self, saves: bool = True) -> None:
        self.received, self._saves = 0, saves
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # Python lets no other thread set handlers
            for number in _SIGNALS:
                under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                if not under_nohup:
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        earlier, self.received = self.received, self.received or number  # first: another signal may interrupt this
        if number != signal.SIGINT:
            return
        if earlier and not self._saves:
            os._exit(128 + number)
        if earlier:
            show_cursor = "\x1b[?25h" if os.isatty(2) else ""
            _write_stderr(
                f"{show_cursor}\nStopped without saving. `trainkit resume` continues from the last checkpoint.\n"
            )
            os._exit(128 + number)
        _write_stderr(
            f"\n{'Saving before the exit' if self._saves else 'Stopping'}. Press Ctrl-C again to exit at once.\n"
        )


def _write_stderr(message: str) -> None:
    with suppress(OSError):
        os.write(2, message.encode())  # print is not safe here: the signal may have interrupted another print
