"""Copying a run to another place as it trains, and bringing it back.

An upload sends the checkpoints' files first and CURRENT last, so CURRENT always names a complete checkpoint in the
copy. Uploads run in their own thread, and their errors never affect training.

mirror.json names the copy's writer. A new writer puts its own name there, and the old one then stops uploading.
"""

import json
import os
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Self

from trainkit.base import files
from trainkit.base.console import Progress, say
from trainkit.base.errors import InputError, TrainkitError, explain
from trainkit.runs.checkpoints.checkpoint import RECEIPT, Checkpoint
from trainkit.runs.code_changes import is_whole_repository
from trainkit.runs.folder import CONFIG, DIFF, LOG, MANIFEST, METRICS, MIRROR_MARK, STATUS, STOP, UNTRUSTED, RunFolder
from trainkit.runs.manage import verify
from trainkit.runs.mirrors.notice import mirror_notice_of
from trainkit.runs.mirrors.remote import Remote
from trainkit.runs.rounds import FOLDER as ROUNDS

POINTER = "checkpoints/CURRENT"
POLL_INTERVAL = 0.5  # seconds
FIRST_RETRY, LAST_RETRY = 1.0, 120.0  # seconds; the wait doubles from one to the other
FINAL_TRIES = 3
EVERY_ROUNDS = 5
FINAL_WAIT = 1800.0  # seconds for the last upload, in case the address never answers
CHECK_EVERY = 1.0  # seconds within an upload, after which the writer's name is read again
WRITER = "TRAINKIT_MIRROR_WRITER"  # the environment variable with the name that a sweep has given to its trial
_REWRITTEN = (LOG, METRICS, CONFIG, STATUS, MANIFEST)  # sent every time, in this order


class TakenOver(TrainkitError):
    """The run goes on elsewhere, and its copy is no longer ours to write."""


