"""What every export format is given."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainkit.base.errors import InputError, TrainkitError
from trainkit.config.objectives import OBJECTIVES
from trainkit.config.schema import Config
from trainkit.experiment.load import load_checkpoint_of
from trainkit.experiment.pretrained import stored_in
from trainkit.hub.stored import StoredModel
from trainkit.models.lora import merge_adapters
from trainkit.runs.checkpoints.checkpoint import Checkpoint
from trainkit.runs.folder import RunFolder
from trainkit.tasks.heads.base import Head, head_of
from trainkit.tasks.loaded import LoadedModel
from trainkit.training.calibration import as_asset


@dataclass(frozen=True)
class Source:
    run: RunFolder
    checkpoint: Checkpoint  # its hashes have been checked
    config: Config
    dtype: str
    out: Path  # where the folder will be once it is complete
    trainable: list[str] | None = None  # for a format that learns: patterns of the parameters that may change
    threshold: Any = None

    @cached_property
    def head(self) -> Head | None:
        """With the threshold, and with no need of the config to choose a label."""
        if not OBJECTIVES[self.config.task_kind].head:
            return None
        head = head_of(self.config, self.checkpoint.assets())
        head.calibration = head.for_export(self.threshold)
        return head

    @property
    def assets(self) -> dict[str, bytes]:
        return self.checkpoint.assets() | as_asset(self.head.calibration if self.head else {})

    @cached_property
    def model(self) -> StoredModel:
        """With any adapters merged in. Its tensors are read one at a time, so a large model need not fit in memory."""
        return stored_in(self.run, self.checkpoint)

    @cached_property
    def loaded(self) -> LoadedModel:
        """The whole model in memory, on the CPU, with any adapters merged in."""
        loaded = load_checkpoint_of(self.run, self.checkpoint, torch.device("cpu"))
        merge_adapters(loaded.model)
        return replace(loaded, assets=self.assets)


@dataclass(frozen=True)
class Written:
    """What a format has to say of the folder that it wrote."""

    usage: str  # Python that uses the export in `folder`
    notes: str  # Markdown for its README
    check: str  # a sentence on how it was compared with the model
    difference: float | None  # the largest that was found; None if its runtime is not here


@dataclass(frozen=True)
class ExportFormat:
    # Writes the folder, then reads it back and raises if it differs from the checkpoint.
    write: Callable[[Source, Path], Written | None]
    refusal: Callable[[Config], str | None]  # why the format does not support this model, or None
    usage: Callable[[Config], str] = lambda _: ""  # Python that loads the export from `folder`, if `write` gives none
    dtypes: tuple[str, ...] = ("float32",)  # the first is the default
    learns: bool = False  # whether it takes `trainable`
    has_labels_file: bool = True  # whether a classifier's or a regressor's labels.json is written whole
    card_header: Callable[[Config], dict[str, str]] = lambda _: {}  # for the Hub


def check_written(written: Mapping[str, Tensor], expected: Mapping[str, Tensor], names: Iterable[str]) -> None:
    for name in names:
        tensor = written.get(name)
        if tensor is None or not torch.equal(tensor, expected[name].to(tensor.dtype)):
            raise TrainkitError(
                f"The exported {name} differs from the checkpoint's, so nothing was exported. Check the disk."
            )
        if tensor.dtype == torch.float16 and not tensor.isfinite().all():
            raise InputError(f"{name} has values too large for float16. Use --dtype bfloat16 or float32.")


def check_agreement(runtime: str, what: str, difference: float, tolerance: float) -> str:
    """The sentence for `Written.check`."""
    if not difference <= tolerance:
        raise TrainkitError(
            f"In {runtime}, {what} differ from the model's by {difference:.2g}, and {tolerance:g} is allowed. "
            "Nothing was exported."
        )
    return f"In {runtime}, {what} differ from the model's by at most {difference:.2g}."
