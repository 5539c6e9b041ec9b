"""A trained model with a preprocessor and a head: it predicts from rows, texts or images."""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainkit.base.console import Progress, say
from trainkit.base.errors import InputError
from trainkit.config.fixed_keys import config_for_other_data
from trainkit.config.load import Overrides
from trainkit.config.schema import Config
from trainkit.data.examples import Examples
from trainkit.data.order import Indices
from trainkit.data.preprocessor import Preprocessor, RawExamples, Warn
from trainkit.data.table.frames import frame_as_table, frame_like, is_frame
from trainkit.data.table.rows import RawRows
from trainkit.models.families import family_of
from trainkit.runs.locate import PathLike
from trainkit.tasks.heads.base import Head, Threshold, head_of
from trainkit.tasks.loaded import LoadedModel, Prediction, worst_first
from trainkit.tasks.tensor_spec import TensorSpec, fixed_shape
from trainkit.training.calibration import as_asset
from trainkit.training.task import Task

MAX_NOTES = 50  # on one file


class Predictor(LoadedModel):
    lists_mistakes = True
    next_command = ("eval", "--report", "report.html")

    @cached_property
    def head(self) -> Head:
        return head_of(self.config, self.assets)

    @property
    def preprocessor(self) -> Preprocessor[Any]:
        return self.head.fitted.preprocessor

    @property
    def labels(self) -> list[str]:
        return self.head.labels

    def with_threshold(self, threshold: Threshold) -> Self:
        """A copy that predicts a class or a tag if its probability is above the threshold."""
        return replace(self, assets=self.assets | as_asset(self.head.for_export(threshold)))

    def task_on_own_data(self, config: Config, data: Any) -> Task:
        task = super().task_on_own_data(config, data)
        task.calibration = self.head.calibration
        return task

    def predict(self, source: Any, overrides: Overrides = ()) -> Any:
        """For each row or image in a file, folder or glob: its place as `input`, any `ids`, and the prediction.

        A list of rows as dicts, or of images' paths, gets a list of such dicts too. A DataFrame gets a DataFrame.
        """
        if isinstance(source, str | os.PathLike):
            return [prediction for part in self.predict_in_parts(source, overrides) for prediction in part]
        config = config_for_other_data(self.config.to_dict(), overrides)
        if is_frame(source) and not self.preprocessor.file_kind:
            predictions = self._predict(self.preprocessor, RawRows(frame_as_table(source), config.data), config, say)
            return frame_like(source, [self.head.as_columns(prediction) for prediction in predictions])
        if not isinstance(source, list | tuple):
            raise InputError(f"predict takes a path, a DataFrame or a list, and not a {type(source).__name__}.")
        places = [f"row {number}" for number in range(len(source))]
        return (
            self._predict(self.preprocessor, self.preprocessor.from_values(source, places), config, say)
            if source
            else []
        )

    def predict_in_parts(self, source: PathLike, overrides: Overrides = ()) -> Iterator[list[Prediction]]:
        config = config_for_other_data(self.config.to_dict(), overrides)
        notes = itertools.count(1)

        def warn(note: str) -> None:
            if (number := next(notes)) <= MAX_NOTES + 1:
                say(note if number <= MAX_NOTES else "Further notes on the inputs are left out.")

        with Progress("predicting", None) as progress:
            for preprocessor, raw in self.preprocessor.read_inputs(os.fspath(source), config.data):
                yield self._predict(preprocessor, raw, config, warn, progress.advance)

    def _predict(
        self,
        preprocessor: Preprocessor[Any],
        raw: RawExamples,
        config: Config,
        warn: Warn,
        advance: Callable[[int], None] = lambda _: None,
    ) -> list[Prediction]:
        examples = preprocessor.encode(raw, warn)

        def forward(inputs: Tensor) -> Tensor:
            advance(len(inputs))
            outputs: Tensor = self.model(inputs)
            return outputs

        outputs = outputs_on(self.model, examples, np.arange(len(examples)), _rows_at_once(config), forward)
        predictions = self.head.predictions(self.head.activation()(outputs))
        if not (ids := preprocessor.id_columns(raw)):
            return [{"input": place, **prediction} for place, prediction in zip(raw.places, predictions, strict=True)]
        rows = zip(raw.places, zip(*ids.values(), strict=True), predictions, strict=True)
        return [
            {"input": place, "ids": dict(zip(ids, own, strict=True)), **prediction} for place, own, prediction in rows
        ]

    def scores_of(self, values: Sequence[Any], places: list[str], warn: Warn) -> Tensor:
        """For inputs that are given one by one, perhaps by a stranger."""
        preprocessor = self._preprocessor_for_strangers
        examples = preprocessor.encode(preprocessor.from_values(values, places), warn)
        outputs = outputs_on(self.model, examples, np.arange(len(values)), self.config.train.rows_at_once, self.model)
        if not outputs.isfinite().all():
            raise InputError("The model's output on these inputs is not finite.")
        scores: Tensor = self.head.activation()(outputs)
        return scores

    def details(self, task: Task, sums: Mapping[str, Any]) -> dict[str, Any]:
        return self.head.details(self.head.measure(*stacked(sums)))

    def against_truth(self, sums: Mapping[str, Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]] | None:
        return self.head.in_own_unit(self.head.measure(*stacked(sums)))

    def worst_examples(
        self, task: Any, sums: Mapping[str, Any], order: Indices, count: int, are_wrong: bool
    ) -> list[dict[str, Any]]:
        outputs, targets = stacked(sums)
        measured = self.head.measure(outputs, targets)
        losses = measured["loss"]
        is_wrong = (measured["true"] != measured["predicted"]).reshape(len(losses), -1).any(1)
        worst = worst_first(losses, is_wrong == are_wrong, count)
        rows = task.val.rows[order[worst]].tolist()
        predictions = self.head.predictions(self.head.activation()(outputs[worst]))
        return [
            {
                "input": task.val_raw.places[row],
                "true": self.head.reference(targets[position].tolist())["reference"],
                **{name: value for name, value in prediction.items() if name != "probabilities"},
                "loss": float(losses[position]),
                **task.val.show(row),
            }
            for position, row, prediction in zip(worst.tolist(), rows, predictions, strict=True)
        ]

    def batch_spec(self) -> list[TensorSpec]:
        inputs = TensorSpec("inputs", torch.float32, fixed_shape(*self.info["shapes"]["input_shape"]))
        return [inputs, self.head.target_spec()]

    def encode_targets(self, given: Any) -> Any:
        return self.head.encode_batch(given)

    def decode_output(self, output: Any) -> Any:
        return self.head.infer(output)

    def as_rows(self, prediction: Prediction, for_csv: bool) -> list[dict[str, Any]]:
        row = self.head.as_row(prediction, for_csv)
        if ids := prediction.get("ids", {}):
            ids = {f"{name} (id)" if name in row or name == "input" else name: cell for name, cell in ids.items()}
        return [{"input": prediction["input"].removeprefix(self._here), **ids, **row}]

    @cached_property
    def _here(self) -> str:
        """The working folder, as the start of a path."""
        return f"{Path.cwd()}{os.sep}"

    @cached_property
    def _preprocessor_for_strangers(self) -> Preprocessor[Any]:
        return self.preprocessor.for_strangers()


def _rows_at_once(config: Config) -> int:
    """The small models for tables spend most of a small batch on overhead."""
    is_small = family_of(config).table_encoding in ("indexed", "members")
    return config.train.micro_batch or max(config.train.batch, 4096 if is_small else 1)


def stacked(sums: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """The outputs and the targets that a supervised task's evaluation has listed."""
    return torch.from_numpy(np.array(sums["outputs"])), torch.from_numpy(np.array(sums["targets"]))


@torch.no_grad()
def outputs_on(
    model: nn.Module, examples: Examples, indices: Indices, rows_at_once: int, forward: Callable[[Tensor], Tensor]
) -> Tensor:
    """(examples, outputs), in float32 on the CPU. The model should be in evaluation mode."""
    device = next(model.parameters()).device
    parts = np.array_split(indices, -(-len(indices) // rows_at_once))
    return torch.cat([forward(torch.from_numpy(examples.inputs(part)).to(device)).float().cpu() for part in parts])
