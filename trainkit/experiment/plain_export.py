"""The config.json of a plain export: all that trainkit needs, beside the weights and the assets, to load it again."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from trainkit.base.errors import InputError
from trainkit.base.files import check_schema, read_json
from trainkit.config.load import load_config
from trainkit.config.objectives import CUSTOM
from trainkit.config.schema import Config
from trainkit.data import format1
from trainkit.experiment.run_code import FOLDER, function_folder
from trainkit.runs.checkpoints.checkpoint import WEIGHTS

SCHEMA = 1
FILE = "config.json"


@dataclass(frozen=True)
class PlainExport:
    config: Config
    info: dict[str, Any]  # `shapes` and `step`, as in a checkpoint


def plain_config(config: Config, info: Mapping[str, Any]) -> dict[str, Any]:
    """A user's code is named by its path inside the export. No other path from the run is stored."""
    stored: dict[str, Any] = {"schema": SCHEMA, "step": info["step"]}
    if config.task_kind == CUSTOM:
        return stored | {"task": _in_export(str(config.task), FOLDER), "args": config.args}
    data = config.data.model_dump(include={"kind", "label"}, exclude_none=True)
    model = config.model.network() | {"kind": _in_export(config.model.kind, FOLDER)}
    model |= {part: _in_export(spec, function_folder(config, spec)) for part, spec in config.model.parts.items()}
    objective = None if config.task else config.task_kind
    return stored | {"objective": objective, "data": data, "model": model, "shapes": info["shapes"]}


def read_plain_export(folder: Path) -> PlainExport | None:
    """None if the folder holds anything else, such as a Hugging Face model."""
    stored = read_json(folder / FILE)
    if "schema" not in stored or "model_type" in stored:
        return None
    check_schema(stored, SCHEMA, folder / FILE)
    if not stored.get("task") and not stored.get("shapes"):
        raise InputError(f"The {FILE} of {folder} does not say which task it is for. Export the run again.")
    if not (folder / WEIGHTS).is_file():
        raise InputError(f"{folder} has no {WEIGHTS}. Copy the whole export, or export the run again.")
    keys: dict[str, Any] = {key: stored[key] for key in ("task", "args", "objective", "model") if key in stored}
    if not stored.get("task"):
        keys["data"] = {"path": str(folder), **(stored.get("data") or format1.data_keys_of(folder))}
    info = {"step": stored.get("step", 0), "shapes": stored.get("shapes")}
    return PlainExport(load_config(keys, folder=folder), info)


def _in_export(spec: str, folder: str) -> str:
    return f"{folder}/{PureWindowsPath(spec).name}" if ".py:" in spec else spec
