"""Regression: predicting a table's numeric column.

The model is trained on the target scaled to mean 0 and deviation 1, so that one learning rate suits any unit. The loss
is the mean squared error on that scale. Predictions and the other metrics are in the column's own unit.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.base import units
from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_json
from trainkit.config.schema import Config
from trainkit.data.examples import Targets
from trainkit.data.fitted import Fitted, NumericTarget
from trainkit.data.order import Indices
from trainkit.data.preprocessor import Preprocessor, RawExamples
from trainkit.data.table import numbers
from trainkit.data.table.column_kinds import column_unit
from trainkit.data.table.columns import Values
from trainkit.data.table.rows import RawRows, RowPreprocessor
from trainkit.data.table.table import Table, cell_of
from trainkit.runs.metrics import LOSS, MAE, RMSE, Metric
from trainkit.tasks.heads.base import Head, Loss, MainMetric, numbered
from trainkit.tasks.heads.classes import could_be_classes
from trainkit.tasks.loaded import Prediction
from trainkit.tasks.tensor_spec import TensorSpec

MAX_VALUE = 1e100  # well below where a square overflows


class Rescale(nn.Module):
    """From (examples, 1) on the model's scale to (examples,) in the target's unit, in float64."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: float, std: float) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor([mean], dtype=torch.float64))
        self.register_buffer("std", torch.tensor([std], dtype=torch.float64))

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0].double() * self.std + self.mean


