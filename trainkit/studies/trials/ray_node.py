"""A trial on a node of a Ray cluster: the task, and the process that it starts.

The driver has made the run, so a node only ever resumes one, and needs no file that the run's folder keeps. A node that
shares the driver's disk trains in that folder. Any other restores the run from its mirror, into a scratch folder.
"""

import itertools
import json
import os
import platform
import signal
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from subprocess import PIPE, Popen
from tempfile import TemporaryFile

import trainkit
from trainkit.base import files
from trainkit.base.errors import TrainkitError
from trainkit.launch.rendezvous import Rendezvous
from trainkit.launch.resume import continue_run
from trainkit.runs.folder import CONFIG, RunFolder
from trainkit.runs.locate import runs_root
from trainkit.runs.mirrors.mirror import WRITER, address_of, check_writer, restore
from trainkit.runs.mirrors.remote import Remote
from trainkit.studies.trials.process import run_as_trial
from trainkit.studies.trials.trust import trust_if_own

MAX_PRINTED = 20_000  # bytes, from the end of a trial's output
# When the driver dies, Ray kills its workers and their children. As a grandchild, the trial has time to save.
_GO_BETWEEN = "import subprocess, sys; s = subprocess.call(sys.argv[1:]); sys.exit(128 - s if s < 0 else s)"


@dataclass(frozen=True)
class Driver:
    version: str
    marker: str  # a file in its runs folder with a new name. A node that sees it shares that disk.
    folder: str  # its working folder
    cache: str  # of its prepared data

    @property
    def shares_disk(self) -> bool:
        return os.path.exists(self.marker)  # noqa: PTH110 (Path raises on a private folder)


@dataclass(frozen=True)
class Work:
    run_id: str
    config: str  # the run's config.yaml
    stop_at: int | None
    own_code: list[str] | None  # None if the driver does not trust the run either
    mirror: str | None
    paths: list[str]  # those in the config that exist on the driver


@dataclass(frozen=True)
class Ending:
    host: str
    shares_disk: bool
    status: int  # the process's: negative or above 128 after a signal
    printed: str
    lacks: list[str]  # of the work's paths


def problem_here(driver: Driver, has_mirror: bool) -> str | None:
    """Why this node can run no trial."""
    node = f"The node {platform.node()}"
    if trainkit.__version__ != driver.version:
        return f"{node} has trainkit {trainkit.__version__}, and this machine {driver.version}. Install the same one."
    if not (has_mirror or driver.shares_disk):
        return (
            f"{node} does not see {Path(driver.marker).parent}. Put the runs on a disk that all nodes share, with "
            "--runs, or add a mirror that all can reach: mirror=URL"
        )
    return None


def run_trial(driver: Driver, work: Work, variables: dict[str, str]) -> Ending:
    """The Ray task. When it is cancelled or its worker dies, the trial's stdin closes, and the trial pauses."""
    if problem := problem_here(driver, bool(work.mirror)):  # it may have joined after the sweep began
        return Ending(platform.node(), driver.shares_disk, 1, problem, [])
    # A node that a script started with `&` ignores SIGINT, and Ray could then cancel no task.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    cache = {"TRAINKIT_DATA": driver.cache} if driver.shares_disk and os.access(driver.cache, os.W_OK) else {}
    folder = driver.folder if os.access(driver.folder, os.W_OK) else None  # a user's code may open relative paths
    program = [
        sys.executable,
        "-S",
        "-c",
        _GO_BETWEEN,
        sys.executable,
        "-m",
        __name__,
        json.dumps([asdict(driver), asdict(work)]),
    ]
    with TemporaryFile() as output:
        environment = cache | os.environ | variables
        process = Popen(
            program, cwd=folder, env=environment, stdin=PIPE, stdout=output, stderr=output, start_new_session=True
        )
        assert process.stdin
        while process.returncode is None:
            try:
                while process.poll() is None:
                    time.sleep(0.05)
            except KeyboardInterrupt:  # how Ray cancels a task. It would not interrupt `wait`.
                process.stdin.close()
        process.stdin.close()
        output.seek(max(0, output.seek(0, os.SEEK_END) - MAX_PRINTED))
        printed = output.read().decode(errors="replace").strip()
    lacks = [path for path in work.paths if not os.path.exists(path)]  # noqa: PTH110
    return Ending(platform.node(), driver.shares_disk, process.returncode, printed, lacks)


def _train(driver: Driver, work: Work) -> int:
    if driver.shares_disk:
        return _resume(RunFolder(Path(driver.marker).with_name(work.run_id)), work)
    files.remove_abandoned(runs_root())
    scratch = files.scratch_path(runs_root() / "trial")
    run = _restored(work, scratch)
    try:
        return _resume(run, work)
    finally:
        _clear_away(RunFolder(run.path))


def _resume(run: RunFolder, work: Work) -> int:
    """If this node has other data at the same path, the run's own copy is used."""
    with Rendezvous(1) as rendezvous:
        result = continue_run(run, (), rendezvous, work.stop_at, refuse_edits=False)
    return 128 + result.signal if result.signal else 0


def _restored(work: Work, scratch: Path) -> RunFolder:
    assert work.mirror
    address = address_of(work.mirror, work.run_id)
    try:
        run = restore(address, scratch)
        check_writer(Remote.at(address), os.environ[WRITER])
    except TrainkitError as error:
        files.remove(scratch)
        raise TrainkitError(
            f"{str(error).rstrip('.')}. Every node must reach the mirror, with its credentials."
        ) from None
    (run.path / CONFIG).write_text(work.config, "utf-8")
    if work.own_code is not None:
        trust_if_own(run, work.own_code)
    return run


def _clear_away(run: RunFolder) -> None:
    """Delete the scratch folder. A run that has not reached the mirror is kept, on this node."""
    scratch = run.path.parent
    mirror = run.status.get("mirror") or {}
    is_own = run.status.get("writer", {}).get("pid") == os.getpid()  # otherwise it never began
    problem = mirror.get("error") if is_own else None
    if problem and not mirror.get("is_taken_over"):
        places = (scratch.with_name(f"unsent-{number}") / run.id for number in itertools.count(1))
        kept = next(place for place in places if not place.exists())
        files.make_folder(kept.parent)
        files.rename(run.path, kept)
        problem = f"The run did not reach its mirror ({problem}). It is kept on that node, in {kept}"
    files.remove(scratch)
    if problem:
        raise TrainkitError(f"{problem}.")


if __name__ == "__main__":
    _driver, _work = json.loads(sys.argv[1])
    run_as_trial(lambda: _train(Driver(**_driver), Work(**_work)))