class Mirror:
    """While open, it keeps `url`/<run id> in sync with the run. Closing it uploads what is left.

    A federated job uses `in_rounds`: it is uploaded on request and every fifth round, and the copy keeps those
    checkpoints. Without a `writer`, its first upload takes the copy over. With one, the copy already has that name,
    and the run pauses if it loses it.
    """

    def __init__(
        self,
        run_dir: Path,
        url: str,
        set_status: Callable[..., None] = lambda **_: None,
        in_rounds: bool = False,
        writer: str | None = None,
    ) -> None:
        self._given_name = writer or os.environ.get(WRITER)
        self._name = self._given_name or new_writer()
        self._is_named = bool(self._given_name)  # whether the copy has had our name
        self._is_taken_over = False
        self._checked_at = 0.0
        self._dir, self._set_status, self._in_rounds = run_dir, set_status, in_rounds
        self._url = url
        self._is_due = self._is_used = False
        self._remote = Remote.at(address_of(url, run_dir.name))
        self._remote_files: set[str] | None = None  # the remote's files, once it has been reached
        self._sent: dict[str, tuple[int, int]] = {}  # the size and time of each other file when it was sent
        self._mirrored: Checkpoint | None = None
        self._error: str | None = None
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._upload_loop, name="trainkit-mirror", daemon=True)

    def __enter__(self) -> Self:
        say(mirror_notice_of(RunFolder(self._dir), self._url))
        self._set_status(mirror=self.status)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ending.set()
        self._thread.join(2)
        if self._thread.is_alive():
            say(f"Finishing the upload to {self._remote.url}")
            self._thread.join(FINAL_WAIT)
        if (self._error or self._thread.is_alive()) and not self._is_taken_over:
            say(
                f"The mirror is behind: {self._error or 'it does not answer'}. "
                f"`trainkit resume {self._dir.name}` tries again."
            )
        self._set_status(mirror=self.status())

    def status(self) -> dict[str, Any]:
        """How far the copy is behind. The heartbeat calls this, so the lag grows even while an upload hangs."""
        current, mirrored = RunFolder(self._dir).store.current(), self._mirrored
        lag = 0 if current is None else current.step - (mirrored.step if mirrored else 0)
        status = {"url": self._remote.url, "step": mirrored and mirrored.step, "lag_steps": lag, "error": self._error}
        return status | ({"is_taken_over": True} if self._is_taken_over else {})

    def request_upload(self) -> None:
        self._is_due = self._is_used = True

    def upload_now(self) -> None:
        """One upload in the caller's thread, in place of opening it. It raises any error."""
        self._ending.set()
        self._upload()

    def saved(self, checkpoint: Checkpoint) -> None:
        self._is_used = True
        if self.lacks(checkpoint):
            self.request_upload()

    def lacks(self, checkpoint: Checkpoint) -> bool:
        """Whether a job's checkpoint belongs in the copy's history, and is not there yet."""
        is_kept = checkpoint.step % EVERY_ROUNDS == 0
        return is_kept and f"checkpoints/{checkpoint.name}/{RECEIPT}" not in (self._remote_files or ())

    def mark_deleted(self) -> None:
        """Remove mirror.json from a deleted job's copy, so that no coordinator restores it. The other files stay."""
        try:
            self._remote.send({}, [MIRROR_MARK], f"{self._dir.name} was deleted")
        except Exception as error:  # every storage library has errors of its own
            say(
                f"Cannot reach {self._remote.url} ({explain(error)}). Delete its {MIRROR_MARK}, or the next "
                f"coordinator will restore the job."
            )

    def _is_behind(self) -> bool:
        if self._in_rounds:
            is_due, self._is_due = self._is_due, False
            return is_due or self._error is not None
        return self._remote_files is None or RunFolder(self._dir).store.current() != self._mirrored

    def _upload_loop(self) -> None:
        try:
            self._upload_until_closed()
        except TakenOver as error:
            self._error, self._is_taken_over = str(error).rstrip("."), True
            say(f"{error} Nothing more is uploaded from here.")
            if self._given_name and not self._ending.is_set():
                files.write_bytes(self._dir / STOP, b"")

    def _upload_until_closed(self) -> None:
        wait, backoff = 0.0, FIRST_RETRY
        while not self._ending.wait(wait):
            wait = POLL_INTERVAL
            if self._is_behind():
                sent = self._try_upload()
                wait = max(wait, self._remote.min_interval if self._mirrored else 0) if sent else backoff
                backoff = FIRST_RETRY if sent else min(2 * backoff, LAST_RETRY)
        for number in range(FINAL_TRIES if self._is_used or not self._in_rounds else 0):
            time.sleep(FIRST_RETRY * number)
            if self._try_upload():
                return

    def _try_upload(self) -> bool:
        try:
            self._upload()
        except TakenOver:
            raise
        except Exception as error:  # every storage library has errors of its own
            if self._error is None:
                say(
                    f"Cannot copy to {self._remote.url} ({explain(error)}). Training continues, and the upload will "
                    f"be retried."
                )
            self._error, self._remote_files = explain(error).rstrip("."), None
            return False
        self._error = None
        return True

    def _upload(self) -> None:
        staging = files.scratch_path(self._dir / "mirror")
        try:
            self._upload_through(staging)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _upload_through(self, staging: Path) -> None:
        if self._remote_files is None:
            self._remote.prepare()
            self._remote_files = set(self._remote.names())
        store = RunFolder(self._dir).store
        current = store.current()
        if current is None and not self._ending.is_set():
            return None
        is_marked = MIRROR_MARK in self._remote_files
        if is_marked and not self._is_named:  # first of all, so that the last writer stops
            name_writer(self._remote, self._name)
            self._is_named = True
        upload: dict[str, Path | bytes] = {}
        history = [
            each for each in store.lineage() if self._in_rounds and current and each < current and self.lacks(each)
        ]
        for checkpoint in sorted({each for each in (current, store.best(), *history) if each}):
            try:
                upload |= self._missing_files(checkpoint, staging)
            except OSError:
                if checkpoint.path.exists():
                    raise
                return self.request_upload()  # it was just pruned; the next poll finds a newer one
        others = self._other_files()
        upload |= {name: self._dir / name for name, stamp in others.items() if self._sent.get(name) != stamp}
        upload |= {name: files.read_bytes(self._dir / name) for name in _REWRITTEN}
        if not is_marked:
            upload[MIRROR_MARK] = _mark(self._name)
        if current:
            upload[POINTER] = f"{current.name}\n".encode()
        kept = {checkpoint.name for checkpoint in store.checkpoints()} | {POINTER.partition("/")[2]}
        stale = [name for name in self._remote_files if name.startswith("checkpoints/") and name not in upload]
        stale = [name for name in stale if name.split("/")[1] not in kept | {current and current.name}]
        if self._in_rounds:
            stale = [name for name in stale if int(name.split("/")[1].partition("-step")[2] or 0) % EVERY_ROUNDS]
            stale += [name for name in self._remote_files if name.startswith(f"{ROUNDS}/") and name not in others]
        stale.sort(key=lambda name: not name.endswith(RECEIPT))  # so a checkpoint with a receipt is complete
        if not self._remote_files:
            self._remote.restrict_like(self._dir)
        self._checked_at = -CHECK_EVERY
        message = f"{self._dir.name} at step {current.step if current else 0}"
        self._remote.send(upload, stale, message, self._check_writer)
        self._is_named = True
        self._remote_files = (self._remote_files | upload.keys()) - set(stale)
        self._sent, self._mirrored = others, current
        return None

    def _check_writer(self) -> None:
        if self._is_named and time.monotonic() - self._checked_at >= CHECK_EVERY:
            check_writer(self._remote, self._name)
            self._checked_at = time.monotonic()

    def _missing_files(self, checkpoint: Checkpoint, staging: Path) -> dict[str, Path | bytes]:
        """A checkpoint's files, receipt last, hard-linked into `staging` so pruning cannot delete them mid-upload."""
        prefix = f"checkpoints/{checkpoint.name}"
        receipt = (checkpoint.path / RECEIPT).read_bytes()
        if f"{prefix}/{RECEIPT}" in (self._remote_files or ()) and self._remote.read(f"{prefix}/{RECEIPT}") == receipt:
            return {}
        held = shutil.copytree(checkpoint.path, staging / checkpoint.name, copy_function=files.link_or_copy)
        return {f"{prefix}/{name}": held / name for name in [*files.read_json(held / RECEIPT)["files"], RECEIPT]}

    def _other_files(self) -> dict[str, tuple[int, int]]:
        """The data, code and predictions. The trackers' files are left out: they repeat the metrics."""
        left_out = {*_REWRITTEN, "checkpoints", "tensorboard", "wandb", STOP, UNTRUSTED}
        if is_whole_repository(RunFolder(self._dir).manifest):
            left_out.add(DIFF)  # it may hold a key from any tracked file
        tops = [path for path in self._dir.iterdir() if path.name not in left_out]
        paths = [
            path
            for top in tops
            if not top.name.startswith(".")
            for path in [top, *top.rglob("[!.]*")]
            if path.is_file() and files.UNFINISHED not in str(path.relative_to(top))
        ]
        return {
            path.relative_to(self._dir).as_posix(): (path.stat().st_size, path.stat().st_mtime_ns) for path in paths
        }


