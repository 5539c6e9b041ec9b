"""Trials on a Ray cluster. Ray places them. The driver makes their runs, and launches a lost one again."""

import logging
import os
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import trainkit
from trainkit.base import console, files, units
from trainkit.base.errors import InputError, TrainkitError, explain, first_line
from trainkit.config.load import load_config
from trainkit.data.io.cache import data_root
from trainkit.runs.folder import CONFIG, LOG, UNTRUSTED, RunFolder
from trainkit.runs.manifest import Manifest
from trainkit.runs.mirrors import sync
from trainkit.runs.mirrors.mirror import CHECK_EVERY, WRITER, check_place
from trainkit.studies.trials import ray_node
from trainkit.studies.trials.finder import update_from_mirror, use_own_places
from trainkit.studies.trials.ray_node import Driver, Ending, Work
from trainkit.studies.trials.ray_variables import variables_to_send
from trainkit.studies.trials.runner import Runner, cause_in
from trainkit.studies.trials.trial import Trial

if TYPE_CHECKING:
    from trainkit.experiment.build import Experiment

MAX_LOSSES = 3  # in a row, of a trial that has saved nothing in between
CONNECT_TIMEOUT = 5  # seconds
PROBE_TIMEOUT = 30.0  # seconds for the nodes to say whether they can run trials
NODES_EVERY = 10.0  # seconds between looks at the list of nodes

Node = dict[str, Any]  # as `ray.nodes` describes it


@dataclass(frozen=True)
class Needs:
    cpus: int
    gpus: int

    def fits(self, node: Node) -> bool:
        return bool(node["Resources"].get("CPU", 0) >= self.cpus and node["Resources"].get("GPU", 0) >= self.gpus)

    def __str__(self) -> str:
        return units.plural(self.cpus, "CPU") + (" and a GPU" if self.gpus else "")


@contextmanager
def ray_runner(address: str, root: Path, jobs: int | None, named_variables: Sequence[str]) -> Iterator["RayRunner"]:
    variables = variables_to_send(named_variables)
    with redirect_stdout(sys.stderr):  # where Ray reports a node's death, which would spoil --json
        _connect(address)
        import ray

        runner = RayRunner(root, jobs, variables)
        try:
            yield runner
        finally:
            runner.marker.unlink(missing_ok=True)
            ray.shutdown()


