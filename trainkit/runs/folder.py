"""Reading a run folder. Readers take no lock and write nothing, except the `stop` file."""

import platform
import time
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from trainkit.base.errors import TrainkitError
from trainkit.base.files import check_schema, read_json
from trainkit.runs.checkpoints.checkpoint import Binding, Checkpoint, file_problem
from trainkit.runs.checkpoints.store import Store
from trainkit.runs.manifest import AttemptRecord, Manifest
from trainkit.runs.metrics import Metric, from_records, headline_metric
from trainkit.runs.metrics_log import Row, read_metrics

SCHEMA = 1  # of the whole folder
MANIFEST, CONFIG, STATUS, METRICS, LOG, STOP = (
    "manifest.json",
    "config.yaml",
    "status.json",
    "metrics.jsonl",
    "log.txt",
    "stop",
)
DIFF, LISTING = "code.diff", "data/sources.json"
SCORES = "scores.json"
BASE = "base/model.safetensors"  # in a run that was fine-tuned from another run, which may be pruned or deleted
MIRROR_MARK = "mirror.json"  # in a mirror's copy, and in no run that is trained in place
UNTRUSTED = "untrusted"  # in a run that came from a mirror, until the user passes --trust-code
SILENCE = 60  # seconds without a heartbeat after which a writer on another machine counts as gone


def _is_whole(manifest: dict[str, Any]) -> bool:
    """Whether it has what every command reads: a state, and a config for each attempt."""
    match manifest | {"attempts": manifest.get("attempts", [])}:
        case {"state": str(), "attempts": list(attempts)}:
            return all(isinstance(one, dict) and isinstance(one.get("config"), dict) for one in attempts)
    return False


