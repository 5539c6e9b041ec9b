"""A learner's replay buffer: some of the model's original data, and the samples learnt by its checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainkit.base import files
from trainkit.base.errors import TrainkitError
from trainkit.base.hashing import sha256_file
from trainkit.data.examples import Examples
from trainkit.data.order import scramble
from trainkit.experiment.evaluate import task_on_own_data
from trainkit.experiment.reopen import config_for
from trainkit.experiment.run_data import has_protected_data
from trainkit.ondevice.samples import Samples
from trainkit.runs.checkpoints.checkpoint import file_problem
from trainkit.runs.folder import RunFolder
from trainkit.runs.run import RunWriter
from trainkit.tasks.predictor import Predictor
from trainkit.tasks.supervised import SupervisedTask
from trainkit.training.tensor_files import read_arrays, write_arrays

ORIGINAL = "data/original.safetensors"  # in the run
LEARNT = "samples.safetensors"  # in a checkpoint that `learn` made
ADOPTED = "adopted"  # marks a checkpoint imported from another run, which has learnt none of the earlier samples
MAX_EXAMPLES = 10_000  # kept of each split of the original data
MAX_BYTES = 100_000_000  # of their inputs
_KEYS_FOR_NEW_FILES = ("data.encoding", "data.decimal", "data.date_order", "data.columns", "data.sheet")


@dataclass(frozen=True)
class Split:
    trained: Samples
    held: Samples  # never trained on; in an ensemble, by the member that scores them

    def write(self, path: Path) -> None:
        arrays = {}
        for side, samples in {"trained": self.trained, "held": self.held}.items():
            arrays[f"{side}.inputs"] = samples.inputs
            arrays[f"{side}.targets"] = samples.targets
        write_arrays(path, arrays)

    @staticmethod
    def read(path: Path, has_folds: bool) -> "Split":
        arrays = read_arrays(path)
        sides = ("trained", "held")
        return Split(*(Samples(arrays[f"{side}.inputs"], arrays[f"{side}.targets"], has_folds) for side in sides))

    @property
    def all(self) -> Samples:
        return self.trained + self.held

    def __add__(self, other: "Split") -> "Split":
        return Split(self.trained + other.trained, self.held + other.held)

    def without(self, hashes: set[str]) -> "Split":
        return Split(self.trained[~self.trained.among(hashes)], self.held[~self.held.among(hashes)])


def original(writer: RunWriter, loaded: Predictor, overrides: Sequence[str]) -> Split:
    """A subset of the original data. It is copied into the run on first use, so the source's is not needed again."""
    run = RunFolder(writer.dir)
    path = run.path / ORIGINAL
    has_folds = bool(loaded.config.model.members)
    if sha256 := run.manifest["copies"].get(ORIGINAL):
        if problem := file_problem(run.path, ORIGINAL, sha256):
            raise TrainkitError(f"In {run.id}, {problem}. Restore it from a copy.")
        return Split.read(path, has_folds)
    overrides = [override for override in overrides if not override.startswith(_KEYS_FOR_NEW_FILES)]
    task = task_on_own_data(run, loaded, config_for(run, overrides), overrides)
    assert isinstance(task, SupervisedTask)
    # Records that were trained on under differential privacy must not be replayed without it.
    kept = Split(_subset(task.val if has_protected_data(run) else task.train), _subset(task.val))
    with files.replacing(path) as scratch:
        kept.write(scratch)
    writer.update_manifest({"copies": run.manifest["copies"] | {ORIGINAL: sha256_file(path)}})
    return Split.read(path, has_folds)


def learnt(run: RunFolder, like: Samples) -> Split:
    """The samples of the current checkpoint and its ancestors, so a rollback also forgets them. Later labels win."""
    found = Split(like[:0], like[:0])
    for checkpoint in reversed(run.store.lineage()):
        if (checkpoint.path / ADOPTED).exists():
            found = Split(like[:0], like[:0])
        if sha256 := checkpoint.receipt().get("files", {}).get(LEARNT):
            if problem := file_problem(checkpoint.path, LEARNT, sha256):
                raise TrainkitError(f"In {checkpoint.path}, {problem}. Restore it, or roll back to before it.")
            own = Split.read(checkpoint.path / LEARNT, like.has_folds)
            found = found.without(set(own.all.hashes())) + own
    return found


def _subset(examples: Examples) -> Samples:
    bytes_per_example = examples.inputs(np.zeros(1, np.int64)).nbytes
    max_rows = max(1, min(MAX_EXAMPLES, MAX_BYTES // bytes_per_example))
    shuffled = np.argsort(scramble(np.arange(len(examples), dtype=np.uint64), 1))
    rows = np.sort(shuffled[:max_rows])
    return Samples(examples.inputs(rows), examples.targets(rows))