class RayRunner(Runner):
    running_word = "on the cluster"

    def __init__(self, root: Path, jobs: int | None, variables: dict[str, str]) -> None:
        import ray

        super().__init__(root)
        self.marker = files.scratch_path(root / "driver")
        self._jobs = jobs
        self._variables = variables
        self._driver = Driver(trainkit.__version__, str(self.marker), str(Path.cwd()), str(data_root()))
        self._task = ray.remote(ray_node.run_trial)
        self._losses: Counter[tuple[str, int]] = Counter()  # by trial and saved step
        self._needs: set[Needs] = set()  # of the present trials
        self._probed: set[tuple[str, bool]] = set()
        self._nodes: list[Node] = []
        self._list_nodes()

    def check(self, experiment: "Experiment") -> bool:
        """The device and its memory are the node's to check."""
        config = experiment.config
        if config.mirror:
            check_place(config.mirror, self.root)
        if ":" in config.device:
            raise InputError(f"Ray chooses a trial's GPU, so device cannot be {config.device}. Set device=cuda.")
        has_gpus = any(node["Resources"].get("GPU") for node in self._nodes)
        return config.device == "cuda" or (config.device == "auto" and has_gpus)

    def prepare(self, trials: list[Trial]) -> int:
        self._list_nodes()
        self._needs = set(map(_needs, trials))
        for trial in trials:
            if not any(map(_needs(trial).fits, self._nodes)):
                raise InputError(f"{trial.label} needs {_needs(trial)}{self._why_nothing_fits(trial)}")
        if trials:
            self._probe(has_mirror=all(trial.mirror for trial in trials))
            each = " or ".join(sorted(map(str, self._needs)))
            count = sum(any(needs.fits(node) for needs in self._needs) for node in self._nodes)
            self.say_once(f"ray    A trial takes {each}, and fits on {units.plural(count, 'node')}.")
        return self._room

    def launch(self, trial: Trial, on_new_run: Callable[[list[Trial]], None]) -> "RayJob":
        job = RayJob(trial, self._losses)
        variables = dict(self._variables)
        try:
            if not trial.run:
                trial.run = _new_run(trial, self.root)
                on_new_run([trial])
            if trial.mirror:
                variables |= self._hand_over(trial, trial.mirror, job)
            if trial.is_finished:
                return job
            use_own_places(trial)
            config = (trial.run.path / CONFIG).read_text("utf-8")
        except (TrainkitError, OSError) as error:
            trial.error = explain(error)
            return job
        needs = _needs(trial)
        variables |= {"OMP_NUM_THREADS": str(needs.cpus)} | ({} if needs.gpus else {"CUDA_VISIBLE_DEVICES": ""})
        mirror = None if job.mirror_error else trial.mirror
        own_code = None if (trial.run.path / UNTRUSTED).exists() else trial.own_code
        paths = _paths_in(trial.config | {"mirror": None})
        work = Work(trial.run.id, config, trial.next_stop, own_code, mirror, paths)
        task = self._task.options(name=trial.run.id, num_cpus=needs.cpus, num_gpus=needs.gpus, max_retries=0)
        job.task = task.remote(self._driver, work, variables)
        job.done = job.task.future().done
        return job

    def look_around(self) -> int:
        if time.monotonic() - self._listed_at > NODES_EVERY:
            self._list_nodes()
            for needs in self._needs:
                if not any(map(needs.fits, self._nodes)):
                    self.say_once(f"note   No node with {needs} is left. The trials wait for one to join.")
        return self._room

    @property
    def _room(self) -> int:
        """Twice what fits, so that no node waits for the driver, and an autoscaler sees that more are wanted."""
        resource = "GPU" if all(needs.gpus for needs in self._needs) else "CPU"
        return self._jobs or 2 * max(1, int(sum(node["Resources"].get(resource, 0) for node in self._nodes)))

    def _list_nodes(self) -> None:
        import ray

        self._nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        self._listed_at = time.monotonic()

    def _why_nothing_fits(self, trial: Trial) -> str:
        if _needs(trial).gpus and not any(node["Resources"].get("GPU") for node in self._nodes):
            return ", and no node has a GPU. Add one that has, or set device=cpu."
        nodes = (node for node in self._nodes if node["Resources"].get("GPU", 0) >= _needs(trial).gpus)
        most = max((node["Resources"].get("CPU", 0) for node in nodes), default=0)
        if trial.last_attempt and not trial.config["train"].get("threads"):
            return f" to resume exactly, and no node has more than {most:g}. Add a larger one, or leave out --ray."
        return f", and no node has more than {most:g}. Add a larger one, or lower train.threads."

    def _probe(self, has_mirror: bool) -> None:
        """Before any run is made, ask each node that may get a trial whether it could run one."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        files.copy(b"", self.marker)
        files.remove_abandoned(self.root)  # such as a killed driver's marker
        probe = ray.remote(ray_node.problem_here)
        asked = {}
        for node in self._nodes:
            if any(needs.fits(node) for needs in self._needs) and (node["NodeID"], has_mirror) not in self._probed:
                self._probed.add((node["NodeID"], has_mirror))
                there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                task = probe.options(num_cpus=0, max_retries=0, scheduling_strategy=there)
                asked[task.remote(self._driver, has_mirror)] = node["NodeManagerHostname"]
        for answer in ray.wait(list(asked), num_returns=len(asked), timeout=PROBE_TIMEOUT)[0] if asked else ():
            try:
                problem = ray.get(answer)
            except (ray.exceptions.RayTaskError, ray.exceptions.RaySystemError) as error:
                problem = f"The node {asked[answer]} cannot run trainkit ({_cause_of(error)}). Install it there."
            except ray.exceptions.RayError:  # it has just died
                continue
            if problem:
                raise InputError(problem)

    def _hand_over(self, trial: Trial, url: str, job: "RayJob") -> dict[str, str]:
        """Stop the copy's last writer, and make the run and its copy equal. Returns the new writer's variables."""
        assert trial.run
        try:
            writer = sync.take_over(trial.run, url)
            try:
                update_from_mirror(trial, url)
            except TrainkitError:  # the last writer may have pruned a checkpoint before it saw the new name
                time.sleep(2 * CHECK_EVERY)
                update_from_mirror(trial, url)
            sync.upload(trial.run, url, writer)
        except TrainkitError as error:  # a node that shares the disk can train all the same
            self.say_once(f"warning: {error}")
            job.mirror_error = str(error)
            return {}
        return {WRITER: writer}


@dataclass
class RayJob:
    trial: Trial
    losses: Counter[tuple[str, int]]
    task: Any = None  # Ray's reference to its result. None if it was not launched.
    done: Callable[[], bool] = lambda: True
    mirror_error: str | None = None  # why the run could not be put into its mirror
    was_asked: bool = False

    def ask_to_pause(self) -> None:
        import ray

        if self.task and not self.was_asked:
            ray.cancel(self.task)
        self.was_asked = True

    def has_ended(self) -> bool:
        return self.done()

    def collect(self) -> bool:
        import ray

        if self.task is None:
            return False
        trial = self.trial
        ending = loss = None
        try:
            ending = ray.get(self.task)
        except ray.exceptions.TaskCancelledError:
            pass
        except ray.exceptions.RayTaskError as error:
            trial.error = None if self.was_asked else _cause_of(error)
        except ray.exceptions.OutOfMemoryError:
            loss = "its node ran out of memory"
        except ray.exceptions.RayError:
            loss = "its node or its worker died"
        fetch_error = self._fetch_run()
        if ending:
            loss = self._read(ending)
        if not loss:  # otherwise its next launch tries again
            trial.error = trial.error or fetch_error
        if not loss or self.was_asked or trial.error:
            return False
        if trial.is_finished:  # its last upload may have been cut off, which another launch makes up for
            return bool(trial.mirror)
        self.losses[trial.identity, trial.saved_step] += 1
        if self.losses[trial.identity, trial.saved_step] >= MAX_LOSSES:
            trial.error = f"It was lost {MAX_LOSSES} times with no new checkpoint. The last time, {loss}."
            return False
        console.say(f"{trial.label}: {loss}. It goes on from step {trial.saved_step:,}.")
        return True

    def _fetch_run(self) -> str | None:
        """Returns why it could not be fetched from its mirror, if it could not."""
        assert self.trial.run
        self.trial.run = RunFolder(self.trial.run.path)
        if self.trial.mirror and not (self.mirror_error or self.trial.is_finished or self.trial.is_held):
            try:
                update_from_mirror(self.trial, self.trial.mirror)
            except TrainkitError as error:
                return str(error)
        return None

    def _read(self, ending: Ending) -> str | None:
        """Record the trial's error, if it has one. Returns how it was lost, if it was."""
        trial = self.trial
        if trial.is_finished:
            for warning in trial.run.scores.get("warnings", []) if trial.run else ():
                if lack := _lack_behind(warning, ending):  # such as of test data
                    console.say(f"warning: {trial.label}: {warning}\n{lack}")
        elif ending.status < 0 or ending.status > 128 or (ending.status and not ending.printed):
            return f"its process on {ending.host} was killed"
        elif ending.status and not self.was_asked:
            cause = cause_in(ending.printed)
            if self.mirror_error and not ending.shares_disk:
                trial.error = self.mirror_error
            elif lack := _lack_behind(cause, ending):  # the cause's own advice is for `resume`
                trial.error = f"{cause.partition('. ')[0].rstrip('.')}. {lack}"
            else:
                trial.error = f"On {ending.host}: {cause}"
        return None