class RunFolder:
    """A cached view of a run: each file is read once. Create a new instance to see later changes."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def id(self) -> str:
        return self.path.name

    @cached_property
    def manifest(self) -> Manifest:
        """{} if it is damaged; `checked_manifest` raises instead."""
        manifest = read_json(self.path / MANIFEST)
        is_later = isinstance(manifest.get("schema"), int) and manifest["schema"] > SCHEMA
        return cast(Manifest, manifest if is_later or _is_whole(manifest) else {})

    def checked_manifest(self) -> Manifest:
        check_schema(self.manifest, SCHEMA, self.path / MANIFEST)
        if not {"state", "kind"} <= self.manifest.keys():
            raise TrainkitError(
                f"{self.path / MANIFEST} is damaged. Restore it from a copy; "
                "`trainkit.load_checkpoint` can still read the weights under checkpoints/."
            )
        return self.manifest

    @cached_property
    def status(self) -> dict[str, Any]:
        return read_json(self.path / STATUS)

    @cached_property
    def config(self) -> dict[str, Any]:
        """The latest attempt's config. It is read from the manifest: JSON parses a hundred times faster than YAML."""
        if attempts := self.manifest.get("attempts"):
            return dict(attempts[-1]["config"])
        from trainkit.config.yaml_text import load_yaml

        return load_yaml(self.path / CONFIG) if (self.path / CONFIG).exists() else {}

    def config_problem(self) -> str | None:
        """Whether config.yaml is missing, empty or cut short. Any other difference may be a user's edit."""
        from trainkit.config.yaml_text import dump_yaml

        if not (self.path / CONFIG).is_file():
            return "is missing"
        if not (found := (self.path / CONFIG).read_bytes().strip(b"\0 \r\n")):  # a power cut can leave zeros
            return "is empty"
        recorded = dump_yaml(self.config).encode().strip() if self.manifest.get("attempts") else b""
        return "is cut short" if recorded != found and recorded.startswith(found) else None

    @property
    def kind(self) -> str:
        return str(self.manifest.get("kind", "unknown"))

    @property
    def can_resume(self) -> bool:
        """Whether `trainkit resume` knows how to train it."""
        return self.kind in ("train", "federated")

    @cached_property
    def state(self) -> str:
        """The manifest's state, or "interrupted" when it says running and the writer is gone."""
        state = str(self.manifest.get("state", "damaged"))
        if state == "running" and not self._writer_is_alive():
            state = str(read_json(self.path / MANIFEST).get("state", "damaged"))  # it may just have finished
            return "interrupted" if state == "running" else state
        return state

    @property
    def seconds(self) -> float:
        """Time spent so far, over all attempts."""
        return float(max(self.manifest.get("wall_seconds") or 0, self.status.get("seconds") or 0))

    @property
    def declared_metrics(self) -> list[Metric]:
        return from_records(self.manifest.get("declared_metrics", []))

    @property
    def store(self) -> Store:
        binding = self.manifest.get("binding")
        return Store(self.path / "checkpoints", Binding(**binding) if binding else None, self.declared_metrics)

    @cached_property
    def best_figures(self) -> dict[str, Any]:
        """If commands use the best checkpoint: its metrics, which stand for the run in place of the latest ones."""
        if self.manifest.get("state") == "completed" and "best_figures" in self.manifest:
            return self.manifest["best_figures"]
        trains = (attempt["config"].get("train", {}) for attempt in self.manifest.get("attempts", []))
        may_use_best = any(train.get("default_checkpoint") == "best" for train in trains)  # spares reading the store
        if not (may_use_best and (best := self.store.best_if_default())):
            return {}
        is_recorded = self.manifest.get("best_checkpoint") == best.name
        return self.manifest["best_figures"] if is_recorded else best.figures()

    @property
    def figures(self) -> dict[str, Any]:
        """The validation metrics of the checkpoint that commands use. While it trains, that may be only the loss."""
        at_end = self.manifest if self.manifest.get("state") != "running" else {}
        found = self.best_figures or {**self.status, **at_end}
        return {name: value for name, value in found.items() if name.startswith("val_")}

    @property
    def headline(self) -> str:
        """Its figure in its user's terms, such as `accuracy 83.20%`. Empty if it has none."""
        metric = headline_metric(self.figures, self.declared_metrics)
        return metric.format(value) if isinstance(value := self.figures.get(metric.name), int | float) else ""

    @property
    def split_description(self) -> str:
        """How its validation set was chosen, without the sentence on how to change that."""
        return str(self.manifest.get("data", {}).get("split", {}).get("description", "")).partition(". data.")[0]

    @cached_property
    def scores(self) -> dict[str, Any]:
        """The intervals, warnings and test figures of the checkpoint that commands use. Empty until the run ends."""
        scores = read_json(self.path / SCORES)
        if scores.get("schema") != 1 or self.manifest.get("state") != "completed":
            return {}
        is_same_attempt = scores.get("attempts") == len(self.manifest.get("attempts", []))
        return scores if is_same_attempt else {}

    def attempts_behind(self, checkpoint: Checkpoint) -> list[AttemptRecord]:
        """The attempts that trained these weights, oldest first, without those that a crash or a rollback undid."""
        chain, number = [], checkpoint.info().get("attempt")
        while number is not None:
            chain.append(self.manifest["attempts"][number])
            number = chain[-1]["continues"]
        return chain[::-1]

    def listing(self) -> dict[str, Any] | None:
        """For each data key, its files' names, hashes and sizes. None if the listing is damaged."""
        if file_problem(self.path, LISTING, self.manifest.get("copies", {}).get(LISTING, "")):
            return None
        return dict(read_json(self.path / LISTING)["sources"])

    def metrics(self) -> list[Row]:
        return read_metrics(self.path / METRICS)

    @property
    def parent(self) -> dict[str, Any]:
        """For a run that `refit` made: the `run_id` that it came from, with that run's metrics and `intervals`."""
        if not (parent := self.manifest.get("parent")):
            return {}
        return {"run_id": parent["run_id"], **parent["figures"], "intervals": parent["intervals"]}

    def summary(self) -> dict[str, Any]:
        """The line that `ls` shows."""
        return {
            "run_id": self.id,
            "run_dir": str(self.path),
            "name": self.manifest.get("name"),
            "kind": self.kind,
            "state": self.state,
            **{key: self.status.get(key) for key in ("step", "total_steps", "loss")},
            "val_loss": (self.best_figures or self.status).get("val_loss"),
            "headline": self.headline,
            "best_step": self.best_figures.get("val_step"),
            **({"parent": self.parent} if self.parent else {}),
            "wall_seconds": self.seconds,
            "started_at": self.manifest.get("started_at"),
        }

    def _writer_is_alive(self) -> bool:
        writer, beat = self.status.get("writer"), self.status.get("updated_at", 0)
        if not isinstance(writer, dict):
            return False
        if writer.get("host") != platform.node():
            return bool(time.time() - beat < SILENCE)
        import psutil

        try:
            process = psutil.Process(writer["pid"])
            same_process = process.create_time() < beat + 2  # a later process may have been given the same id
            same_folder = self.path.stat().st_ino == writer["inode"]  # nobody writes to a copy
            return bool(same_process and same_folder and process.status() != psutil.STATUS_ZOMBIE)
        except (psutil.Error, OSError, KeyError):
            return False
