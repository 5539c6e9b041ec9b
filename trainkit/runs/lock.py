"""One process writes a run at a time. The lock is the operating system's, so it is released when its holder exits."""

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
        run = RunFolder(path)
        writer = run.status.get("writer", {})
        if run.manifest.get("hosted"):
            raise InputError(f"A coordinator holds {path.name}. Stop it, or use `trainkit job`.") from None
        if run.kind == "learner":
            raise InputError(
                f"{path.name} is open in process {writer.get('pid', '?')}. Let it finish, or close its Learner."
            ) from None
        raise InputError(
            f"{path.name} is in use: it is running as process {writer.get('pid', '?')} on {writer.get('host', '?')}. "
            f"Stop it first: trainkit pause {path.name}"
        ) from None
    try:
        yield
    finally:
        lock.release()


def is_locked(path: Path) -> bool:
    import filelock

    try:
        with filelock.FileLock(path / ".lock", thread_local=False).acquire(timeout=0):
            return False
    except filelock.Timeout:
        return True
