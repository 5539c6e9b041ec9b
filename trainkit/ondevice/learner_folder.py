"""A learner's own run. The first use of a trained run starts one, and later uses find it again."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainkit.base.console import say
from trainkit.base.errors import InputError
from trainkit.config.load import load_config
from trainkit.config.objectives import ObjectiveKeys
from trainkit.experiment.run_code import code_of, originals
from trainkit.experiment.run_data import has_protected_data
from trainkit.runs.checkpoint import Checkpoint
from trainkit.runs.create import create_run
from trainkit.runs.folder import UNTRUSTED, RunFolder
from trainkit.runs.locate import PathLike, list_runs, runs_root
from trainkit.runs.manifest import LearnerSource, Manifest

DEFAULT_LR = 1e-3


@dataclass(frozen=True)
class LearnerFolder:
    """Where a learner of `source` lives, whether or not its run has been made."""

    source: RunFolder
    checkpoint: Checkpoint  # of the source: what a new learner starts from
    trainable: list[str] | None  # None: the newest learner's patterns, or else what the source run trained
    root: Path

    @staticmethod
    def of(
        source: RunFolder, checkpoint: str | int, trainable: Sequence[str] | None, runs: PathLike | None
    ) -> "LearnerFolder":
        patterns = None if trainable is None else [trainable] if isinstance(trainable, str) else list(trainable)
        if patterns == []:
            raise InputError("The list of trainable patterns is empty. Give a pattern, or omit it to train all.")
        if source.kind == "learner" and checkpoint not in ("current", "default"):
            raise InputError(f"{source.id} continues from its current checkpoint. Roll it back to choose another.")
        if source.kind == "learner" and patterns not in (None, existing := source.manifest["learner"]["trainable"]):
            raise InputError(
                f"The trainable patterns of {source.id} are {existing or 'all'}, and cannot change. "
                "Start from its source run."
            )
        return LearnerFolder(
            source, source.store.find(checkpoint), patterns, runs_root(runs) if runs else source.path.parent
        )

    def find(self) -> RunFolder | None:
        if self.source.kind == "learner":
            return self.source
        for run in reversed(list_runs(self.root)):
            facts = run.manifest.get("learner", {})
            if facts.get("source") == self._origin() and self.trainable in (None, facts["trainable"] or ["*"]):
                return run
        return None

    def create(self) -> RunFolder:
        """The new run copies the source's data, code and base model, so that it works without the source."""
        source, config = self.source, self._config()
        if (source.path / UNTRUSTED).exists():
            code_of(source, load_config(config).code)
        kept = (path for name in ("data", "code", "base") for path in (source.path / name).rglob("*"))
        contents = {path.relative_to(source.path).as_posix(): path for path in kept if path.is_file()}
        manifest: Manifest = {
            "kind": "learner",
            "learner": {"source": self._origin(), "trainable": self.trainable},
            "attempts": [],
            "parameters": source.manifest["parameters"],
            "data": source.manifest["data"],
            "code_sha256": source.manifest["code_sha256"],
            "binding": source.manifest["binding"],
            "copies": source.manifest["copies"],
            "declared_metrics": source.manifest.get("declared_metrics", []),
        }
        if has_protected_data(source):
            manifest["learner"]["has_protected_data"] = True
        learners = [(run, run.manifest.get("learner", {}).get("source", {})) for run in list_runs(self.root)]
        earlier = [run for run, origin in learners if origin.get("run_id") == source.id]
        used_files = originals(load_config(config).code, source.manifest["copies"])
        path = create_run(
            self.root, config["name"], config["seed"], config, manifest, contents, used_files, [source.path]
        )
        say(f"{source.id} stays as it is. It learns in a run of its own: {path.name}")
        if earlier:
            say(
                f"note   {earlier[-1].id} began from other weights of that run, or with other trainable patterns. "
                "It keeps its reviews and all that it has learnt: give its name to continue it."
            )
        return RunFolder(path)

    def _origin(self) -> LearnerSource:
        return {"run_id": self.source.id, "weights_sha256": self.checkpoint.info().get("weights_sha256")}

    def _config(self) -> dict[str, Any]:
        source_config = load_config(self.source.config)
        lr = min(source_config.optim.lr, DEFAULT_LR) if source_config.model.pretrained else DEFAULT_LR
        own = {
            "name": f"learner-{source_config.name[:180]}",  # so that no prefix of the source's id matches this run
            "device": "cpu",
            "optim": {"lr": max(lr, 1e-6), "schedule": "constant", "warmup": 0, "weight_decay": 0},
            "train": source_config.train.model_dump(
                include={"steps", "batch", "micro_batch", "eval_examples", *ObjectiveKeys.model_fields}
            )
            | {"keep": "all", "precision": "float32"},
        }
        inherited = {key: value for key, value in source_config.to_dict().items() if key not in ("federated", "mirror")}
        return load_config(inherited | own).to_dict()
