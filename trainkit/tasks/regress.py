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
from numpy.typing import NDArray
from torch import Tensor

from trainkit.base import units
from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_json
from trainkit.config.data import DataConfig
from trainkit.config.schema import Config
from trainkit.data.examples import Targets
from trainkit.data.labelled import LabelledData, Processor, RawExamples
from trainkit.data.order import Indices
from trainkit.data.table import numbers
from trainkit.data.table.column_kinds import column_unit
from trainkit.data.table.columns import read_numeric_columns, with_missing
from trainkit.data.table.table import Table, cell_of, column_key
from trainkit.tasks.loaded import Prediction
from trainkit.tasks.supervised import Loss, MainMetric, Objective, Predictor, SupervisedKind, TargetDescription
from trainkit.tasks.tensor_spec import TensorSpec
from trainkit.training.evaluate import Sums

MAX_VALUE = 1e100  # well below where a square overflows


class Regression(Objective):
    def __init__(self, processor: Processor, config: Config) -> None:
        super().__init__(processor, config)
        self.target = processor.preprocessing["target"]
        self.mean, self.std = float(self.target["mean"]), float(self.target["std"])

    @staticmethod
    def suits(labels: list[str]) -> bool:
        """Mostly numbers. The exceptions are then refused, each with its line."""
        return 2 * sum(numbers.is_number(numbers.split_unit(label)[0]) for label in labels) > len(labels)

    @staticmethod
    def fit(data: LabelledData, train_rows: Indices, preprocessing: dict[str, Any]) -> Processor:
        values = _read_column(data.raw, data.config, Processor([], preprocessing))[train_rows]
        if not np.ptp(values):
            raise InputError(
                f"{data.config.label} is {values[0]:g} in every training row, so there is nothing to learn."
            )
        if np.abs(values).max() > MAX_VALUE:
            raise InputError(
                f"{data.config.label} has values beyond {MAX_VALUE:g}. Divide them, or take their logarithm."
            )
        target = {"name": data.config.label, "mean": float(values.mean()), "std": float(values.std())}
        table, key = data.raw.inputs, column_key(data.config.label)
        assert isinstance(table, Table)
        unit = column_unit(table, key)
        return Processor([], preprocessing | {"target": target | ({"unit": unit} if unit else {})})

    def warnings(self, sums: Sums) -> list[str]:
        if sums["loss"] < 0.95 * sums["target_squared"]:
            return []
        error, baseline = (units.significant(self.metrics(sums)[name]) for name in ("val_rmse", "val_baseline_rmse"))
        return [f"The RMSE, {error}, is not clearly better than the {baseline} of always guessing the mean."]

    def describe(self) -> TargetDescription:
        return TargetDescription(
            f"for regression on {self.target['name']} "
            f"(mean {units.significant(self.mean)}, deviation {units.significant(self.std)})",
            {"outputs": 1},
            sha256_json(self.target),
            TensorSpec("targets", torch.float32, ()),
            MainMetric("mae", "mean absolute error", -self.std, units.significant, units.significant),
        )

    def encode(self, values: Sequence[Any], places: list[str]) -> Targets:
        table = Table("the labels", "", {"": "the label"}, {"": list(map(cell_of, values))}, places)
        return self._scaled(_read_numbers(table, "", self.processor.preprocessing | {"columns": []}, None))

    def encode_file(self, raw: RawExamples, data: DataConfig) -> Targets:
        return self._scaled(_read_column(raw, data, self.processor))

    @staticmethod
    def loss_function(config: Config) -> Loss:
        return lambda outputs, targets: (F.mse_loss(outputs[:, 0].float(), targets, reduction="sum"), len(targets))

    def measure(self, outputs: Tensor, targets: Tensor) -> Mapping[str, Tensor | float]:
        predicted, true = outputs[:, 0].cpu().double(), targets.cpu().double()
        return {
            "loss": (predicted - true).square().sum(),
            "error": (predicted - true).abs().sum(),
            "baseline_error": true.abs().sum(),  # the training mean is 0 on this scale
            "target": true.sum(),
            "target_squared": true.square().sum(),
            "count": len(true),
        }

    def metrics(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        mean = {name: value / sums["count"] for name, value in sums.items()}
        variance = mean["target_squared"] - mean["target"] ** 2
        has_spread = variance > 1e-12 * mean["target_squared"]  # R squared is undefined if all targets are equal
        return {
            "val_loss": mean["loss"],
            "val_mae": self.std * mean["error"],
            "val_rmse": self.std * math.sqrt(mean["loss"]),
            "val_r2": 1 - mean["loss"] / variance if has_spread else None,
            "val_baseline_mae": self.std * mean["baseline_error"],
            "val_baseline_rmse": self.std * math.sqrt(mean["target_squared"]),
        }

    def unlikely(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Off by more than three deviations of the target, as a value in another unit would be."""
        return (outputs[:, 0] - targets).abs() > 3

    def decode_output(self, outputs: Tensor) -> Tensor:
        return outputs.double() * self.std + self.mean

    def predictions(self, outputs: Tensor) -> list[Prediction]:
        return [{"value": self._rounded(value)} for value in self.decode_output(outputs)[:, 0].tolist()]

    def as_row(self, prediction: Prediction, for_csv: bool) -> dict[str, Any]:
        decimals = max(0, 3 - math.floor(math.log10(self.std)))  # the same for every row
        return {"value": prediction["value"] if for_csv else f"{prediction['value']:,.{decimals}f}"}

    def reference(self, target: Any) -> dict[str, Any]:
        return {"reference": self._rounded(target * self.std + self.mean)}

    def _scaled(self, values: NDArray[np.float64]) -> Targets:
        return np.asarray((values - self.mean) / self.std, np.float32)

    def _rounded(self, value: float) -> float:
        """Without the digits that a float32 on the model's scale never had."""
        return round(value, 5 - math.floor(math.log10(self.std)))


class Regressor(Predictor):
    objective_class = Regression


def _read_column(raw: RawExamples, data: DataConfig, processor: Processor) -> NDArray[np.float64]:
    assert isinstance(raw.inputs, Table)
    table = with_missing(raw.inputs, data.missing or [])
    return _read_numbers(table, column_key(data.label), processor.preprocessing, data.decimal)


def _read_numbers(table: Table, key: str, preprocessing: dict[str, Any], decimal: str | None) -> NDArray[np.float64]:
    """Together with the numeric inputs, which may show the decimal mark if the target does not."""
    for place, cell in zip(table.places, table.cells[key], strict=True):
        if not numbers.is_number(numbers.split_unit(cell)[0]):
            raise InputError(
                f"{place}: {table.names[key]} is {cell[:40]!r}, and regression needs a plain number. "
                "Correct it, or remove the row."
            )
    unit = preprocessing["target"].get("unit") if "target" in preprocessing else column_unit(table, key)
    column = {"name": key, "kind": "number", **({"unit": unit} if unit else {})}
    return read_numeric_columns(table, preprocessing | {"columns": [*preprocessing["columns"], column]}, decimal)[key]


MODEL = Regressor
_KIND = SupervisedKind(Regressor)
prepare = _KIND.prepare
without_data = _KIND.without_data
on_other_data = _KIND.on_other_data
suits = _KIND.suits
