"""One process writes a run at a time. The lock is the operating system's, so it dies with its holder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainkit.base.errors import InputError
from trainkit.runs.folder import RunFolder


@contextmanager
def locked(path: Path) -> Iterator[None]:
    import filelock

    lock = filelock.FileLock(path / ".lock", thread_local=False)
    try:
        lock.acquire(timeout=1)  # a writer that has just recorded its end may hold on a moment longer
    except filelock.Timeout:
        writer = RunFolder(path).status.get("writer", {})
        raise InputError(
            f"{path.name} is in use: it is running as process {writer.get('pid', '?')} on {writer.get('host', '?')}. "
            f"Stop it first: trainkit pause {path.name}"
        ) from None
    try:
        yield
    finally:
        lock.release()
