"""Tasks over `Examples`, whose inputs can be replaced by a frozen encoder's outputs, computed once."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from trainkit.base import units
from trainkit.base.console import Progress, say
from trainkit.config.schema import Config
from trainkit.data.examples import Examples, InputArray, padded
from trainkit.data.io.cache import cached
from trainkit.data.order import Indices
from trainkit.models.hf.base import TransformersModel
from trainkit.tasks.base import BuiltInTask
from trainkit.training.evaluate import evaluating
from trainkit.training.runtime import Runtime

MAX_BYTES = 20_000_000_000  # fixed, and not the free disk space, so that a resumed run decides the same
BATCH = 8  # fixed too, since a matmul's rounding can depend on it


class ExamplesTask(BuiltInTask):
    is_encoded = False  # whether the examples' inputs are the encoder's outputs

    def __init__(self, train: Examples, val: Examples, build: Callable[[], nn.Module], config: Config) -> None:
        super().__init__(config, build)
        self.train = train
        self.val = val
        self.train_size = len(train)
        self.val_size = len(val)
        self.rows_at_once = config.train.rows_at_once

    def before_training(self, model: nn.Module, runtime: Runtime, identity: Any, is_start: bool) -> None:
        """`model` has its first weights. Unless this `is_start`, a checkpoint will replace them."""
        self.encode_once(model, runtime, identity)

    def encode_once(self, model: nn.Module, runtime: Runtime, identity: Any) -> None:
        """Only if the encoder's outputs are the same in every epoch. `identity` is of the model and the data."""
        if not (isinstance(model, TransformersModel) and model.has_frozen_encoder) or self.config.data.augment:
            return
        with evaluating(model.to(runtime.device)):
            sample = _encode(model, self.train.inputs(np.unique(np.linspace(0, self.train_size - 1, 2).astype(int))))
            if (size := sample[0].nbytes * (self.train_size + self.val_size)) > MAX_BYTES:
                say(f"note   The frozen encoder's outputs would take {units.size(size)}, so they are not stored.")
            else:
                key = [identity, runtime.describe()]
                self.train = _encoded(model, self.train, key, "training")
                self.val = _encoded(model, self.val, key, "validation") if self.val_size else self.val
                self.is_encoded = True
                self.prefetch = False
        model.cpu()


def _encode(model: TransformersModel, inputs: InputArray) -> list[InputArray]:
    device = next(model.parameters()).device
    return [output.cpu().numpy() for output in model.encode(torch.from_numpy(inputs).to(device))]


def _encoded(model: TransformersModel, examples: Examples, key: Any, split: str) -> Examples:
    def build(folder: Path) -> dict[str, Any]:
        lengths: list[int] = []
        with (
            (folder / "outputs.bin").open("wb") as out,
            Progress(f"encoding the {split} set", len(examples)) as progress,
        ):
            for indices in np.array_split(np.arange(len(examples)), math.ceil(len(examples) / BATCH)):
                for output in _encode(model, examples.inputs(indices)):
                    out.write(output.tobytes())
                    lengths.append(len(output))
                progress.advance(len(indices))
        return {"lengths": lengths, "shape": output.shape[1:]}

    folder, facts = cached("encoder-outputs", [key, split], build, is_private=True)
    values = np.memmap(folder / "outputs.bin", np.float32, "r").reshape(-1, *facts["shape"])
    ends = np.cumsum(facts["lengths"]).tolist()
    spans = dict(zip(examples.rows.tolist(), map(slice, [0, *ends], ends), strict=True))

    def read(rows: Indices) -> InputArray:
        return padded([values[spans[row]] for row in rows.tolist()])

    return replace(examples, read=read)