def address_of(url: str, run_id: str) -> str:
    return f"{url.rstrip('/')}/{run_id}"


def new_writer() -> str:
    return secrets.token_hex(8)


def name_writer(copy: Remote, name: str) -> None:
    copy.send({MIRROR_MARK: _mark(name)}, [], "A new writer")


def check_writer(copy: Remote, name: str) -> None:
    try:
        found = json.loads(copy.read(MIRROR_MARK))["writer"]
    except (FileNotFoundError, ValueError, KeyError):  # nobody has it
        return
    if found != name:
        raise TakenOver(f"Another process has taken over {copy.url}.")


def _mark(writer: str) -> bytes:
    return files.json_bytes({"schema": 1, "writer": writer})


def check_place(url: str, root: Path) -> None:
    Remote.at(url)
    if Path(url).resolve() == root.resolve():
        raise InputError(f"mirror is {root}, where the run itself lives. Name another place.")


def mirrored_jobs(url: str, is_wanted: Callable[[str], bool]) -> list[str]:
    """The ids of a mirror's runs that a coordinator hosted."""
    remote = Remote.at(url)
    try:
        names = [name for name in runs_among(remote.names()) if is_wanted(name)]
        return [name for name in names if json.loads(remote.read(f"{name}/{MANIFEST}")).get("hosted")]
    except Exception as error:  # every storage library has errors of its own
        raise TrainkitError(f"Cannot list the jobs at {url}: {explain(error)}") from error


def runs_among(names: list[str]) -> list[str]:
    return sorted(name.partition("/")[0] for name in names if name.partition("/")[2] == MIRROR_MARK)


