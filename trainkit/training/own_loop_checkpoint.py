"""Checkpoints for a loop of your own: a folder with model.safetensors and checkpoint.json.

Two files cannot be replaced atomically. So the new record is first synced to disk as checkpoint.json.next, then the
weights are renamed into place, and then the record. The valid record is the one whose hash matches the weights.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from trainkit.base import files, machine
from trainkit.base.errors import InputError, TrainkitError
from trainkit.base.hashing import sha256_file
from trainkit.runs.checkpoints.checkpoint import INFO, RECEIPT, SCHEMA, WEIGHTS, Checkpoint
from trainkit.runs.folder import MANIFEST, RunFolder
from trainkit.runs.locate import PathLike
from trainkit.runs.metrics_log import plain
from trainkit.training.tensor_files import all_finite, named_tensors, read_into, untied, write_tensors

NEXT_INFO = INFO + ".next"


def save_checkpoint(
    path: PathLike, model: nn.Module, cfg_dict: Mapping[str, Any], extra: Mapping[str, Any] | None = None
) -> str:
    """Save the weights and a record into the folder `path`, and return `weights_sha256`. A crash keeps the old pair."""
    files.refuse_url(path, "The checkpoint's folder", "Save to a local folder, and then upload it.")
    folder = Path(path)
    tensors = untied(named_tensors(model))
    if (folder / RECEIPT).exists():
        raise InputError(f"{folder} is one of a run's checkpoints, which are never changed. Save to another folder.")
    if not all_finite({name: parameter.detach() for name, parameter in model.named_parameters()}):
        raise TrainkitError(
            f"The model's weights are not finite, so {folder} is left as it was. Lower the learning rate."
        )
    files.make_folder(folder)
    if (folder / NEXT_INFO).exists() and _record_of_weights(folder) == folder / NEXT_INFO:
        files.rename(folder / NEXT_INFO, folder / INFO)  # finish an interrupted save
    for leftover in folder.glob(f"{files.UNFINISHED}*-{WEIGHTS}"):
        leftover.unlink()
    with files.replacing(folder / WEIGHTS) as scratch:
        write_tensors(scratch, tensors)
        sha256 = sha256_file(scratch)
        own = {"schema": SCHEMA, "config": cfg_dict, "saved_at": machine.now(), "weights_sha256": sha256}
        files.write_json(folder / NEXT_INFO, plain({**(extra or {}), **own}))
    files.rename(folder / NEXT_INFO, folder / INFO)
    return sha256


def load_checkpoint(path: PathLike, model: nn.Module, strict: bool = True) -> dict[str, Any]:
    """Check the hashes, load the weights, and return the record. `path` may also be a run or one of its checkpoints.

    The record gains the lists `_missing` (re-shaped tensors included), `_unexpected` and `_shape_mismatch`.
    When not strict, a tensor that is missing or re-shaped keeps the values it had.
    """
    folder = Path(path)

    def load(record_file: Path) -> dict[str, Any]:
        record = files.read_json(record_file)
        files.check_schema(record, SCHEMA, record_file)
        found = read_into(named_tensors(model), record_file.with_name(WEIGHTS), strict)
        return record | {"_missing": found.missing, "_unexpected": found.unexpected, "_shape_mismatch": found.reshaped}

    if not (folder / WEIGHTS).exists():
        if (folder / MANIFEST).exists():
            return RunFolder(folder).store.read("current", lambda checkpoint: load(checkpoint.path / INFO))
        raise InputError(f"There is no checkpoint in {folder}: it has no {WEIGHTS}.")
    if (folder / RECEIPT).exists():
        Checkpoint(0, 0, folder).check(None)
        return load(folder / INFO)
    if record_file := _record_of_weights(folder):
        return load(record_file)
    raise TrainkitError(f"{folder / WEIGHTS} does not match the hash in {INFO}: one of them is damaged or missing.")


def _record_of_weights(folder: Path) -> Path | None:
    sha256 = sha256_file(folder / WEIGHTS) if (folder / WEIGHTS).exists() else "no weights"
    records = (folder / INFO, folder / NEXT_INFO)
    return next((record for record in records if files.read_json(record).get("weights_sha256") == sha256), None)
