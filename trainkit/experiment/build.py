"""An experiment: a config with its inputs, made into a task that is ready to train."""

import re
from dataclasses import dataclass, replace

from torch import nn

from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_bytes, sha256_json
from trainkit.config.load import DATA_PLACES
from trainkit.config.schema import Config
from trainkit.data import transformers_files
from trainkit.data.choose_split import NOTHING_HELD_OUT
from trainkit.experiment.inputs import Inputs, new_inputs
from trainkit.experiment.model import make_model
from trainkit.experiment.model_check import check_metric, check_model, check_own_optim, trainable_count
from trainkit.models.families import family_of, meta_model
from trainkit.models.lm.sizes import ModelSize
from trainkit.models.lora import with_adapters
from trainkit.models.shapes import Shapes
from trainkit.runs.checkpoints.checkpoint import Binding
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import PathLike
from trainkit.tasks import task_module
from trainkit.tasks.base import PreparedTask
from trainkit.training.save_restore import Assets
from trainkit.training.task import Task


@dataclass(frozen=True)
class Experiment:
    config: Config  # resolved
    inputs: Inputs
    prepared: PreparedTask
    size: ModelSize
    trainable: int  # how many of the parameters train

    @property
    def task(self) -> Task:
        return self.prepared.task

    @property
    def assets(self) -> Assets:
        return Assets(self.prepared.revision, self.prepared.assets, self.prepared.shapes)

    @property
    def inputs_identity(self) -> list[object]:
        """All that a frozen encoder's outputs depend on. The learning rate and the seed are not part of it."""
        data = self.config.data.model_dump(mode="json", exclude={*DATA_PLACES, "sha256", "language"})
        assets = {name: sha256_bytes(content) for name, content in self.prepared.assets.items()}
        return [self.config.model.sha256, self.prepared.revision, data, assets]

    @property
    def binding(self) -> Binding:
        prepared = self.prepared
        code = self.inputs.code
        model = self.config.model.architecture() | (prepared.shapes or {}) | ({"kind": code.identity} if code else {})
        model |= {part: self.inputs.functions[spec].identity for part, spec in self.config.model.parts.items()}
        return Binding(prepared.model_sha256 or sha256_json(model), prepared.label_schema_sha256)


def new_experiment(config: Config, runs: PathLike | None = None, trust_code: bool = False) -> Experiment:
    experiment = build_experiment(new_inputs(config, runs, trust_code=trust_code))
    check_new_experiment(experiment)
    return experiment


def check_new_experiment(experiment: Experiment) -> None:
    """What need not be checked again when a run resumes."""
    check_metric(experiment.task, experiment.config.train)
    check_own_optim(experiment.task, experiment.config, experiment.inputs.functions)


def reopened_experiment(run: RunFolder, inputs: Inputs) -> Experiment:
    experiment = build_experiment(inputs)
    if (experiment.binding, experiment.prepared.revision) != (run.store.binding, run.manifest["data"]["revision"]):
        raise InputError(
            f"The data of {run.id} no longer produces the examples that it was trained on. Start a new run."
        )
    return experiment


def build_experiment(inputs: Inputs) -> Experiment:
    config, prepared = prepare_task(inputs)
    model = config.model
    shapes = prepared.shapes or {}
    if (compute_size := family_of(config).size) and not config.task:
        size = compute_size(model, shapes)
        is_partly_frozen = model.lora or model.trainable  # then its patterns are checked here too
        trainable = (
            trainable_count(with_adapters(meta_model(model, shapes), model)) if is_partly_frozen else size.parameters
        )
    else:
        size, trainable = check_model(prepared.task, prepared.output_shape, config)
    config = config.resolved(prepared.task.train_size)
    return Experiment(config, inputs, prepared, size, trainable)


def prepare_task(inputs: Inputs) -> tuple[Config, PreparedTask]:
    """The config, with its objective if that had to be chosen, and its task."""
    config = inputs.config
    files = inputs.transformers_files
    network = files.shapes() if files else {}

    def build(shapes: Shapes) -> nn.Module:
        return make_model(config.model, {**shapes, **network}, inputs.code, inputs.base, True, inputs.functions)

    code = {own.spec: own for own in (inputs.code, *inputs.functions.values()) if own}
    prepared = task_module(config.task_kind).prepare(config, inputs.data, code, build)
    if files:
        assets = prepared.assets | {transformers_files.FILE: files.to_bytes()}
        prepared = replace(prepared, shapes=(prepared.shapes or {}) | network, assets=assets)
    if config.is_refit:
        sizes = {name: 0 if name.startswith("val_") else size for name, size in prepared.sizes.items()}
        description = re.sub(r"training and \S+ validation", "training", prepared.description)
        prepared = replace(prepared, sizes=sizes, description=description, split=NOTHING_HELD_OUT)
    elif config.federated and config.federated.validates_on_whole_sample:
        role = "This is the sample, which only validates. The sites train on their own data."
        prepared = replace(prepared, description=f"{prepared.description}\n       {role}", split=None)
    elif config.splits_off_sample:
        role = (
            "The validation set stands for the public sample, and has no epsilon. The sites get the training set.\n"
            "       To protect every record, give a sample as data.path, and the records as federated.site_paths."
        )
        prepared = replace(prepared, description=f"{prepared.description}\n       {role}")
    return prepared.config or config, prepared
