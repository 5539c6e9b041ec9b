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
    path = secret_file(variable)
    if not (value := path.read_text("utf-8-sig", errors="replace").strip()):
        raise TrainkitError(f"{path} is empty. Delete it to get a new secret, or set {variable}.")
    return value


def secret_file(variable: str) -> Path:
    """The file that stands in for an environment variable. If it is missing, it is made with a new secret."""
    path = config_folder() / _file_name(variable)
    if not path.exists():
        _generate(path)
    return path


def where_kept(variable: str) -> str:
    """For a refusal, which strangers read. So it does not give this user's real folder."""
    folder = "$XDG_CONFIG_HOME" if os.environ.get("XDG_CONFIG_HOME") else "~/.config"
    if sys.platform == "win32":
        folder = "%APPDATA%"
    return f"the variable {variable} or, if that is not set, the file {folder}/trainkit/{_file_name(variable)}"


def new_secret() -> str:
    return secrets.token_urlsafe(24)


def matches(given: str | None, expected: str) -> bool:
    """Compare in constant time."""
    return hmac.compare_digest((given or "").encode(errors="replace"), expected.encode(errors="replace"))


def _file_name(variable: str) -> str:
    return variable.lower().removeprefix("trainkit_")


def _generate(path: Path) -> None:
    import filelock

    files.make_folder(path.parent)
    with filelock.FileLock(path.parent / ".lock"):  # two servers that start together must end up with one secret
        if not path.exists():
            with files.replacing(path) as scratch:
                scratch.touch(0o600)
                scratch.write_text(new_secret() + "\n")
