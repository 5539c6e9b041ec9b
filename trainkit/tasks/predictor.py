"""A trained model with a preprocessor and a head: it predicts from rows, texts or images."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.base.console import Progress
from trainkit.base.errors import InputError
from trainkit.config.fixed_keys import config_for_other_data
from trainkit.config.load import Overrides
from trainkit.config.schema import Config
from trainkit.data.examples import Examples
from trainkit.data.order import Indices
from trainkit.data.preprocessor import Preprocessor, Warn
from trainkit.runs.locate import PathLike, short_path
from trainkit.tasks.heads.base import Head, Threshold, head_of
from trainkit.tasks.loaded import LoadedModel, Prediction
from trainkit.tasks.tensor_spec import TensorSpec, fixed_shape
from trainkit.training.calibration import as_asset
from trainkit.training.task import Task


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

    def predict(self, source: PathLike, overrides: Overrides = ()) -> list[Prediction]:
        """For each row or image in a file, folder or glob: its place as `input`, any `ids`, and the prediction."""
        config = config_for_other_data(self.config.to_dict(), overrides)
        raw = self.preprocessor.read_inputs(str(source), config.data)
        examples = self.preprocessor.encode(raw)
        with Progress("predicting", len(examples)) as progress:

            def forward(inputs: Tensor) -> Tensor:
                progress.advance(len(inputs))
                outputs: Tensor = self.model(inputs)
                return outputs

            outputs = outputs_on(self.model, examples, np.arange(len(examples)), config.train.rows_at_once, forward)
        ids = self.preprocessor.id_columns(raw)
        predictions = []
        for row, prediction in enumerate(self.head.predictions(self.head.activation()(outputs))):
            own_ids = {"ids": {name: cells[row] for name, cells in ids.items()}} if ids else {}
            predictions.append({"input": raw.places[row], **own_ids, **prediction})
        return predictions

    def scores_of(self, values: Sequence[Any], places: list[str], warn: Warn) -> Tensor:
        """For inputs that are given one by one, perhaps by a stranger."""
        preprocessor = self._preprocessor_for_strangers
        examples = preprocessor.encode(preprocessor.from_values(values, places), warn)
        outputs = outputs_on(self.model, examples, np.arange(len(values)), self.config.train.rows_at_once, self.model)
        if not outputs.isfinite().all():
            raise InputError("The model's output on these inputs is not finite.")
        scores: Tensor = self.head.activation()(outputs)
        return scores

    def details(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        return self.head.details(self.head.measure(*stacked(sums)))

    def mistakes(self, task: Any, sums: Mapping[str, Any], order: Indices, count: int) -> list[dict[str, Any]]:
        outputs, targets = stacked(sums)
        measured = self.head.measure(outputs, targets)
        losses = measured["loss"]
        is_wrong = (measured["true"] != measured["predicted"]).reshape(len(losses), -1).any(1)
        worst = np.argsort(-np.where(is_wrong, losses, -np.inf), kind="stable")[: min(count, is_wrong.sum())]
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

    def as_row(self, prediction: Prediction, for_csv: bool) -> dict[str, Any]:
        row = self.head.as_row(prediction, for_csv)
        taken = ("input", *row)
        ids = {f"{name} (id)" if name in taken else name: cell for name, cell in prediction.get("ids", {}).items()}
        return {"input": short_path(prediction["input"]), **ids, **row}

    @cached_property
    def _preprocessor_for_strangers(self) -> Preprocessor[Any]:
        return self.preprocessor.for_strangers()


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
