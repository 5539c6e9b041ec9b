"""What a learner starts from. The first use of an origin makes the learner's run, and later uses find it again."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainkit.base.console import say
from trainkit.base.errors import InputError
from trainkit.config.load import load_config
from trainkit.config.objectives import ObjectiveKeys
from trainkit.config.schema import Config
from trainkit.experiment.run_code import FOLDER, FUNCTIONS, all_code_of, originals
from trainkit.experiment.run_data import has_protected_data
from trainkit.runs.checkpoints.checkpoint import Checkpoint
from trainkit.runs.create import create_run
from trainkit.runs.folder import UNTRUSTED, RunFolder
from trainkit.runs.locate import PathLike, list_runs, runs_root
from trainkit.runs.manifest import LearnerSource, Manifest

DEFAULT_LR = 1e-3


@dataclass(frozen=True)
class Origin:
    source: RunFolder  # a trained run, or a learner's own
    checkpoint: Checkpoint  # of the source: what a new learner starts from
    trainable: list[str] | None  # None: the newest learner's patterns, or else what the source run trained
    root: Path  # the runs folder that holds the learner

    @staticmethod
    def of(
        source: RunFolder, checkpoint: str | int, trainable: Sequence[str] | None, runs: PathLike | None
    ) -> "Origin":
        if isinstance(trainable, str):
            trainable = [trainable]
        patterns = None if trainable is None else list(trainable)
        if patterns == []:
            raise InputError("The list of trainable patterns is empty. Give a pattern, or omit it to train all.")
        if source.kind == "learner" and checkpoint not in ("current", "default"):
            raise InputError(f"{source.id} continues from its current checkpoint. Roll it back to choose another.")
        if source.kind == "learner" and patterns not in (None, existing := source.manifest["learner"]["trainable"]):
            raise InputError(
                f"The trainable patterns of {source.id} are {existing or 'all'}, and cannot change. "
                "Start from its source run."
            )
        root = runs_root(runs) if runs else source.path.parent
        return Origin(source, source.store.find(checkpoint), patterns, root)

    def find_learner(self) -> RunFolder | None:
        if self.source.kind == "learner":
            return self.source
        for run in reversed(list_runs(self.root)):
            learner = run.manifest.get("learner", {})
            if learner.get("source") == self._record() and self.trainable in (None, learner["trainable"] or ["*"]):
                return run
        return None

    def create_learner(self) -> RunFolder:
        """The new run copies the source's data, code and base model, so that it works without the source."""
        source = self.source
        config = self.learner_config()
        if (source.path / UNTRUSTED).exists():
            all_code_of(source, config)
        kept = (path for name in ("data", FOLDER, FUNCTIONS, "base") for path in (source.path / name).rglob("*"))
        contents = {path.relative_to(source.path).as_posix(): path for path in kept if path.is_file()}
        manifest: Manifest = {
            "kind": "learner",
            "learner": {"source": self._record(), "trainable": self.trainable},
            "attempts": [],
            "parameters": source.manifest["parameters"],
            "data": source.manifest["data"],
            "code_sha256": source.manifest["code_sha256"],
            "binding": source.manifest["binding"],
            "copies": source.manifest["copies"],
            "declared_metrics": source.manifest.get("declared_metrics", []),
        }
        if functions := source.manifest.get("functions"):
            manifest["functions"] = functions
        if has_protected_data(source):
            manifest["learner"]["has_protected_data"] = True
        earlier = [run for run in list_runs(self.root) if source_id(run) == source.id]
        used_files = originals(config.code, source.manifest["copies"])
        path = create_run(
            self.root, config.name, config.seed, config.to_dict(), manifest, contents, used_files, [source.path]
        )
        say(f"{source.id} stays as it is. It learns in a run of its own: {path.name}")
        if earlier:
            say(
                f"note   {earlier[-1].id} began from other weights of that run, or with other trainable patterns. "
                "It keeps its reviews and all that it has learnt: give its name to continue it."
            )
        return RunFolder(path)

    def _record(self) -> LearnerSource:
        return {"run_id": self.source.id, "weights_sha256": self.checkpoint.info().get("weights_sha256")}

    def learner_config(self) -> Config:
        source_config = load_config(self.source.config)
        lr = min(source_config.optim.lr, DEFAULT_LR) if source_config.model.pretrained else DEFAULT_LR
        kept_keys = {"steps", "batch", "micro_batch", "eval_examples", "refit_steps", *ObjectiveKeys.model_fields}
        own = {
            "name": f"learner-{source_config.name[:180]}",  # so that no prefix of the source's id matches this run
            "device": "cpu",
            "optim": {"lr": max(lr, 1e-6), "schedule": "constant", "warmup": 0, "weight_decay": 0},
            "train": source_config.train.model_dump(include=kept_keys) | {"keep": "all", "precision": "float32"},
        }
        inherited = {key: value for key, value in source_config.to_dict().items() if key not in ("federated", "mirror")}
        return load_config(inherited | own)


def source_id(run: RunFolder) -> str | None:
    """The id of the run that a learner began from. None for any other run."""
    return run.manifest.get("learner", {}).get("source", {}).get("run_id")
