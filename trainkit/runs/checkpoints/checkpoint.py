"""One checkpoint: a folder of files, with a receipt that lists their hashes."""

import errno
import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from trainkit.base.errors import TrainkitError
from trainkit.base.files import check_schema, json_bytes, read_json
from trainkit.base.hashing import sealed, sha256_file

SCHEMA = 1
WEIGHTS = "model.safetensors"
OPTIMIZER = "optimizer.safetensors"
INFO = "checkpoint.json"
RECEIPT = "receipt.json"


@dataclass(frozen=True)
class Binding:
    """Hashes of the architecture, and of the tokenizer or labels, that a checkpoint's weights belong to."""

    model_sha256: str
    label_schema_sha256: str


@dataclass(frozen=True, order=True)
class Checkpoint:
    sequence: int
    step: int
    path: Path

    @staticmethod
    def at(path: Path) -> "Checkpoint | None":
        named = re.fullmatch(r"(\d+)-step(\d+)", path.name)
        return Checkpoint(int(named[1]), int(named[2]), path) if named and path.is_dir() else None

    @property
    def name(self) -> str:
        return self.path.name

    def info(self) -> dict[str, Any]:
        return read_json(self.path / INFO)

    def figures(self) -> dict[str, Any]:
        """The metrics of the latest evaluation, and its `val_step`."""
        return dict(self.info().get("figures", {}))

    def result(self) -> dict[str, Any]:
        """The fields that commands report. The metrics come from the latest evaluation, made at `val_step`."""
        info = self.info()
        return {
            "step": self.step,
            "val_loss": None,
            **info.get("figures", {}),
            "weights_sha256": info.get("weights_sha256"),
        }

    def assets(self) -> dict[str, bytes]:
        found = read_assets(self.path)
        if not self.path.exists():  # every asset is optional, so a pruned checkpoint would seem to have none
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self.path))
        return found

    def receipt(self) -> dict[str, Any]:
        """The receipt, or {} if it is missing or damaged."""
        receipt = read_json(self.path / RECEIPT)
        return receipt if receipt == sealed(receipt) else {}

    def problems(self, binding: Binding | None) -> list[str]:
        """Every problem with this checkpoint. It hashes all the files."""
        receipt = read_json(self.path / RECEIPT)
        files = receipt.get("files")
        if not isinstance(files, dict):
            return [f"{RECEIPT} is missing or damaged"]
        intact = receipt == sealed(receipt)
        if intact:
            check_schema(receipt, SCHEMA, self.path / RECEIPT)
        problems = [problem for name, sha256 in files.items() if (problem := file_problem(self.path, name, sha256))]
        problems += [f"{RECEIPT} does not list {name}" for name in (WEIGHTS, INFO) if name not in files]
        if binding and receipt.get("modelSha256") != binding.model_sha256:
            problems.append("it was saved from another model (modelSha256 differs)")
        if binding and receipt.get("labelSchemaSha256") != binding.label_schema_sha256:
            problems.append("it was saved with another tokenizer or other labels (labelSchemaSha256 differs)")
        return problems if intact else [*problems, f"{RECEIPT} has changed since it was written"]

    def check(self, binding: Binding | None) -> None:
        if problems := self.problems(binding):
            raise TrainkitError(
                f"The checkpoint {self.path} cannot be used: {'; '.join(problems)}. "
                "`trainkit verify` lists the intact ones, and `trainkit rollback --to STEP` goes back to one."
            )


def file_problem(folder: Path, name: str, sha256: str) -> str | None:
    """What is wrong with a file that a receipt or a record lists."""
    path = folder / name
    escapes = PurePosixPath(name).is_absolute() or ".." in name.split("/") or re.search(r"[\\:\0]", name)
    if escapes or not path.resolve().is_relative_to(folder.resolve()):
        return f"{name!r} is listed, but that path is outside the checkpoint"
    try:
        return None if sha256_file(path) == sha256 else f"{name} does not match its hash"
    except FileNotFoundError:
        return f"{name} is missing"
    except OSError as error:
        return f"{name} cannot be read ({error.strerror})"


def seal(folder: Path, info: dict[str, Any], binding: Binding, dataset_revision: str, reviewed: int) -> None:
    """Add checkpoint.json and the receipt to a folder that holds a checkpoint's other files."""
    files = {
        path.relative_to(folder).as_posix(): sha256_file(path) for path in sorted(folder.rglob("*")) if path.is_file()
    }
    (folder / INFO).write_bytes(json_bytes({"schema": SCHEMA, **info, "weights_sha256": files[WEIGHTS]}))
    receipt = {
        "schema": SCHEMA,
        "modelSha256": binding.model_sha256,
        "labelSchemaSha256": binding.label_schema_sha256,
        "datasetRevision": dataset_revision,
        "reviewedSamplesSeen": reviewed,
        "checkpointPrefix": "model",
        "ancestors": info["ancestors"],  # also in checkpoint.json, so the lineage survives damage to either file
        "files": files | {INFO: sha256_file(folder / INFO)},
    }
    (folder / RECEIPT).write_bytes(json_bytes(sealed(receipt)))


def read_assets(folder: Path) -> dict[str, bytes]:
    """The tokenizer or the labels, from a checkpoint, a run's data/ or a plain export."""
    names = ("tokenizer", "prompting", "labels", "transformers", "calibration", "entities")
    paths = (folder / f"{name}.json" for name in names)
    return {path.name: path.read_bytes() for path in paths if path.is_file()}
