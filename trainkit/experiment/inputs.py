"""What a config points to: its data, its code and its pretrained model.

torch takes seconds to import, so bad data is refused before it is. Only a pretrained model needs it here.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from trainkit.base.console import say
from trainkit.base.errors import InputError
from trainkit.base.extras import require_extra
from trainkit.base.user_code import Code, load_code
from trainkit.config.data import TOKEN_KINDS, DataConfig
from trainkit.config.load import is_url
from trainkit.config.objectives import OBJECTIVES
from trainkit.config.schema import Config
from trainkit.data import transformers_files
from trainkit.data.chat.dataset import ChatData
from trainkit.data.datasets import Dataset, gather_all, read_dataset
from trainkit.data.image.class_folders import refuse_doubtful_classes, refuse_lost_images
from trainkit.data.image.whole_picture import without_crop
from trainkit.data.io.sources import Sources, is_present
from trainkit.data.layout import with_layout
from trainkit.data.transformers_files import TransformersFiles
from trainkit.experiment.chat_defaults import with_chat_defaults, with_fitting_context
from trainkit.experiment.reopen import names_run
from trainkit.experiment.run_code import all_code_of, register_code_of
from trainkit.experiment.run_data import kept_split, sources_of, without_credentials, without_skipped_files
from trainkit.runs.checkpoints.checkpoint import Checkpoint, read_assets
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import PathLike

if TYPE_CHECKING:
    from trainkit.hub.weights import Weights


@dataclass(frozen=True)
class Inputs:
    config: Config  # completed from its pretrained model, if it has one
    sources: Sources
    data: Dataset | None  # None: the task brings its own
    code: Code | None
    base: "Weights | None" = None  # the pretrained weights, unless a checkpoint will replace them all
    transformers_files: TransformersFiles | None = None  # of a model that transformers builds
    functions: dict[str, Code] = field(default_factory=dict)  # the user's, for `Config.functions`


def new_inputs(
    config: Config, runs: PathLike | None = None, with_code: bool = True, trust_code: bool = False
) -> Inputs:
    """`runs` is where `model.pretrained` is looked for, if it is a run's id."""
    if config.model.lora and not config.model.pretrained:
        raise InputError("model.lora adapts a model that is already trained. Name one in model.pretrained.")
    if not (name := config.model.pretrained) and (config.model.freeze_encoder or config.model.kind == "transformers"):
        raise InputError("model.freeze_encoder and the kind transformers need a model.pretrained. Name one.")
    if name and config.data.kind == "audio":
        require_extra("speech", "Speech recognition")
    elif name and config.data.kind not in TOKEN_KINDS and not names_run(name, runs) and not Path(name).is_dir():
        require_extra("transformers", f"Fine-tuning {name}")
    config = config.model_copy(update={"data": with_layout(config.data)})
    if config.splits_off_sample:
        config = config.model_copy(update={"data": _with_private_split(config.data)})
    found = {} if config.task else gather_all(config.data)
    if config.data.kind == "images":
        _check_image_folders(config.data, found)
    sources = {key: without_skipped_files(config.data, files) for key, files in found.items()}
    if (test := config.data.test_path) and not (is_url(test) or is_present(test)):
        say(f"warning: There is no file at {test}. If data.test_path is still missing at the end, it is not scored.")
    config = _with_defaults_of_new_runs(without_credentials(config), sources)
    assets = dict[str, bytes]()
    base = None
    has_own_context = "context" in config.model.model_fields_set
    if config.model.pretrained:
        from trainkit.experiment.pretrained import starting_from

        config, pretrained = starting_from(config, config.model.pretrained, runs)
        assets = pretrained.assets
        if config.data.kind == "images" and (backbone := TransformersFiles.from_assets(assets)):
            assets = assets | {transformers_files.FILE: without_crop(backbone).to_bytes()}
        base = pretrained.weights
    if (files := TransformersFiles.from_assets(assets)) and with_code:
        files.register_code(str(name), trust_code)
    code = load_code(config.code) if config.code and with_code else None
    functions = {spec: load_code(spec) for spec in config.functions if with_code}
    if config.data.kind == "chat" and base and not (has_own_context or config.federated):
        config = with_fitting_context(config, sources, assets)
    data = read_dataset(config, sources, assets, is_new=True)
    if isinstance(data, ChatData) and not config.federated:
        config = with_chat_defaults(config, data, base)
    return Inputs(config, sources, data, code, base, files, functions)


def _check_image_folders(data: DataConfig, sources: Sources) -> None:
    for key in sorted(sources.keys() & {"path", "val_path"}):
        has_class_folders = key.replace("path", "labels") not in sources
        refuse_lost_images(sources[key], getattr(data, key), has_class_folders)
        if has_class_folders and not data.class_level:
            refuse_doubtful_classes(sources[key], getattr(data, key))


def _with_defaults_of_new_runs(config: Config, sources: Sources) -> Config:
    """A stored run that lacks these keys keeps its random split and its length, so that it resumes exactly."""
    config = config.model_copy(deep=True)
    data = config.data
    train = config.train
    is_one_text = data.kind == "text" and len(sources.get("path", [])) < 2 and not (data.group or data.sources)
    is_private = bool(config.federated and config.federated.privacy)
    if "split" in DataConfig.KINDS[data.kind] and sources and not (is_one_text or is_private):
        data.split = data.split or "auto"
    if train.default_checkpoint == "best" and train.stop_past_best is None and not (train.patience or config.federated):
        train.stop_past_best = True
    return config


def _with_private_split(data: DataConfig) -> DataConfig:
    """No protected record may decide the fate of another, or anything that the model stores."""
    if data.kind == "tokens" and not (data.tokenizer or data.vocab_size):
        raise InputError(
            "Under federated.privacy the vocabulary cannot come from the protected tokens. "
            "Set data.tokenizer or data.vocab_size."
        )
    if data.val_path or data.kind == "tokens":  # the sample is given, or is the end of the tokens
        return data
    if data.kind == "text":
        return data.model_copy(update={"split": data.split and "end"})
    if data.val_size:
        raise InputError(
            "Under federated.privacy, data.val_size would let one record push another out of the validation set. "
            "Use data.val_fraction or data.val_path."
        )
    return data.model_copy(update={"split": "hash"})


def inputs_of(
    run: RunFolder,
    config: Config,
    overridden_keys: Collection[str] = (),
    refuse_edits: bool = True,
    checkpoint: Checkpoint | None = None,
    from_start: bool = False,
) -> Inputs:
    """What a run was started on, with the tokenizer or the labels of `checkpoint` if one is given.

    `from_start` is for training it again from step 0. `overridden_keys` and `refuse_edits` are for `sources_of`.
    """
    sources = sources_of(run, config.data, overridden_keys, refuse_edits)
    base = None
    config = without_credentials(config)
    keeps_base = config.model.is_partial or config.train.rehearsal or OBJECTIVES[config.task_kind].has_reference_model
    if config.model.pretrained and (from_start or keeps_base or not run.store.lineage()):
        from trainkit.experiment.pretrained import base_of

        base = base_of(run, config.model)
    code, functions = all_code_of(run, config)
    assets = checkpoint.assets() if checkpoint else read_assets(run.path / "data")
    register_code_of(run, assets)
    data = read_dataset(config, sources, assets | kept_split(run), is_new=False)
    return Inputs(config, sources, data, code, base, TransformersFiles.from_assets(assets), functions)