def catch_up(run: RunFolder, url: str) -> None:
    """Bring the copy of a run that is not training up to date. The caller holds the run's lock."""
    with Mirror(run.path, url, in_rounds=run.kind == "federated") as mirror:
        mirror.request_upload()
    files.write_json(run.path / STATUS, run.status | {"mirror": mirror.status()})


def is_mirror(location: str) -> bool:
    """Whether a RUN argument names a mirror: an address, or a folder that a mirror wrote."""
    path = Path(location).expanduser()
    return "://" in location or (path / MIRROR_MARK).is_file() or (path.is_dir() and any(path.glob(f"*/{MIRROR_MARK}")))


def restore(url: str, root: Path) -> RunFolder:
    """Download a mirrored run into `root` and check every hash. `url` is the run's own, or a mirror with one run."""
    try:
        remote, names = _find(url)
        target = root / remote.url.rpartition("/")[2]
        if target.exists():
            say(f"{target.name} is already in {root}. Using that copy, and downloading nothing.")
            return RunFolder(target)
        files.make_folder(root)
        with files.replacing(target) as folder:
            folder.mkdir()
            remote.restrict_download(folder)
            download(remote, names, folder)
    except TrainkitError:
        raise
    except Exception as error:  # every storage library has errors of its own
        raise TrainkitError(f"Cannot restore from {url}: {explain(error)}") from error
    say(f"Restored {target.name} from {remote.url}")
    return RunFolder(target)


def _find(url: str) -> tuple[Remote, list[str]]:
    remote = Remote.at(url if "://" in url else Path(url).expanduser().resolve().as_posix())
    names = remote.names()
    if MIRROR_MARK in names:
        return remote, names
    runs = runs_among(names)
    if len(runs) == 1:
        return _find(f"{remote.url}/{runs[0]}")
    listing = "".join(f"\n  {remote.url}/{run}" for run in runs[-20:])
    raise InputError(
        f"{url} holds {len(runs)} runs. Name one:{listing}" if runs else f"There is no mirrored run at {url}."
    )


def download(remote: Remote, names: Collection[str], folder: Path) -> None:
    """Fill `folder` with the copy's files that it lacks, and check every hash."""

    def is_wanted(name: str) -> bool:
        parts = name.split("/")
        unfinished = parts[0] == "checkpoints" and len(parts) > 2 and f"checkpoints/{parts[1]}/{RECEIPT}" not in names
        return name != MIRROR_MARK and not unfinished and not parts[-1].startswith(files.UNFINISHED)

    wanted = [name for name in names if is_wanted(name) and not (folder / name).exists()]
    with Progress("restoring", len(wanted)) as progress:
        for name in wanted:
            if not (folder / name).resolve().is_relative_to(folder.resolve()):
                raise TrainkitError(f"{remote.url} names {name!r}, a path outside the run.")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            remote.download(name, folder / name)
            progress.advance(1)
    (folder / UNTRUSTED).touch()
    if RunFolder(folder).manifest.get("attempts") == []:  # anything more is of a first attempt that was cut off
        files.remove(folder / "checkpoints")
        (folder / METRICS).write_bytes(b"")
    _check(RunFolder(folder), remote.url)


def _check(run: RunFolder, url: str) -> None:
    """Verify a downloaded run. A damaged checkpoint is left to `resume`, which falls back to the previous one."""
    manifest, damaged = run.checked_manifest(), {name: found for name, found in verify(run).items() if found}
    checkpoints = {f"checkpoints/{checkpoint.name}" for checkpoint in run.store.checkpoints()}
    if manifest.get("attempts"):
        damaged.pop(CONFIG, None)  # the manifest has it too
    fatal = [name for name in damaged if not name.startswith("checkpoints/") or checkpoints <= damaged.keys()]
    if fatal:
        raise TrainkitError(
            f"The copy at {url} is damaged, so nothing was restored. {fatal[0]}: {damaged[fatal[0]][0]}."
        )
    current = run.store.current()
    is_behind = not current or manifest.get("weights_sha256") != current.result()["weights_sha256"]
    if manifest["state"] == "running" or (manifest["state"] == "completed" and is_behind):
        files.write_json(
            run.path / MANIFEST, manifest | {"state": "paused"} | ({"goes_on": True} if manifest.get("hosted") else {})
        )
