"""Trials on this machine, each in a process of its own."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, Popen
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING, Any

from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import run_paths
from trainkit.studies.trials.finder import match_runs, use_own_places
from trainkit.studies.trials.runner import Runner, cause_in
from trainkit.studies.trials.trial import Trial

if TYPE_CHECKING:
    from trainkit.experiment.build import Experiment


@dataclass
class LocalJob:
    trial: Trial
    root: Path
    process: Popen[bytes]
    output: IO[bytes]
    others: set[Path]  # the runs that existed before it started
    on_new_run: Callable[[list[Trial]], None]

    def ask_to_pause(self) -> None:
        if self.process.stdin:
            self.process.stdin.close()

    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def find_run(self) -> None:
        if self.trial.run:
            self.trial.run = RunFolder(self.trial.run.path)
        else:
            new = (RunFolder(path) for path in run_paths(self.root) if path not in self.others)
            match_runs([self.trial], new, may_have_moved=False)
            self.on_new_run([self.trial])

    def collect(self) -> bool:
        was_asked = bool(self.process.stdin and self.process.stdin.closed)
        self.ask_to_pause()
        self.find_run()
        with self.output:
            self.output.seek(0)
            printed = self.output.read().decode(errors="replace").strip()
        if self.process.returncode and not was_asked and not self.trial.is_finished:
            killed = self.process.returncode < 0 or not printed
            self.trial.error = "Its process was killed." if killed else cause_in(printed)
        return False


class LocalRunner(Runner):
    def __init__(self, root: Path, jobs: int) -> None:
        super().__init__(root)
        self._jobs = jobs
        self._slots: list[LocalJob | None] = []

    def check(self, experiment: "Experiment") -> bool:
        from trainkit.launch.attempt import Attempt
        from trainkit.training.ranks import Ranks

        device = Attempt(experiment, Ranks(), None, None).runtime.device
        return device.type == "cuda" and device.index is None

    def prepare(self, trials: list[Trial]) -> int:
        self._slots = [None] * min(self._jobs, len(trials))
        return len(self._slots)

    def launch(self, trial: Trial, on_new_run: Callable[[list[Trial]], None]) -> LocalJob:
        slot = next(number for number, job in enumerate(self._slots) if job is None or job.output.closed)
        use_own_places(trial)
        work: dict[str, Any] = {"run": trial.run and str(trial.run.path), "config": trial.config}
        work |= {"root": str(self.root), "stop_at": trial.next_stop}
        work |= {"argv": sys.argv, "config_files": list(map(str, trial.config_files))}
        output = TemporaryFile()  # noqa: SIM115 (closed by `collect`)
        program = [sys.executable, "-m", "trainkit.studies.trials.process", json.dumps(work)]
        pipes: dict[str, Any] = {"stdin": PIPE, "stdout": output, "stderr": output}
        others = set(run_paths(self.root))
        process = Popen(program, env=os.environ | self._share(trial, slot), start_new_session=True, **pipes)
        job = self._slots[slot] = LocalJob(trial, self.root, process, output, others, on_new_run)
        return job

    def look_around(self) -> int:
        for job in self._slots:
            if job and not (job.trial.run or job.output.closed):
                job.find_run()
        return len(self._slots)

    def _share(self, trial: Trial, slot: int) -> dict[str, str]:
        import torch

        numbers = [str(number) for number in range(torch.cuda.device_count())]
        gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",") if "CUDA_VISIBLE_DEVICES" in os.environ else numbers
        share = device_share(slot, len(self._slots), gpus if trial.on_gpu else [], torch.get_num_threads())
        if attempt := trial.last_attempt:
            share["OMP_NUM_THREADS"] = str(attempt["threads"])
        return share


def device_share(slot: int, jobs: int, gpus: list[str], cores: int) -> dict[str, str]:
    """The environment that gives a job its part of the machine."""
    threads = {"OMP_NUM_THREADS": str(max(1, cores // jobs))}
    return threads | ({"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {})
