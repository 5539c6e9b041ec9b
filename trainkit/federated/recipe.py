"""What a volunteer or a site builds from the recipe that its coordinator sends: the config, the task and the model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import nn

from trainkit.base import files
from trainkit.base.console import printable, say
from trainkit.base.errors import InputError, TrainkitError
from trainkit.base.hashing import sha256_bytes
from trainkit.base.user_code import Code, load_code
from trainkit.config.load import load_config
from trainkit.config.schema import Config
from trainkit.data.transformers_files import TransformersFiles
from trainkit.experiment.model import make_model
from trainkit.federated.sites.data import read_site
from trainkit.federated.sites.dp_sgd import PrivateTrainer
from trainkit.federated.sites.site import Site
from trainkit.federated.sites.state import SiteState
from trainkit.federated.volunteer import LocalTrainer, Volunteer
from trainkit.federated.weights import Layout, load_frozen
from trainkit.tasks import task_kind
from trainkit.tasks.custom import data_sample_sha256
from trainkit.tasks.encoder_outputs import ExamplesTask
from trainkit.training.ranks import Ranks
from trainkit.training.runtime import Runtime
from trainkit.training.step import fresh_model


@dataclass(frozen=True)
class Builder:
    overrides: list[str]
    trust_code: bool
    scratch: Path  # for the job's code
    download: Callable[[str], bytes]  # one of the job's routes

    def volunteer(self, recipe: dict[str, Any]) -> Volunteer:
        config, code = self._opened(recipe)
        kind = task_kind(config.task_kind)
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

    def site(self, recipe: dict[str, Any], name: str, state_for: Callable[[Config], SiteState]) -> Site:
        """Its data is checked before any weights are downloaded."""
        config, code = self._opened(recipe)
        assets = {file: text.encode("latin-1") for file, text in recipe["assets"].items()}
        if pretrained := TransformersFiles.from_assets(assets):
            pretrained.register_code("The job's model", self.trust_code)
        frozen_sha256 = []

        def build() -> nn.Module:
            model = make_model(config.model, recipe["shapes"], code)
            if recipe["has_frozen"]:
                load_frozen(model, frozen := self.download("frozen"))
                frozen_sha256.append(sha256_bytes(frozen))
            if recipe.get("has_reference"):
                Layout.of(model, is_mlp=False).load(model, np.frombuffer(self.download("initial"), "<f4"))
            return model

        prepared = read_site(config, assets, build)
        say(f"data   {prepared.description}")
        task, runtime = prepared.task, _runtime(config)
        site = Site(name, task, model := fresh_model(task, config.seed), config, runtime, state_for(config))
        if isinstance(task, ExamplesTask):
            task.encode_once(model, runtime, [frozen_sha256, recipe["id"], prepared.revision, config.data.to_dict()])
            model.to(runtime.device)
        say(printable(_protections(site, config)))
        return site

    def _opened(self, recipe: dict[str, Any]) -> tuple[Config, Code | None]:
        """The job's code is loaded from a scratch folder. It looks for its data in the working directory."""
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


def _protections(site: Site, config: Config) -> str:
    sent = "masked updates" if config.job.secure_aggregation else "updates that the coordinator can read"
    if not isinstance(trainer := site.trainer, PrivateTrainer):
        return f"sends  {sent}, with no differential privacy"
    privacy = trainer.privacy
    too_weak = (
        " Warning: that delta allows a whole record to leak." if privacy.delta * site.task.train_size >= 1 else ""
    )
    return (
        f"sends  {sent}, trained with DP-SGD: epsilon {site.epsilon:.3f} of {privacy.epsilon:g} spent at delta "
        f"{privacy.delta:g}, noise multiplier {trainer.noise_multiplier:.3f}, "
        f"sampling rate {trainer.rate:.4g}.{too_weak}"
    )
