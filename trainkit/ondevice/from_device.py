"""`trainkit learn --from-device`: the weights that an app trained, as a candidate that must pass the usual checks."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.base.errors import InputError
from trainkit.base.files import read_json
from trainkit.config.fixed_keys import config_for_other_data
from trainkit.experiment.load import load
from trainkit.ondevice import replay
from trainkit.ondevice.finetune import LearnOptions, SampleLearner
from trainkit.ondevice.samples import Samples, read_samples
from trainkit.runs.checkpoint import RECEIPT, file_problem
from trainkit.runs.device_exports import DeviceExport, frozen_sha256
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import list_runs

_DATA = ".data-00000-of-00001"  # TensorFlow's name for a checkpoint's values. For one tensor it is just that tensor.
_MAX_RECEIPT = 1 << 20  # bytes


@dataclass(frozen=True)
class DeviceCheckpoint:
    run: RunFolder  # that it was exported from
    export: DeviceExport
    weights: dict[str, Tensor]
    moments: dict[str, Tensor]  # under the optimizer's names
    steps: int
    revision: str
    seen: int


def learn_from_device(
    run: RunFolder, folder: Path, samples: Path | None, options: LearnOptions, overrides: Sequence[str] = ()
) -> dict[str, Any]:
    """`samples` are only scored. Everything is read first, so a bad folder starts no run."""
    saved = read_device_checkpoint(run, folder)
    if options.trainable not in (None, saved.export.trainable):
        raise InputError("With --from-device, the export's own --trainable holds. Leave it out here.")
    if run.kind != "learner" and saved.run.kind != "learner":
        options = replace(options, trainable=saved.export.trainable or ["*"], checkpoint=saved.export.checkpoint)
    elif run.kind != "learner":
        run = saved.run
    encoding = config_for_other_data(run.config, overrides).data.encoding
    scored = read_samples(samples, load(run.path, options.checkpoint, device="cpu"), encoding)[0] if samples else None
    keys = {name: getattr(options, name) for name in ("trainable", "threads", "checkpoint", "runs")}
    with _DeviceLearner(run.path, **keys) as learner:
        return learner.adopt(saved, scored, options.tolerance, overrides)


def read_device_checkpoint(run: RunFolder, given: Path) -> DeviceCheckpoint:
    folder = _checkpoint_folder(given)
    receipt = read_json(folder / RECEIPT) if (folder / RECEIPT).stat().st_size <= _MAX_RECEIPT else {}
    kinds = dict.fromkeys(["modelSha256", "labelSchemaSha256", "datasetRevision", "checkpointPrefix"], str)
    for key, kind in (kinds | {"schema": int, "reviewedSamplesSeen": int, "files": dict}).items():
        if type(value := receipt.get(key)) is not kind or (isinstance(value, int) and not 0 <= value < 2**53):
            raise _refusal(folder, f"its {RECEIPT} has no valid {key}")
    if receipt["schema"] != 1:
        raise _refusal(folder, f"its receipt has the schema {receipt['schema']}, and trainkit reads 1")
    origin, export = _export_of(run, receipt["modelSha256"], folder)
    if receipt["labelSchemaSha256"] != export.label_schema_sha256:
        raise _refusal(
            folder, "it was saved with other labels (labelSchemaSha256 differs from android_model_config.json's)"
        )
    if problems := [
        problem for name, sha256 in receipt["files"].items() if (problem := file_problem(folder, name, sha256))
    ]:
        raise _refusal(folder, "; ".join(problems[:3]))
    sizes = [math.prod(shape) for shape in export.tensors.values()]
    if (name := receipt["checkpointPrefix"] + _DATA) not in receipt["files"]:
        raise _refusal(folder, f"its receipt does not list {name}")
    if (folder / name).stat().st_size != 4 * (3 * sum(sizes) + 1):
        raise _refusal(folder, f"{name} does not have the size of this model's state")
    *parts, steps = (state := torch.from_numpy(np.fromfile(folder / name, "<f4"))).split([sum(sizes)] * 3 + [1])
    if not state.isfinite().all() or (parts[2] < 0).any() or not 0 <= steps <= 2**24:
        raise _refusal(folder, "its state is not finite, or is not Adam's. Restore an earlier one on the device")
    weights, means, squares = (
        {key: one.view(shape) for (key, shape), one in zip(export.tensors.items(), part.split(sizes), strict=True)}
        for part in parts
    )
    moments = {f"{key}.exp_avg": means[key] for key in means} | {f"{key}.exp_avg_sq": squares[key] for key in squares}
    revision = receipt["datasetRevision"][:999] or "device"
    return DeviceCheckpoint(origin, export, weights, moments, int(steps), revision, receipt["reviewedSamplesSeen"])


def _checkpoint_folder(given: Path) -> Path:
    """The app's root, whose CURRENT names a checkpoint, or that checkpoint's own folder."""
    folder = given
    if not (given / RECEIPT).is_file() and (given / "CURRENT").is_file():
        with (given / "CURRENT").open(encoding="utf-8-sig", errors="replace") as file:
            name = file.read(300).strip()
        if not re.fullmatch(r"[\w-]{1,200}", name) or (folder := given / name).resolve().parent != given.resolve():
            raise _refusal(given, f"its CURRENT names {name!r:.100}, which is not a folder inside it")
    if not (folder / RECEIPT).is_file():
        raise _refusal(folder, f"it has no {RECEIPT}. Give the folder that the app saved, with CURRENT in it")
    return folder


def _export_of(run: RunFolder, model_sha256: str, folder: Path) -> tuple[RunFolder, DeviceExport]:
    """It may have been made from the run, from its learner, or from the run that this learner began from."""

    def source(one: RunFolder) -> str | None:
        return one.manifest.get("learner", {}).get("source", {}).get("run_id")

    related = [one for one in list_runs(run.path.parent) if source(one) == run.id or one.id == source(run)]
    for one in [run, *related] if re.fullmatch("[0-9a-f]{64}", model_sha256) else []:
        if export := DeviceExport.find(one.path, model_sha256):
            return one, export
    raise _refusal(folder, f"it was saved from another model (modelSha256 is that of no LiteRT export of {run.id})")


def _refusal(folder: Path, reason: str) -> InputError:
    return InputError(f"{folder} cannot be used: {reason}.")


class _DeviceLearner(SampleLearner):
    def adopt(
        self, saved: DeviceCheckpoint, scored: Samples | None, tolerance: float, overrides: Sequence[str]
    ) -> dict[str, Any]:
        with self._exclusive(), torch.no_grad():
            named, parent = dict(self._loaded.model.named_parameters()), self.generation
            others = {name: one.detach().numpy().tobytes() for name, one in named.items() if name not in saved.weights}
            if frozen_sha256(others) != saved.export.frozen_sha256 or not all(
                named[name].requires_grad for name in saved.weights
            ):
                raise InputError(
                    f"{self.run_dir.name} and the device differ in which parameters are frozen, or in their values. "
                    "Export the learner again."
                )
            outcome: dict[str, Any] = {"promoted": False, "reasons": [], "before": {}, "after": {}}
            if not all(torch.equal(named[name], tensor) for name, tensor in saved.weights.items()):
                old = self.original_data(overrides)
                held = {
                    "old": old.held,
                    "earlier": replay.learnt(RunFolder(self.run_dir), old.held).held,
                    "new": scored,
                }
                outcome = self._judge(
                    {name: one for name, one in held.items() if one}, lambda: self._take(saved), tolerance
                )
                if outcome["reasons"]:
                    self._rewind(self._checkpoint)
                else:
                    self._step, self._seen = self._step + max(1, saved.steps), self._seen + saved.seen
                    self._save(saved.revision, self._metrics(outcome))
        return self._report(parent, tolerance, outcome) | {"device": {"steps": saved.steps, "reviewed": saved.seen}}

    def _take(self, saved: DeviceCheckpoint) -> None:
        optimizer = self._trainer.optimizer
        for name, tensor in saved.weights.items():
            self._loaded.model.get_parameter(name).copy_(tensor)
        for name, tensor in optimizer.state.items():
            tensor.copy_(saved.moments.get(name, torch.zeros(())))
        optimizer.updates = saved.steps
