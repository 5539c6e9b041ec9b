"""What a config points to: its data, its code and its pretrained model.

torch takes seconds to import, so bad data is refused before it is. Only a pretrained model needs it here.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trainkit.base.errors import InputError
from trainkit.base.user_code import Code, load_code
from trainkit.config.schema import Config
from trainkit.data.datasets import Dataset, read_dataset
from trainkit.data.sources import Sources, gather_all
from trainkit.experiment.run_code import code_of
from trainkit.experiment.run_data import sources_of
from trainkit.runs.checkpoint import Checkpoint, read_assets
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
    chooses_objective: bool = False  # False if the config, a run or a pretrained model has fixed it


def new_inputs(config: Config, runs: PathLike | None = None, with_code: bool = True) -> Inputs:
    """`runs` is where `model.pretrained` is looked for, if it is a run's id."""
    if config.model.lora and not config.model.pretrained:
        raise InputError("model.lora adapts a model that is already trained. Name one in model.pretrained.")
    sources = {} if config.task else gather_all(config.data)
    assets, base = dict[str, bytes](), None
    if config.model.pretrained:
        from trainkit.experiment.pretrained import starting_from

        config, pretrained = starting_from(config, config.model.pretrained, runs)
        assets, base = pretrained.assets, pretrained.weights
    code = load_code(config.code) if config.code and with_code else None
    data = read_dataset(config, sources, assets, is_new=True)
    return Inputs(config, sources, data, code, base, chooses_objective=not (config.objective or config.task or base))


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
    sources, base = sources_of(run, config.data, overridden_keys, refuse_edits), None
    if config.model.pretrained and (from_start or config.model.is_partial or not run.store.lineage()):
        from trainkit.experiment.pretrained import base_of

        base = base_of(run, config.model)
    code, assets = code_of(run, config.code), read_assets(checkpoint.path if checkpoint else run.path / "data")
    return Inputs(config, sources, read_dataset(config, sources, assets, is_new=False), code, base)
