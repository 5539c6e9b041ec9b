"""What a site keeps between its restarts, for a job with secure aggregation or differential privacy.

site.json            the terms that it joined on, its private key, the budget spent, and the updates that it has made
<sha256>.update      the last update, which is sent again, and not made again, if the round still wants it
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
from trainkit.federated.sites.dp_sgd import History
from trainkit.web.secrets import config_folder

FILE, SCHEMA = "site.json", 1


@dataclass
class SiteState:
    """With no `folder` it stores nothing, as suits a simulated site."""

    folder: Path | None = None
    terms: dict[str, Any] = field(default_factory=dict)  # the job's `privacy` and `secure_aggregation`
    private_key: str = ""
    history: History = field(default_factory=list)
    contexts: dict[str, list[str]] = field(default_factory=dict)  # by round: those in which it has made an update
    last: dict[str, str] = field(default_factory=dict)  # the last update's `context` and `sha256`

    def save(self, context: str | None = None, message: bytes = b"") -> None:
        """All of it, with a new update if one is given, is on the disk when this returns. A kill leaves all or none."""
        if self.folder is None:
            return
        if context:
            self.last = {"context": context, "sha256": sha256_bytes(message)}
            files.write_bytes(self._last_path(self.folder), message)
        record = {name: value for name, value in asdict(self).items() if name != "folder"}
        files.write_json(self.folder / FILE, sealed({"schema": SCHEMA, **record}))
        for path in set(self.folder.glob("*.update")) - {self._last_path(self.folder)}:
            path.unlink()

    def stored_message(self, context: str) -> bytes | None:
        if not (self.folder and self.last.get("context") == context and self._last_path(self.folder).exists()):
            return None
        message = self._last_path(self.folder).read_bytes()
        return message if sha256_bytes(message) == self.last["sha256"] else None

    def _last_path(self, folder: Path) -> Path:
        return folder / f"{self.last.get('sha256')}.update"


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
            f"{folder / FILE} is damaged, and it records the privacy budget that this site has spent. Restore it. "
            "Deleting it would start a new budget, on top of what the job has already learnt."
        )
    files.check_schema(record, SCHEMA, folder / FILE)
    return SiteState(folder, **{name: record[name] for name in ("terms", "private_key", "history", "contexts", "last")})
