"""`Coordinator`: the hosted jobs of one runs folder, and the thread that watches their deadlines and their folders."""

import threading
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from trainkit.base import files
from trainkit.base.console import say
from trainkit.base.errors import InputError, TrainkitError, explain
from trainkit.federated.coordinator import templates
from trainkit.federated.coordinator.create_job import create_job
from trainkit.federated.coordinator.hosted_job import HostedJob
from trainkit.federated.coordinator.job_info import id_of
from trainkit.federated.coordinator.watcher import JobWatcher
from trainkit.federated.protocol.tickets import CreateJob
from trainkit.federated.protocol.wire import Refusal
from trainkit.runs.folder import MANIFEST, RunFolder
from trainkit.runs.lock import is_locked
from trainkit.runs.manage import delete

TICK = 0.1  # seconds between checks of running jobs. Other jobs and the runs folder are checked every tenth tick.


class Coordinator:
    def __init__(
        self,
        root: Path,
        template_data: templates.TemplateData,
        mirror_url: str | None = None,
        is_data_public: bool = False,
    ) -> None:
        self._public_paths = [keys["path"] for keys in template_data.values() if is_data_public]
        self.root = root
        self.mirror_url = mirror_url
        self.jobs: dict[str, HostedJob] = {}  # by id. It is replaced whole, so routes read it without a lock.
        self._template_data = template_data
        self._changing = threading.RLock()
        self._seen: set[str] = set()  # folders that are hosted, or are not for hosting
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="trainkit-coordinator", daemon=True)

    def __enter__(self) -> Self:
        files.make_folder(self.root)
        self._host_new_jobs()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        with ExitStack() as stack:
            for hosted in self.jobs.values():
                stack.callback(hosted.close)

    def find(self, job_id: str) -> HostedJob:
        hosted = self.jobs.get(job_id)
        if hosted is None:
            raise Refusal(404, f"There is no job {job_id[:130]!r} here.")
        return hosted

    def is_public(self, hosted: HostedJob) -> bool:
        """Whether a job from a template has the template's own data, or data that the owner has made public."""
        if hosted.info["template"] is None:
            return False
        sources = hosted.run.manifest["data"]["sources"].values()
        is_published = all(source["sha256"] in templates.PUBLISHED for source in sources)
        return is_published or hosted.config.data.path in self._public_paths

    def create(self, ticket: CreateJob) -> HostedJob:
        """The job with the ticket's id, which is created unless it exists."""
        config = templates.config_of(ticket, self._template_data)
        with self._changing:
            if ticket.job in self.jobs:
                return self.jobs[ticket.job]
            if any(id_of(RunFolder(self.root / name)) == ticket.job for name in self._folders()):
                raise Refusal(
                    409, f"The job {ticket.job} exists, but cannot be hosted. The coordinator's log says why."
                )
            metadata = {
                "id": ticket.job,
                "name": (ticket.name or "")[:60],
                "owner": ticket.owner,
                "template": ticket.template,
            }
            try:
                return self._host(create_job(config, self.root, metadata))
            except TrainkitError as error:
                say(f"error: Cannot make the job {ticket.job}: {error}")
                raise Refusal(
                    400 if isinstance(error, InputError) else 503,
                    f"The job cannot be made: {str(error).splitlines()[0]} "
                    f"The coordinator takes the template's data from --data {ticket.template}=PATH.",
                ) from None

    def delete(self, job_id: str) -> None:
        with self._changing:
            hosted = self.find(job_id)
            hosted.set_status("cancelled")
            hosted.close()
            self.jobs = {other: kept for other, kept in self.jobs.items() if other != job_id}
            if hosted.mirror:
                hosted.mirror.mark_deleted()
            delete(RunFolder(hosted.run.dir))
            self._seen.discard(hosted.run.run_id)

    def _folders(self) -> list[str]:
        return sorted(path.parent.name for path in self.root.glob(f"[!.]*/{MANIFEST}"))

    def _host(self, path: Path) -> HostedJob:
        self._seen.add(path.name)
        hosted = HostedJob(path, self.mirror_url)
        self.jobs = self.jobs | {hosted.info["id"]: hosted}
        return hosted

    def _host_new_jobs(self) -> None:
        """Host the jobs that were made for a coordinator. One locked by another process is hosted once it is free."""
        with self._changing:
            for name in self._folders():
                if name in self._seen:
                    continue
                run = RunFolder(self.root / name)
                if run.kind != "federated" or not run.manifest.get("hosted"):
                    self._seen.add(name)
                elif id_of(run) not in self.jobs and not is_locked(run.path):
                    try:
                        self._host(run.path)
                    except (TrainkitError, OSError) as error:
                        if is_locked(run.path):  # another command was quicker
                            self._seen.discard(name)
                        else:
                            say(f"error: {name} is not hosted: {explain(error)}")

    def _watch(self) -> None:
        """Closing a round may be slow, so it runs in a thread pool and does not delay other jobs."""
        watchers: dict[HostedJob, JobWatcher] = {}
        busy: dict[object, Future[None]] = {}  # by job; the scan of the runs folder is under `self`
        next_scan = 0.0
        with ThreadPoolExecutor(4, "trainkit-jobs") as pool:
            while not self._ended.wait(TICK):
                for key, future in list(busy.items()):
                    if future.done() and (error := busy.pop(key).exception()):
                        traceback.print_exception(error)  # a bug, or a user's code: the other jobs continue
                is_scan = time.monotonic() >= next_scan
                if is_scan:
                    next_scan = time.monotonic() + 10 * TICK
                    if self not in busy:
                        busy[self] = pool.submit(self._host_new_jobs)
                watchers = {hosted: watchers.get(hosted) or JobWatcher(hosted) for hosted in self.jobs.values()}
                for hosted, watcher in watchers.items():
                    if hosted not in busy and (is_scan or hosted.running_job) and watcher.needs_attention():
                        busy[hosted] = pool.submit(watcher.handle_pending)
