"""Secrets come from the environment, or are generated once and kept in the user's config folder."""

import hmac
import os
import secrets
import sys
from pathlib import Path

from trainkit.base import files
from trainkit.base.errors import TrainkitError


def config_folder() -> Path:
    base = os.environ.get("APPDATA" if sys.platform == "win32" else "XDG_CONFIG_HOME")
    return Path(base or Path.home() / ".config") / "trainkit"


def secret(variable: str) -> str:
    """The value of an environment variable or, if it has none, the secret that is kept under its name."""
    if value := os.environ.get(variable, "").strip():
        return value
    path = config_folder() / variable.lower().removeprefix("trainkit_")
    if not path.exists():
        _generate(path)
    if not (value := path.read_text("utf-8-sig", errors="replace").strip()):
        raise TrainkitError(f"{path} is empty. Delete it to get a new secret, or set {variable}.")
    return value


def matches(given: str | None, expected: str) -> bool:
    """Compare in constant time."""
    return hmac.compare_digest((given or "").encode(errors="replace"), expected.encode(errors="replace"))


def _generate(path: Path) -> None:
    import filelock

    files.make_folder(path.parent)
    with filelock.FileLock(path.parent / ".lock"):  # two servers that start together must end up with one secret
        if not path.exists():
            with files.replacing(path) as scratch:
                scratch.touch(0o600)
                scratch.write_text(secrets.token_urlsafe(24) + "\n")