class Number(Head):
    declared_metrics = (LOSS, MAE, RMSE, Metric("val_r2", True))
    score_name = "value"

    def __init__(self, fitted: Fitted, config: Config) -> None:
        super().__init__(fitted, config)
        assert fitted.target
        self.target = fitted.target

    @staticmethod
    def evidence(raw: RawExamples) -> str | None:
        """Mostly numbers. The exceptions are then refused, each with its line."""
        labels = raw.single_labels()
        if could_be_classes(labels) or 2 * sum(map(_is_number, labels)) <= len(labels):
            return None
        return f"it has {len(set(labels)):,} different numbers"

    @staticmethod
    def fit(raw: RawExamples, rows: Indices, preprocessor: Preprocessor[Any]) -> Fitted:
        assert isinstance(raw, RawRows)
        name = raw.data.label
        unit = column_unit(_numeric_labels(raw), raw.label_key)
        values = _read(raw, preprocessor, unit)[rows]
        if not np.ptp(values):
            raise InputError(f"{name} is {values[0]:g} in every training row, so there is nothing to learn.")
        if np.abs(values).max() > MAX_VALUE:
            raise InputError(f"{name} has values beyond {MAX_VALUE:g}. Divide them, or take their logarithm.")
        return Fitted(preprocessor, target=NumericTarget(name, float(values.mean()), float(values.std()), unit))

    def describe(self) -> str:
        mean, std = map(units.significant, (self.target.mean, self.target.std))
        return f"for regression on {self.target.name} (mean {mean}, deviation {std})"

    def model_shapes(self) -> dict[str, int]:
        return {"outputs": 1}

    def sha256(self) -> str:
        return sha256_json(self.target.to_json())

    def activation(self) -> nn.Module:
        return Rescale(self.target.mean, self.target.std)

    @property
    def score_scale(self) -> float:
        return self.target.std

    def predictions(self, scores: Tensor) -> list[Prediction]:
        return [{"value": self._rounded(value)} for value in scores.tolist()]

    def as_row(self, prediction: Prediction, for_csv: bool) -> dict[str, Any]:
        decimals = max(0, 3 - math.floor(math.log10(self.target.std)))  # the same for every row
        return {"value": prediction["value"] if for_csv else f"{prediction['value']:,.{decimals}f}"}

    def learnt_from_data(self) -> list[str]:
        return ["the target's mean and deviation"]

    def target_spec(self) -> TensorSpec:
        return TensorSpec("targets", torch.float32, ())

    def encode(self, values: Sequence[Any], places: list[str]) -> Targets:
        table = Table("the labels", "", {"": "the label"}, {"": list(map(cell_of, values))}, places)
        _require_numbers(table, "")
        preprocessor = self.fitted.preprocessor
        assert isinstance(preprocessor, RowPreprocessor)
        return self._scaled(preprocessor.read_target(table, "", self.target.unit, None))

    def targets(self, raw: RawExamples) -> Targets:
        return self._scaled(_read(raw, self.fitted.preprocessor, self.target.unit))

    def encode_batch(self, given: Any) -> Any:
        values = np.asarray(given).ravel().tolist()
        return self.encode(values, numbered(len(values)))

    def reference(self, target: Any) -> dict[str, Any]:
        return {"reference": self._rounded(target * self.target.std + self.target.mean)}

    @staticmethod
    def loss_function(config: Config) -> Loss:
        return lambda outputs, targets: (F.mse_loss(outputs[:, 0].float(), targets, reduction="sum"), len(targets))

    def measure(self, outputs: Tensor, targets: Tensor) -> Mapping[str, Tensor | float]:
        predicted = outputs[:, 0].cpu().double()
        true = targets.cpu().double()
        return {
            "loss": (predicted - true).square().sum(),
            "error": (predicted - true).abs().sum(),
            "baseline_error": true.abs().sum(),  # the training mean is 0 on this scale
            "target": true.sum(),
            "target_squared": true.square().sum(),
            "count": len(true),
        }

    def figures(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        std = self.target.std
        mean = {name: value / sums["count"] for name, value in sums.items()}
        variance = mean["target_squared"] - mean["target"] ** 2
        has_spread = variance > 1e-12 * mean["target_squared"]  # R squared is undefined if all targets are equal
        return {
            "val_loss": mean["loss"],
            "val_mae": std * mean["error"],
            "val_rmse": std * math.sqrt(mean["loss"]),
            "val_r2": 1 - mean["loss"] / variance if has_spread else None,
            "val_baseline_mae": std * mean["baseline_error"],
            "val_baseline_rmse": std * math.sqrt(mean["target_squared"]),
        }

    def warnings(self, sums: Mapping[str, Any]) -> list[str]:
        if sums["loss"] < 0.95 * sums["target_squared"]:
            return []
        error, baseline = (units.significant(self.figures(sums)[name]) for name in ("val_rmse", "val_baseline_rmse"))
        return [f"The RMSE, {error}, is not clearly better than the {baseline} of always guessing the mean."]

    def main_metric(self) -> MainMetric:
        return MainMetric(MAE, "mean absolute error", self.target.std)

    def unlikely(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Off by more than three deviations of the target, as a value in another unit would be."""
        return (outputs[:, 0] - targets).abs() > 3

    def infer(self, outputs: Tensor) -> Tensor:
        values: Tensor = self.activation()(outputs)
        return values[:, None]

    def _scaled(self, values: Values) -> Targets:
        return np.asarray((values - self.target.mean) / self.target.std, np.float32)

    def _rounded(self, value: float) -> float:
        """Without the digits that a float32 on the model's scale never had."""
        return round(value, 5 - math.floor(math.log10(self.target.std)))


def _is_number(cell: str) -> bool:
    return numbers.is_number(numbers.split_unit(cell)[0])


def _read(raw: RawExamples, preprocessor: Preprocessor[Any], unit: str) -> Values:
    assert isinstance(raw, RawRows) and isinstance(preprocessor, RowPreprocessor)
    return preprocessor.read_target(_numeric_labels(raw), raw.label_key, unit, raw.data.decimal)


def _numeric_labels(raw: RawRows) -> Table:
    """The table, once all its labels are known to be numbers."""
    raw.refuse_missing_labels(())
    _require_numbers(raw.table, raw.label_key)
    return raw.table.with_missing(raw.data.missing or [])


def _require_numbers(table: Table, key: str) -> None:
    for place, cell in zip(table.places, table.cells[key], strict=True):
        if not _is_number(cell):
            raise InputError(
                f"{place}: {table.names[key]} is {cell[:40]!r}, and regression needs a plain number. "
                "Correct it, or remove the row."
            )


HEAD = Number
