"""What a volunteer or a site builds from the recipe that its coordinator sends: the config, the task and the model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import nn

from trainkit.base import files, units
from trainkit.base.console import join_names, printable, say
from trainkit.base.errors import InputError, TrainkitError
from trainkit.base.hashing import sha256_bytes
from trainkit.base.user_code import Code, load_code
from trainkit.config.load import load_config
from trainkit.config.schema import Config
from trainkit.data.layout import with_layout
from trainkit.data.transformers_files import TransformersFiles
from trainkit.experiment.model import make_model
from trainkit.federated.local_training import LocalTrainer, Volunteer
from trainkit.federated.protocol.recipe import unlisted_keys
from trainkit.federated.protocol.weights import WeightSpec, load_frozen
from trainkit.federated.sites.data import RecordTask, private_task, read_site
from trainkit.federated.sites.site import Site
from trainkit.federated.sites.state import SiteState
from trainkit.federated.sites.terms import Conditions, Terms, terms_of
from trainkit.tasks import task_module
from trainkit.tasks.base import PreparedTask
from trainkit.tasks.custom import data_sample_sha256
from trainkit.tasks.encoder_outputs import ExamplesTask
from trainkit.training.ranks import Ranks
from trainkit.training.runtime import Runtime
from trainkit.training.step import fresh_model
from trainkit.training.task import Task


@dataclass(frozen=True)
class Builder:
    overrides: list[str]
    trust_code: bool
    scratch: Path  # for the job's code
    download: Callable[[str], bytes]  # one of the job's routes

    def volunteer(self, recipe: dict[str, Any]) -> Volunteer:
        config, code = self._opened(recipe)
        kind = task_module(config.task_kind)
        task = kind.without_data(config, code, lambda: make_model(config.model, recipe["shapes"], code))
        if task.train_size and data_sample_sha256(task) != recipe["revision"]:  # it has brought its own data
            raise InputError(
                "The job's task finds different data here than on the coordinator. Get its data from the owner."
            )
        runtime = _runtime(config)
        model = fresh_model(task, config.seed)  # what is never sent must start as it did on the coordinator
        if recipe["has_frozen"]:
            load_frozen(model, self.download("frozen"))
        return Volunteer(LocalTrainer(task, model, config, runtime))

    def site(self, recipe: dict[str, Any], name: str, state: SiteState, conditions: Conditions) -> tuple[Site, Terms]:
        """Its data is checked before any weights are downloaded."""
        config, code = self._opened(recipe)
        conditions.check(config)
        assets = {file: text.encode("latin-1") for file, text in recipe["assets"].items()}
        if pretrained := TransformersFiles.from_assets(assets):
            pretrained.register_code("The job's model", self.trust_code)
        base_sha256: dict[str, str] = {}

        def download(route: str) -> bytes:
            content = self.download(route)
            sha256 = sha256_bytes(content)
            if base_sha256.setdefault(route, sha256) != sha256:
                raise TrainkitError("The coordinator's pretrained weights have changed between two downloads.")
            return content

        def build() -> nn.Module:
            model = make_model(config.model, recipe["shapes"], code)
            if recipe["has_frozen"]:
                load_frozen(model, download("frozen"))
            if recipe.get("has_reference"):
                WeightSpec.of(model, is_mlp=False).load(model, np.frombuffer(download("initial"), "<f4"))
            return model

        config = config.model_copy(update={"data": with_layout(config.data)})
        prepared = read_site(config, assets, build)
        if not prepared.assets.keys() <= assets.keys() or config.train.class_weights == "balanced":
            raise TrainkitError("The job's recipe would have this site fit the model's inputs or loss to its own data.")
        task = prepared.task
        if config.job.privacy:
            task = private_task(prepared, None if config.data.val_path else config.data.val_fraction)
        say(_what_is_read(prepared, task, config))
        config = config.resolved(task.train_size)
        runtime = _runtime(config)
        model = fresh_model(task, config.seed)
        site = Site(name, task, model, config, runtime, state)
        if isinstance(prepared.task, ExamplesTask):
            identity = [base_sha256, recipe["id"], prepared.revision, config.data.to_dict()]
            prepared.task.encode_once(model, runtime, identity)
            model.to(runtime.device)
        return site, terms_of(recipe, list(base_sha256.values()))

    def _opened(self, recipe: dict[str, Any]) -> tuple[Config, Code | None]:
        """The job's code is loaded from a scratch folder. It looks for its data in the working directory."""
        if unlisted := unlisted_keys(recipe["config"]):
            raise TrainkitError(
                f"The job's recipe sets {join_names(unlisted, 5)}, which is not a job's to set. Nothing was sent. "
                "Does the coordinator run another version of trainkit?"
            )
        config = load_config(recipe["config"], self.overrides)
        if not config.code:
            return config, None
        if not self.trust_code:  # whatever the list of jobs said
            raise InputError(
                "The job would run its owner's Python on this machine. If you trust them, add --trust-code."
            )
        for name, text in recipe["code"].items():
            target = self.scratch / name
            if PurePosixPath(name).is_absolute() or not target.resolve().is_relative_to(self.scratch.resolve()):
                raise TrainkitError(f"The coordinator names {name!r}, a path that leaves the job's code.")
            files.copy(text.encode("latin-1"), target)
        return config, load_code(config.code, self.scratch)


def _runtime(config: Config) -> Runtime:
    runtime = Runtime.choose(config, Ranks())
    torch.set_num_threads(runtime.threads)
    say(f"train  {config.job.local_steps} steps a turn on {runtime.device}, {runtime.precision}")
    return runtime


def _what_is_read(prepared: PreparedTask, task: Task, config: Config) -> str:
    description = prepared.description
    if isinstance(task, RecordTask):
        description = f"{units.plural(task.train_size, task.unit)} to train on. Epsilon protects each one by itself."
    if columns := prepared.summary.get("preprocessing", {}).get("header"):
        description += f"\n       It learns {printable(config.data.label)} from: {join_names(columns, 100)}"
    return f"data   {description}"
