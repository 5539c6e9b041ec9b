"""Settings for a process that exists only to train. A library call does not apply them to the caller's process."""

import atexit
import ctypes
import gc
import io
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_allocator() -> None:
    """Keep freed memory for the next step. By default glibc returns it, so every step takes new page faults."""
    # Importing torch makes a million objects that live for ever. The collector need not keep visiting them.
    gc.set_threshold(200_000, 20, 100)
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):  # another C library
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc allows
            mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def prepare_streams() -> None:
    """Escape characters that the terminal cannot encode. On Windows, write UTF-8 instead of the code page."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8" if sys.platform == "win32" else None, errors="backslashreplace")


def exit_fast(status: int) -> NoReturn:
    """Exit without destroying torch's objects one by one, which takes half a second."""
    if "torch" not in sys.modules:
        sys.exit(status)
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def release_memory() -> None:
    """Return freed memory to the system, which `tune_allocator` has told the C library not to do."""
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


def share_cores() -> None:
    """Make idle OpenMP threads sleep soon, freeing their cores for other nodes. Call it before importing torch."""
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # GNU's OpenMP spins for milliseconds,
    os.environ.setdefault("KMP_BLOCKTIME", "1")  # and other runtimes for 200 ms


def on_stdin_closed(then: Callable[[], None]) -> None:
    """Call `then` when stdin closes. The parent holds that pipe, and closes it to stop the child or by exiting."""

    def watch() -> None:
        if sys.platform == "win32":  # there, a blocking read on stdin also blocks the loading of numpy's libraries
            import _winapi
            import msvcrt

            with suppress(OSError):
                while True:
                    _winapi.PeekNamedPipe(msvcrt.get_osfhandle(0), 0)
                    time.sleep(0.1)
        else:
            os.read(0, 1)
        then()

    threading.Thread(target=watch, daemon=True).start()
