"""What a MODEL names (a run, a Hugging Face folder or a Hub name), and a config that starts from one."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from trainkit.base.errors import InputError, TrainkitError
from trainkit.base.seeding import preserved_rng_state
from trainkit.config.data import DataConfig
from trainkit.config.load import load_config
from trainkit.config.model import FINE_TUNING_KEYS, PART_KEYS, ModelConfig
from trainkit.config.objectives import OBJECTIVES, objectives_for
from trainkit.config.schema import Config
from trainkit.data import fitted, transformers_files
from trainkit.data.encoder import tagging
from trainkit.data.io.cache import cached
from trainkit.data.transformers_files import TEXT_TASKS, TransformersFiles
from trainkit.experiment.model import make_model
from trainkit.experiment.plain_export import read_plain_export
from trainkit.experiment.reopen import open_if_run
from trainkit.experiment.run_code import register_code_of
from trainkit.hub.save import save_pretrained
from trainkit.hub.stored import StoredModel, read_folder
from trainkit.hub.weights import Weights
from trainkit.models.families import family_of
from trainkit.models.hf.base import TransformersModel
from trainkit.models.hf.classifiers import Classifier
from trainkit.models.lora import merge_adapters
from trainkit.runs.checkpoints.checkpoint import WEIGHTS, Checkpoint, read_assets
from trainkit.runs.folder import BASE, RunFolder
from trainkit.runs.locate import PathLike
from trainkit.tasks.heads.base import head_of
from trainkit.training.tensor_files import read_into, stored_tensors, write_tensors

DEFAULT_CONTEXT = 512
_OVERRIDABLE = ("context", "dropout")  # the keys of a pretrained transformer that a config may change


def open_model(name: str, revision: str | None, runs: PathLike | None) -> StoredModel:
    if run := open_if_run(name, runs, trust_code=False):
        return run.store.read(revision or "default", lambda checkpoint: stored_in(run, checkpoint))
    if not (folder := Path(name).expanduser()).is_dir():
        from trainkit.hub.fetch import from_hub

        return from_hub(name, revision)
    if revision:
        raise InputError(f"{name} is a plain folder, which has no revision or checkpoint {revision}. Leave that out.")
    if exported := read_plain_export(folder):
        config = exported.config
        if config.has_own_model:
            raise InputError(f"{name} has a model of your own, and this needs a built-in one.")
        weights = Weights.in_files(folder / WEIGHTS)
        shapes = exported.info["shapes"]
        assets = read_assets(folder)
        return StoredModel(str(folder.resolve()), None, config.model, shapes, weights, assets, config.task_kind)
    return read_folder(folder, str(folder.resolve()), None)


def stored_in(run: RunFolder, checkpoint: Checkpoint) -> StoredModel:
    """The model in a checkpoint whose hashes have been verified."""
    info = checkpoint.info()
    config = load_config(info["config"])
    weights = Weights.in_files(checkpoint.path / WEIGHTS)
    if config.has_own_model:
        raise InputError(f"{run.id} has a model of your own, and this needs a built-in one.")
    if family_of(config).from_pretrained:
        return read_folder(_saved_by_transformers(run, checkpoint), str(run.path), checkpoint.name)
    if config.model.is_partial:
        weights = base_of(run, load_config(run.config).model).merged_with(weights, config.model)
    assets = checkpoint.assets()
    return StoredModel(str(run.path), checkpoint.name, config.model, info["shapes"], weights, assets, config.task_kind)


def _saved_by_transformers(run: RunFolder, checkpoint: Checkpoint) -> Path:
    def build(folder: Path) -> dict[str, Any]:
        save_as_transformers(run, checkpoint, folder, "float32", one_file=True)
        return {}

    return cached("merged", checkpoint.receipt(), build, [run.path])[0]


def save_as_transformers(
    run: RunFolder, checkpoint: Checkpoint, folder: Path, dtype: str, one_file: bool = False
) -> TransformersModel:
    """For a network that transformers built. Returns it as it was saved."""
    info = checkpoint.info()
    assets = checkpoint.assets()
    config = load_config(info["config"])
    register_code_of(run, assets)
    base = base_of(run, load_config(run.config).model) if config.model.is_partial else None
    with preserved_rng_state():
        model = make_model(config.model, info["shapes"], None, base)
    assert isinstance(model, TransformersModel)
    read_into(stored_tensors(model, config.model.is_partial), checkpoint.path / WEIGHTS)
    if OBJECTIVES[config.task_kind].head:  # transformers has no place for a calibration, or for a number's unit
        assert isinstance(model, Classifier)
        merge_adapters(model)
        scale, offsets = head_of(config, assets).linear_part()
        model.output_layer.weight.data.mul_(scale)
        model.output_layer.bias.data.mul_(scale).add_(offsets)
    save_pretrained(model.eval(), config, assets, folder, dtype, one_file)
    return model


def base_of(run: RunFolder, config: ModelConfig) -> Weights:
    """The pretrained weights that a run began with, wherever `config` says they are now."""
    advice = f"Put it back, or say where it is: trainkit resume {run.id} model.pretrained=PATH"
    try:
        kept = run.path / BASE
        base = (
            Weights.in_files(kept)
            if kept.exists()
            else open_model(config.pretrained or "", config.revision, None).weights
        )
    except TrainkitError as error:
        raise type(error)(f"{run.id} needs the model that it was fine-tuned from. {error} {advice}") from None
    if base.sha256 != config.sha256:
        raise InputError(f"{base.files[0]} does not hold the weights that {run.id} was fine-tuned from. {advice}")
    return base


def starting_from(config: Config, name: str, runs: PathLike | None) -> tuple[Config, StoredModel]:
    """The config with its pretrained model's network filled in, and that model, with its weights in plain files."""
    given = config.model.to_dict()
    base = open_model(name, given.get("revision"), runs)
    objective = _objective_for(config, base)
    if config.model.freeze_encoder and not base.data:
        raise InputError(
            f"model.freeze_encoder is for an image, text or speech encoder, and {name} has none. Remove it."
        )
    if base.data:
        base = _for_new_head(base, config.data)
    if base.config.is_partial:
        base = replace(base, weights=_merged(base))
    if given.get("sha256", base.weights.sha256) != base.weights.sha256:
        raise InputError(f"{base.name} has the SHA-256 {base.weights.sha256}, not model.sha256. Correct one of them.")
    network = network_of(base)
    overridable = [key for key in _OVERRIDABLE if key in network and (key != "context" or "positions" in network)]
    for key in given.keys() - {*FINE_TUNING_KEYS, *PART_KEYS, *overridable}:
        if given[key] != network.get(key):
            raise InputError(f"model.{key} is {given[key]}, and {base.name} has {network.get(key)}. Remove the key.")
    if "context" in overridable and "context" in given:
        load_config({"model": network | {"context": given["context"]}})  # it refuses a context that does not fit
    origin = {"pretrained": base.name, "revision": base.revision, "sha256": base.weights.sha256}
    train = config.train.model_dump(mode="json", exclude_unset=True)  # some defaults depend on the model
    return load_config(
        config.to_dict() | {"model": network | given | origin, "objective": objective, "train": train}
    ), base


