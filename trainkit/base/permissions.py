"""Keeping a copy of someone's files as private as the files are."""

import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

OWNER, OWNER_AND_GROUP, EVERYONE = 0o700, 0o770, 0o777


def restrict_like(folder: Path, sources: Iterable[Path]) -> None:
    """Close `folder` to the accounts that cannot read all of `sources`, which are files or folders.

    A folder above a source counts too, unless `folder` is in it as well.
    """
    paths = {path.resolve() if path.is_symlink() else path for path in sources}
    parents = {parent.resolve() for parent in {path.parent for path in paths}}
    above = {ancestor for parent in parents for ancestor in (parent, *parent.parents)}
    group = folder.stat().st_gid
    allowed = EVERYONE
    for path in paths | (above - set(folder.resolve().parents)):
        allowed &= _readers(path, group)
    restrict(folder, allowed)


def restrict(folder: Path, allowed: int) -> None:
    """Remove the permissions that are not in `allowed`."""
    mode = stat.S_IMODE(folder.stat().st_mode)
    if closed := mode & EVERYONE & ~allowed:
        with suppress(OSError):  # the file system has no permissions, or the folder is another account's
            folder.chmod(mode & ~closed)


def _readers(path: Path, group: int) -> int:
    """Who may read a file or enter a folder, as a mode for a copy that belongs to `group`."""
    found = path.stat()
    bit = stat.S_IXOTH if stat.S_ISDIR(found.st_mode) else stat.S_IROTH
    if found.st_mode & bit:
        return EVERYONE
    return OWNER_AND_GROUP if found.st_mode & (bit << 3) and found.st_gid == group else OWNER
