"""What a site keeps between its restarts.

site.json            the terms that it joined on, its private key and the other sites' public ones, and the budget spent
<sha256>.update      its last update, and its optimizer's state after it
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import filelock

from trainkit.base import files
from trainkit.base.errors import InputError, TrainkitError
from trainkit.base.hashing import sealed, sha256_bytes, sha256_json
from trainkit.federated.old_formats import upgraded_site_state
from trainkit.web.secrets import config_folder

FILE = "site.json"
SCHEMA = 2

History = list[tuple[float, float, int]]  # as Opacus has it: the noise multiplier, the sampling rate, and steps


@dataclass
class SiteState:
    """With no `folder` it stores nothing, as suits a simulated site."""

    folder: Path | None = None
    name: str = ""  # its batches depend on it, so a site that was given none keeps its random one
    terms: dict[str, Any] = field(default_factory=dict)
    private_key: str = ""
    peers: dict[str, str] = field(default_factory=dict)  # the public keys that it trusts, by name
    history: History = field(default_factory=list)
    inherited: list[float] = field(default_factory=list)  # the privacy cost of updates that `history` has lost
    last: dict[str, Any] = field(default_factory=dict)  # the last update's `sha256`, `context`, `round` and `repeats`
    pinned_prefixes: tuple[str, ...] = ("",)  # of the keys for which `terms` binds the job: all, once it has agreed

    def save(self) -> None:
        """It is on the disk when this returns."""
        if self.folder is None:
            return
        record = {name: value for name, value in asdict(self).items() if name not in ("folder", "pinned_prefixes")}
        files.write_json(self.folder / FILE, sealed({"schema": SCHEMA, **record}))
        for path in set(self.folder.glob("*.update")) - {self._last_path()}:
            path.unlink()

    def save_update(self, content: bytes, **fields: Any) -> None:
        """A kill leaves the update with the rest of the state, or neither."""
        self.last = {"sha256": sha256_bytes(content), **fields}
        files.write_bytes(self._last_path(), content)
        self.save()

    def last_update(self) -> bytes | None:
        if not (self.last and self._last_path().exists()):
            return None
        content = self._last_path().read_bytes()
        return content if sha256_bytes(content) == self.last["sha256"] else None

    def _last_path(self) -> Path:
        assert self.folder
        return self.folder / f"{self.last.get('sha256')}.update"


def folder_of(job_id: str, identity: str) -> Path:
    """`identity` is the site's name or, if its invite has none, the path of its data."""
    return config_folder() / "sites" / sha256_json([job_id, identity])[:16]


@contextmanager
def opened_state(folder: Path) -> Iterator[SiteState]:
    """It is locked, since two processes would each spend the whole budget."""
    files.make_folder(folder)
    folder.chmod(0o700)
    lock = filelock.FileLock(folder / ".lock", thread_local=False)
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        raise InputError("This site is already training this job, in another process. Stop that one first.") from None
    try:
        files.remove_unfinished(folder)
        yield _read(folder) if (folder / FILE).exists() else SiteState(folder)
    finally:
        lock.release()


def _read(folder: Path) -> SiteState:
    record = files.read_json(folder / FILE)
    if record != sealed(record):
        raise TrainkitError(
            f"{folder / FILE} is damaged. Delete it, and join again. The site then gets a new key, and takes the "
            "privacy budget that it has spent from the coordinator's record."
        )
    files.check_schema(record, SCHEMA, folder / FILE)
    record = upgraded_site_state(record)
    stored = {name: value for name, value in record.items() if name in SiteState.__dataclass_fields__}
    return SiteState(folder, **stored)
