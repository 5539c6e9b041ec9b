"""Loading a trained model: from a run's checkpoint, an exported folder, or the Hub."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainkit.base.devices import pick_device
from trainkit.base.errors import InputError
from trainkit.base.seeding import preserved_rng_state
from trainkit.base.user_code import Code, load_code
from trainkit.config.load import load_config
from trainkit.config.schema import Config
from trainkit.config.section import OWN
from trainkit.data.transformers_files import TransformersFiles
from trainkit.experiment.model import make_model
from trainkit.experiment.plain_export import PlainExport, read_plain_export
from trainkit.experiment.pretrained import base_of, network_of, open_model
from trainkit.experiment.reopen import open_if_run
from trainkit.experiment.run_code import code_of, register_code_of
from trainkit.hub.stored import StoredModel
from trainkit.hub.weights import Weights
from trainkit.models.families import family_of
from trainkit.runs.checkpoints.checkpoint import WEIGHTS, Checkpoint, read_assets
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import PathLike
from trainkit.tasks import task_module
from trainkit.tasks.loaded import LoadedModel
from trainkit.training.task import Task
from trainkit.training.tensor_files import read_into, stored_tensors


def load(
    run: PathLike | None = None,
    checkpoint: str | int = "default",
    *,
    device: str = "auto",
    runs: PathLike | None = None,
    trust_code: bool = False,
) -> Any:
    """A trained model. It has `sample` and `chat` for text, `predict` for tables, images and speech, or your `task`.

    `run` may also be a Hub name, a Hugging Face folder or an export. `checkpoint` is "current", "best" or a step; on
    the Hub, a branch, a tag or a commit.
    """
    target = pick_device(device)
    if folder := open_if_run(run, runs, trust_code):
        return folder.store.read(checkpoint, lambda found: load_checkpoint_of(folder, found, target))
    name = os.fspath(run or "")
    revision = revision_of(checkpoint)
    if not revision and (exported := read_plain_export(path := Path(name).expanduser())):
        return _load_plain_export(path, exported, target, trust_code)
    return load_stored(open_model(name, revision, runs), target, trust_code)


def revision_of(checkpoint: str | int) -> str | None:
    return None if checkpoint in ("default", "current") else str(checkpoint)


def load_checkpoint_of(run: RunFolder, checkpoint: Checkpoint, device: torch.device) -> LoadedModel:
    info = checkpoint.info()
    assets = checkpoint.assets()
    config = load_config(info["config"])
    base = base_of(run, load_config(run.config).model) if config.model.is_partial else None
    register_code_of(run, assets)
    with preserved_rng_state():
        model, task = _build(config, info, partial(code_of, run, config), base, checkpoint.path / WEIGHTS)
    return loaded_from(run, checkpoint, model.to(device), task)


def loaded_from(run: RunFolder, checkpoint: Checkpoint, model: nn.Module, task: Task) -> LoadedModel:
    """For a model that has the checkpoint's weights already."""
    info = checkpoint.info()
    assets = checkpoint.assets()
    config = load_config(info["config"])
    model_class = task_module(config.task_kind).MODEL

    def build_base() -> nn.Module:
        parts = {spec: code_of(run, config, spec) for spec in config.model.parts.values()}
        return make_model(config.model, info["shapes"], None, base_of(run, load_config(run.config).model), parts=parts)

    return model_class(model, config, run.id, run, info, assets, task, build_base, partial(code_of, run))


def config_of(stored: StoredModel) -> Config:
    """For using a Hugging Face model as it is. It has no data, so its data.path is only a placeholder."""
    keys: dict[str, Any] = {"model": network_of(stored) | {"pretrained": stored.name, "revision": stored.revision}}
    if stored.data:
        keys |= {"data": stored.data | {"path": Path.cwd()}, "objective": stored.task_kind}
    return load_config(keys)


def load_stored(stored: StoredModel, device: torch.device, trust_code: bool) -> LoadedModel:
    """A Hugging Face model."""
    if stored.task_kind == "classification" and not stored.shapes.get("keeps_head"):
        raise InputError(
            f"{stored.name} has no head that gives one class for each input. Fine-tune it first, as model.pretrained."
        )
    if files := TransformersFiles.from_assets(stored.assets):
        files.register_code(stored.name, trust_code)
        files.sentence_settings.check(stored.name)
    config = config_of(stored)
    info = {"step": 0, "shapes": stored.shapes}
    with preserved_rng_state():
        model, task = _build(config, info, load_code, stored.weights, None)
    return task_module(stored.task_kind).MODEL(model.to(device), config, stored.name, None, info, stored.assets, task)


def _load_plain_export(folder: Path, exported: PlainExport, device: torch.device, trust_code: bool) -> LoadedModel:
    config = exported.config
    if config.has_own_model and not trust_code:
        raise InputError(
            f"Loading {folder} would run the code {config.code or ' and '.join(config.model.parts.values())}. "
            "If you trust where it came from, add --trust-code (from Python: trust_code=True)."
        )
    with preserved_rng_state():
        model, task = _build(config, exported.info, load_code, None, folder / WEIGHTS)
    model_class = task_module(config.task_kind).MODEL
    return model_class(model.to(device), config, folder.resolve().name, None, exported.info, read_assets(folder), task)


def _build(
    config: Config, info: dict[str, Any], own_code: Callable[[str], Code], base: Weights | None, trained: Path | None
) -> tuple[nn.Module, Task]:
    """The model in evaluation mode, and its task. Tensors in the file `trained` replace those of `base`."""
    code = own_code(config.code) if config.code and config.family == OWN else None
    parts = {spec: own_code(spec) for spec in config.model.parts.values()}
    # A built-in model is loaded straight from the file, with no initialisation.
    if trained and not (base or config.has_own_model or family_of(config).from_pretrained):
        base = Weights.in_files(trained)
        trained = None
    task = task_module(config.task_kind).without_data(
        config, code, lambda: make_model(config.model, info["shapes"], code, base, parts=parts)
    )
    model = task.build_model()
    if trained:
        read_into(stored_tensors(model, config.model.is_partial), trained)
    return model.eval(), task
