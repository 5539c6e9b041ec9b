"""Facts about this process and the code it runs, for the manifest."""

import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def git(*arguments: str, folder: str | Path | None = None) -> bytes | None:
    """What git prints, or None when there is no git or no repository."""
    command = ["git", "--no-optional-locks", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout if done.returncode == 0 else None


def git_sha(folder: str | Path | None = None) -> str:
    """The commit checked out in `folder` (the working folder by default), or "unknown" outside a repository."""
    return (git("rev-parse", "HEAD", folder=folder) or b"unknown").decode().strip()


def packages() -> dict[str, str]:
    """Every installed distribution's version, from the names of their folders: reading each one's metadata is slow."""
    found = (info.stem.rpartition("-") for folder in reversed(sys.path) for info in Path(folder).glob("*.dist-info"))
    return dict(sorted({name.lower().replace("_", "-"): version for name, _, version in found}.items()))


def peak_process_memory() -> int:
    """This process's peak resident memory, in bytes."""
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":  # ru_maxrss would include the peak of the process that started this one
        for line in Path("/proc/self/status").read_text(errors="replace").splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