def _for_new_head(encoder: StoredModel, data: DataConfig) -> StoredModel:
    """Without its labels. The data, and not the checkpoint, says which head a text encoder gets."""
    assets = {name: content for name, content in encoder.assets.items() if name not in (fitted.FILE, tagging.FILE)}
    files = TransformersFiles.from_assets(assets)
    if not files or data.kind not in TEXT_TASKS:
        return replace(encoder, assets=assets)
    files = files.for_task(TEXT_TASKS[data.kind])
    if files.task == "embedding":
        settings = files.sentence_settings
        settings.check(encoder.name)
        files = files.with_sentence_settings(settings.with_prefixes(data.query_prefix, data.document_prefix))
    assets[transformers_files.FILE] = files.to_bytes()
    return replace(encoder, assets=assets, context=files.sentence_settings.context)


def _objective_for(config: Config, base: StoredModel) -> str | None:
    """Any model but an encoder keeps its output layer, so it can only learn what that layer is for."""
    if config.task:
        if not OBJECTIVES[base.task_kind].is_language_model or family_of(base.config).predicts_last_token_only:
            raise InputError(
                f"With a `task`, model.pretrained should be a transformer that writes text. {base.name} is not."
            )
        return None
    if base.data:
        if base.data["kind"] != config.data.kind and not {base.data["kind"], config.data.kind} <= TEXT_TASKS.keys():
            raise InputError(
                f"model.pretrained takes data.kind {base.data['kind']}, and cannot learn from {config.data.kind}."
            )
        return config.objective
    trained = OBJECTIVES[base.task_kind]
    noun = trained.noun
    possible = [name for name in objectives_for(config.data.kind) if OBJECTIVES[name].has_same_outputs(trained)]
    if not possible:
        raise InputError(f"model.pretrained is a {noun}, which cannot learn from data.kind {config.data.kind}.")
    if config.objective not in (None, *possible):
        raise InputError(f"model.pretrained is a {noun}, which cannot learn the objective {config.objective}.")
    return config.objective if config.task_kind in possible else possible[0]


def network_of(model: StoredModel) -> dict[str, Any]:
    """The keys under `model` that build it."""
    config = model.config
    network = {key: value for key, value in config.network().items() if key not in ("zero_init", "he_init")}
    if family_of(config).takes_any_length or config.positions:
        network |= {"positions": config.longest, "context": min(config.longest, model.context or DEFAULT_CONTEXT)}
        network |= {"vocab_size": model.shapes["vocab_size"]} if "vocab_size" in model.shapes else {}
    return network | ({"dropout": 0.0} if "dropout" in config.KINDS[config.family] else {})


def _merged(model: StoredModel) -> Weights:
    def build(folder: Path) -> dict[str, Any]:
        write_tensors(folder / WEIGHTS, model.weights)
        return {}

    folder, _ = cached("merged", [model.weights.sha256, model.config.architecture()], build, [Path(model.name)])
    return Weights.in_files(folder / WEIGHTS)
