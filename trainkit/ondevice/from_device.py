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
from trainkit.ondevice import promotion, replay
from trainkit.ondevice.candidate import Candidate
from trainkit.ondevice.finetune import LearnOptions
from trainkit.ondevice.learner_run import LearnerRun
from trainkit.ondevice.origin import source_id
from trainkit.ondevice.promotion import Verdict
from trainkit.ondevice.samples import Samples, read_samples
from trainkit.runs.checkpoints.checkpoint import RECEIPT, file_problem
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
    dataset_revision: str
    samples_seen: int


def learn_from_device(
    source: RunFolder, folder: Path, samples: Path | None, options: LearnOptions, overrides: Sequence[str] = ()
) -> dict[str, Any]:
    """`samples` are only scored. Everything is read first, so a bad folder starts no run."""
    saved = read_device_checkpoint(source, folder)
    if options.trainable not in (None, saved.export.trainable):
        raise InputError("With --from-device, the export's own --trainable holds. Leave it out here.")
    if source.kind != "learner" and saved.run.kind != "learner":
        options = replace(options, trainable=saved.export.trainable or ["*"], checkpoint=saved.export.checkpoint)
    elif source.kind != "learner":
        source = saved.run
    encoding = config_for_other_data(source.config, overrides).data.encoding
    new = None
    if samples:
        new, _ = read_samples(samples, load(source.path, options.checkpoint, device="cpu"), encoding)
    with options.open(source) as run, run.computing():
        _check_frozen_parameters(run, saved)
        parent = run.checkpoint
        verdict = promotion.nothing_to_judge()
        model = run.candidate.model
        if not all(torch.equal(model.get_parameter(name), tensor) for name, tensor in saved.weights.items()):
            verdict = _adopt_and_judge(run, saved, new, options.tolerance, overrides)
        device = {"steps": saved.steps, "reviewed": saved.samples_seen}
        return promotion.report(run, parent, options.tolerance, verdict) | {"device": device}


def _check_frozen_parameters(run: LearnerRun, saved: DeviceCheckpoint) -> None:
    parameters = dict(run.candidate.model.named_parameters())
    frozen = {name: value.detach().numpy().tobytes() for name, value in parameters.items() if name not in saved.weights}
    has_same_frozen = frozen_sha256(frozen) == saved.export.frozen_sha256
    if not (has_same_frozen and all(parameters[name].requires_grad for name in saved.weights)):
        raise InputError(
            f"{run.dir.name} and the device differ in which parameters are frozen, or in their values. "
            "Export the learner again."
        )


def _adopt_and_judge(
    run: LearnerRun, saved: DeviceCheckpoint, new: Samples | None, tolerance: float, overrides: Sequence[str]
) -> Verdict:
    """The device's weights are saved if they pass the checks, and dropped if not."""
    candidate = run.candidate
    old = replay.original(run.writer, candidate.predictor, overrides)
    earlier = replay.learnt(RunFolder(run.dir), old.held)
    parts = {"old": old.held, "earlier": earlier.held, "new": new}
    held = {name: samples for name, samples in parts.items() if samples}
    verdict = promotion.judge(run, held, lambda: _copy_into(candidate, saved), tolerance)
    if verdict["promoted"]:
        candidate.step += max(1, saved.steps)
        candidate.samples_seen += saved.samples_seen
        run.save(saved.dataset_revision, promotion.checkpoint_metrics(verdict))
    else:
        run.go_back_to(run.checkpoint)
    return verdict


@torch.no_grad()
def _copy_into(candidate: Candidate, saved: DeviceCheckpoint) -> None:
    for name, tensor in saved.weights.items():
        candidate.model.get_parameter(name).copy_(tensor)
    candidate.set_optimizer_state(saved.moments, saved.steps)


def read_device_checkpoint(run: RunFolder, given: Path) -> DeviceCheckpoint:
    folder = _checkpoint_folder(given)
    receipt = _read_receipt(folder)
    exported_run, export = _export_of(run, receipt["modelSha256"], folder)
    if receipt["labelSchemaSha256"] != export.label_schema_sha256:
        raise _refusal(
            folder, "it was saved with other labels (labelSchemaSha256 differs from android_model_config.json's)"
        )
    problems = [problem for name, sha256 in receipt["files"].items() if (problem := file_problem(folder, name, sha256))]
    if problems:
        raise _refusal(folder, "; ".join(problems[:3]))
    state_file = receipt["checkpointPrefix"] + _DATA
    if state_file not in receipt["files"]:
        raise _refusal(folder, f"its receipt does not list {state_file}")

    # The state is one float32 vector: the weights, Adam's two moments, and the number of steps.
    sizes = [math.prod(shape) for shape in export.tensors.values()]
    if (folder / state_file).stat().st_size != 4 * (3 * sum(sizes) + 1):
        raise _refusal(folder, f"{state_file} does not have the size of this model's state")
    state = torch.from_numpy(np.fromfile(folder / state_file, "<f4"))
    weights, means, squares, steps = state.split([sum(sizes)] * 3 + [1])
    if not state.isfinite().all() or (squares < 0).any() or not 0 <= steps <= 2**24:
        raise _refusal(folder, "its state is not finite, or is not Adam's. Restore an earlier one on the device")

    def by_name(vector: Tensor, suffix: str = "") -> dict[str, Tensor]:
        parts = zip(export.tensors.items(), vector.split(sizes), strict=True)
        return {name + suffix: part.view(shape) for (name, shape), part in parts}

    return DeviceCheckpoint(
        run=exported_run,
        export=export,
        weights=by_name(weights),
        moments=by_name(means, ".exp_avg") | by_name(squares, ".exp_avg_sq"),
        steps=int(steps),
        dataset_revision=receipt["datasetRevision"][:999] or "device",
        samples_seen=receipt["reviewedSamplesSeen"],
    )


def _read_receipt(folder: Path) -> dict[str, Any]:
    receipt = read_json(folder / RECEIPT) if (folder / RECEIPT).stat().st_size <= _MAX_RECEIPT else {}
    kinds = dict.fromkeys(["modelSha256", "labelSchemaSha256", "datasetRevision", "checkpointPrefix"], str)
    for key, kind in (kinds | {"schema": int, "reviewedSamplesSeen": int, "files": dict}).items():
        value = receipt.get(key)
        if type(value) is not kind or (isinstance(value, int) and not 0 <= value < 2**53):
            raise _refusal(folder, f"its {RECEIPT} has no valid {key}")
    if receipt["schema"] != 1:
        raise _refusal(folder, f"its receipt has the schema {receipt['schema']}, and trainkit reads 1")
    return receipt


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
    related = [
        other for other in list_runs(run.path.parent) if source_id(other) == run.id or other.id == source_id(run)
    ]
    if re.fullmatch("[0-9a-f]{64}", model_sha256):
        for exported_run in [run, *related]:
            if export := DeviceExport.find(exported_run.path, model_sha256):
                return exported_run, export
    raise _refusal(folder, f"it was saved from another model (modelSha256 is that of no LiteRT export of {run.id})")


def _refusal(folder: Path, reason: str) -> InputError:
    return InputError(f"{folder} cannot be used: {reason}.")