def _connect(address: str) -> None:
    """Left to itself, Ray tries for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        place = (parts.hostname, parts.port) if parts.netloc == address and "@" not in address else (None, None)
    except ValueError:
        place = (None, None)
    host, port = place
    joining = "If this machine is no node of the cluster, join it: ray start --address HOST:PORT --num-cpus 0"
    if not (host and port):
        raise InputError(f"--ray takes the HOST:PORT that `ray start --head` printed, such as head:6379. {joining}")
    try:
        socket.create_connection((host, port), CONNECT_TIMEOUT).close()
    except OSError as error:
        raise InputError(
            f"Nothing answers at {address} ({error.strerror or error}). Start a cluster there: ray start --head"
        ) from None
    if host in ("localhost", "127.0.0.1", "::1"):  # or Ray would replace it with this machine's outer address
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")  # Ray reads these when it is imported
    os.environ.setdefault("RAY_gcs_server_request_timeout_seconds", str(3 * CONNECT_TIMEOUT))
    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL)
    except Exception as error:  # it has no class of its own for these
        cause = first_line(error.__cause__ or error).rstrip(".")
        raise InputError(f"Cannot use {address} as the head of a Ray cluster ({cause}). {joining}") from None


def _needs(trial: Trial) -> Needs:
    """They do not depend on the node, since the number of threads can change the weights."""
    attempt = trial.last_attempt
    threads = trial.config["train"].get("threads") or (attempt["threads"] if attempt else 1)
    return Needs(threads, int(attempt["device"] == "cuda" if attempt else trial.on_gpu))


def _new_run(trial: Trial, root: Path) -> RunFolder:
    """A run that is paused before its first step. Its log has what reading the data said."""
    from trainkit.experiment.build import new_experiment
    from trainkit.experiment.create import create_run_folder
    from trainkit.launch.roles import new_attempt
    from trainkit.training.ranks import Ranks

    with console.silenced(), console.transcript() as transcript:
        experiment = new_experiment(load_config(trial.config), root)
        entries: Manifest = {"kind": "train"}
        if experiment.config.federated:
            entries = new_attempt(experiment, Ranks(), None, None).manifest_entries()
        path = create_run_folder(experiment, root, entries | {"state": "paused"}, trial.config_files)
        transcript.attach(path / LOG)
    return RunFolder(path)


def _paths_in(value: Any) -> list[str]:
    """The files and folders of this machine that a config names, under any key."""
    if isinstance(value, dict | list):
        return [path for inner in (value.values() if isinstance(value, dict) else value) for path in _paths_in(inner)]
    return [value] if isinstance(value, str) and os.path.isabs(value) and os.path.exists(value) else []  # noqa: PTH110, PTH117


def _lack_behind(message: str, ending: Ending) -> str | None:
    """What to say if a message is about a file that only the driver has."""
    if lacks := [path for path in ending.lacks if path in message]:
        return f"A run does not keep {lacks[0]}, and {ending.host} lacks it. Put it at that path on every node."
    return None


def _cause_of(error: Exception) -> str:
    """Ray's message is a traceback."""
    return str(error).strip().splitlines()[-1]
