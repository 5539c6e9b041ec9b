"""What every export format is given."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from trainkit.base.errors import InputError, TrainkitError
from trainkit.config.schema import Config
from trainkit.experiment.pretrained import stored_in
from trainkit.hub.stored import StoredModel
from trainkit.runs.checkpoint import Checkpoint
from trainkit.runs.folder import RunFolder


@dataclass(frozen=True)
class Source:
    run: RunFolder
    checkpoint: Checkpoint  # its hashes have been checked
    config: Config
    dtype: str
    out: Path  # where the folder will be once it is complete

    @cached_property
    def model(self) -> StoredModel:
        """With any adapters merged in. Its tensors are read one at a time, so a large model need not fit in memory."""
        return stored_in(self.run, self.checkpoint)


@dataclass(frozen=True)
class ExportFormat:
    # Writes the folder, then reads it back and raises if it differs from the checkpoint.
    write: Callable[[Source, Path], None]
    refusal: Callable[[Config], str | None]  # why the format does not support this model, or None
    usage: Callable[[Config], str]  # Python that loads the export from `folder`
    dtypes: tuple[str, ...] = ("float32",)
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
