"""Regression: predicting a table's numeric column.

The model is trained on the target scaled to mean 0 and deviation 1, so that one learning rate suits any unit. The loss
is the mean squared error on that scale. Predictions and the other metrics are in the column's own unit.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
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
from trainkit.data.image.preprocessor import RawImages
from trainkit.data.order import Indices
from trainkit.data.preprocessor import Preprocessor, RawExamples
from trainkit.data.table import numbers
from trainkit.data.table.column_kinds import FEW_VALUES, column_unit
from trainkit.data.table.columns import Values
from trainkit.data.table.preprocessor import TablePreprocessor
from trainkit.data.table.rows import RawRows, RowPreprocessor
from trainkit.data.table.table import Table, cell_of
from trainkit.runs.metrics import LOSS, MAE, RMSE, Metric
from trainkit.tasks.heads.base import Head, Loss, MainMetric, Measured, numbered
from trainkit.tasks.heads.calibration import fit_range, radius
from trainkit.tasks.loaded import Prediction
from trainkit.tasks.tensor_spec import TensorSpec
from trainkit.training.calibration import Calibration

MAX_VALUE = 1e100  # well below where a square overflows
LONG_TAIL = 0.75  # the deviation of a positive target, as a share of its mean
HANDFUL = 7  # of small whole numbers, which may be classes
_CLASS_NAME = re.compile(r"class|label|categor|cluster|intent|topic|\b(type|code|id|status|zip|digit|kind|group)\b")
_QUANTITY_NAME = re.compile(
    r"price|rooms|cost|amount|salary|weight|height|\b(age|count|total|number|num|n|qty|quantity|units|sold|sales)\b"
)


class Rescale(nn.Module):
    """From (examples, 1) on the model's scale to (examples,) in the target's unit, in float64."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: float, std: float, lowest: float | None = None) -> None:
        super().__init__()
        self.lowest = lowest
        self.register_buffer("mean", torch.tensor([mean], dtype=torch.float64))
        self.register_buffer("std", torch.tensor([std], dtype=torch.float64))

    def forward(self, outputs: Tensor) -> Tensor:
        values = outputs[:, 0].double() * self.std + self.mean
        return values if self.lowest is None else values.clamp_min(self.lowest)


class Number(Head):
    declared_metrics = (
        LOSS,
        MAE,
        RMSE,
        Metric("val_r2", True, bounds=(None, 1), meaning="The share of the variation that it explains. 1 is perfect."),
    )
    score_name = "value"

    def __init__(self, fitted: Fitted, config: Config, calibration: Calibration | None = None) -> None:
        super().__init__(fitted, config, calibration)
        assert fitted.target
        self.target = fitted.target
        self._lowest = -math.inf if self.target.lowest is None else self.target.lowest

    @staticmethod
    def evidence(raw: RawExamples) -> str | None:
        """Numbers that are no codes. If there are many, the cells that are not numbers are refused with their lines."""
        if isinstance(raw, RawImages) and not raw.label_rows:  # folders are classes, whatever they are called
            return None
        raw = _rows_of(raw)
        counts = Counter(raw.present_labels())
        numeric = [label for label in counts if _is_number(label)]
        if len(numeric) < len(counts):
            is_mostly = len(counts) > FEW_VALUES and 2 * sum(counts[label] for label in numeric) > counts.total()
            return f"it has {len(numeric):,} different numbers" if is_mostly else None
        if len(counts) <= 2 or _are_codes(counts, raw.data.label):
            return None
        return f"its {len(counts):,} different numbers look like a quantity"

    @staticmethod
    def unlabelled(raw: RawExamples, known: Sequence[str]) -> list[int]:
        return sorted(
            {*raw.missing_labels(()), *(row for row, cell in enumerate(raw.labels) if numbers.is_missing(cell))}
        )

    @staticmethod
    def fit(raw: RawExamples, rows: Indices, preprocessor: Preprocessor[Any]) -> Fitted:
        raw = _rows_of(raw)
        name = raw.data.label
        unit = column_unit(_numeric_labels(raw), raw.label_key)
        values = _read(raw, preprocessor, unit)[rows]
        if not np.ptp(values):
            raise InputError(f"{name} is {values[0]:g} in every training row, so there is nothing to learn.")
        if np.abs(values).max() > MAX_VALUE:
            raise InputError(f"{name} has values beyond {MAX_VALUE:g}. Divide them, or take their logarithm.")
        lowest = 0.0 if values.min() >= 0 else None
        return Fitted(preprocessor, target=NumericTarget(name, float(values.mean()), float(values.std()), unit, lowest))

    def describe(self) -> str:
        mean, std = map(units.significant, (self.target.mean, self.target.std))
        mean += " minutes" if self.target.unit.startswith("h:mm") else ""
        return f"for regression on {self.target.name} (mean {mean}, deviation {std})"

    def model_shapes(self) -> dict[str, Any]:
        spread = self.target.std / self.target.mean if self.target.lowest == 0 else 0
        return {"outputs": 1} | ({"relative_spread": float(f"{spread:.6g}")} if spread > LONG_TAIL else {})

    def sha256(self) -> str:
        return sha256_json(self.target.to_json())

    def activation(self) -> nn.Module:
        return Rescale(self.target.mean, self.target.std, self.target.lowest)

    @property
    def score_scale(self) -> float:
        return self.target.std

    def linear_part(self) -> tuple[float, Tensor]:
        return self.target.std, torch.tensor([self.target.mean], dtype=torch.float64)

    def fit_calibration(self, outputs: Tensor, targets: Tensor) -> Calibration:
        line = fit_range(*self.in_own_unit(self.measure(outputs, targets)))
        return {"range": line} if line else {}

    def predictions(self, scores: Tensor) -> list[Prediction]:
        """With a `low` and a `high`, between which nine true values in ten lie, if the model has a range."""
        columns = {"value": scores.numpy(), **self._range(scores.numpy())}
        rows = zip(*(column.round(self._decimals).tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def _range(self, values: Values) -> dict[str, Values]:
        if not (line := self.calibration.get("range")):
            return {}
        return {"low": (values - radius(line, values)).clip(self._lowest), "high": values + radius(line, values)}

    def as_row(self, prediction: Prediction, for_csv: bool) -> dict[str, Any]:
        decimals = max(0, self._decimals - 2)  # the same for every row
        values = {name: value for name, value in prediction.items() if name not in ("input", "ids")}
        if for_csv:
            return values
        value, *ends = (f"{number:,.{decimals}f}" for number in values.values())
        return {"value": value} | ({"90% range": " to ".join(ends)} if ends else {})

    def learnt_from_data(self) -> list[str]:
        return ["the target's mean and deviation"]

    def target_spec(self) -> TensorSpec:
        return TensorSpec("targets", torch.float32, ())

    def encode(self, values: Sequence[Any], places: list[str]) -> Targets:
        table = Table("the labels", "", {"": "the label"}, {"": list(map(cell_of, values))}, places)
        _require_numbers(table, "")
        return self._scaled(_values(table, "", self.fitted.preprocessor, self.target.unit, None))

    def targets(self, raw: RawExamples) -> Targets:
        return self._scaled(_read(raw, self.fitted.preprocessor, self.target.unit))

    def encode_batch(self, given: Any) -> Any:
        values = np.asarray(given).ravel().tolist()
        return self.encode(values, numbered(len(values)))

    def reference(self, target: Any) -> dict[str, Any]:
        return {"reference": round(target * self.target.std + self.target.mean, self._decimals)}

    @staticmethod
    def loss_function(config: Config) -> Loss:
        return lambda outputs, targets: (F.mse_loss(outputs[:, 0].float(), targets, reduction="sum"), len(targets))

    def measure(self, outputs: Tensor, targets: Tensor) -> Measured:
        """On the model's scale, where the training mean is 0."""
        lowest = (self._lowest - self.target.mean) / self.target.std
        predicted = outputs[:, 0].double().numpy().clip(lowest)
        true = targets.double().numpy()
        return {"loss": np.square(predicted - true), "predicted": predicted, "true": true}

    def figures(self, measured: Measured) -> dict[str, Any]:
        std = self.target.std
        true = measured["true"]
        loss = float(measured["loss"].mean())
        mean_square = float(true @ true / len(true))
        variance = mean_square - float(true.mean()) ** 2
        has_spread = variance > 1e-12 * mean_square  # R squared is undefined if all targets are equal
        return {
            "val_loss": loss,
            "val_mae": std * float(np.sqrt(measured["loss"]).mean()),
            "val_rmse": std * math.sqrt(loss),
            "val_r2": 1 - loss / variance if has_spread else None,
            "val_baseline_mae": std * float(np.abs(true).mean()),
            "val_baseline_rmse": std * math.sqrt(mean_square),
        }

    def warnings(self, measured: Measured, independent: int) -> list[str]:
        error, baseline = (self.figures(measured)[name] for name in ("val_rmse", "val_baseline_rmse"))
        if error**2 < 0.95 * baseline**2:
            return []
        verdict = "worse" if error > 1.05 * baseline else "not clearly better"
        error, baseline = map(units.significant, (error, baseline))
        return [f"The RMSE, {error}, is {verdict} than the {baseline} of always guessing the mean."]

    def in_own_unit(self, measured: Measured) -> tuple[Values, Values]:
        predicted, true = (measured[name] * self.target.std + self.target.mean for name in ("predicted", "true"))
        return predicted, true

    def details(self, measured: Measured) -> dict[str, Any]:
        predicted, true = self.in_own_unit(measured)
        unit = {"unit": self.target.unit} if self.target.unit else {}
        if not (ends := self._range(predicted)):
            return unit
        return unit | {"range_coverage": float(np.mean((ends["low"] <= true) & (true <= ends["high"])))}

    def main_metric(self) -> MainMetric:
        return MainMetric(MAE, "mean absolute error", self.target.std)

    def unlikely(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Off by more than three deviations of the target, as a value in another unit would be."""
        return (outputs[:, 0] - targets).abs() > 3

    def infer(self, outputs: Tensor) -> Tensor:
        values: Tensor = Rescale(self.target.mean, self.target.std)(outputs)
        return values[:, None]

    def _scaled(self, values: Values) -> Targets:
        return np.asarray((values - self.target.mean) / self.target.std, np.float32)

    @cached_property
    def _decimals(self) -> int:
        """Further ones are digits that a float32 on the model's scale never had."""
        return 5 - math.floor(math.log10(self.target.std))


def _is_number(cell: str) -> bool:
    return numbers.is_number(numbers.split_unit(cell)[0])


def _are_codes(counts: Counter[str], name: str) -> bool:
    """Whether numbers stand for classes, as 0 to 9 do for digits, and not for a quantity."""
    if not all(re.fullmatch(r"-?\d{1,18}(\.0)?", label) for label in counts):
        return False
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name).lower()
    values = [int(label.removesuffix(".0")) for label in counts]
    recur = len(counts) <= max(FEW_VALUES, counts.total() // 3)
    is_numbered = min(values) in (0, 1) and max(values) < 1.1 * len(values)
    if any(re.match(r"0\d", label) for label in counts):
        return recur
    if _QUANTITY_NAME.search(name) and not _CLASS_NAME.search(name):
        return False
    if _CLASS_NAME.search(name):  # `label` is also a usual name for a quantity
        return recur and (is_numbered or len(counts) <= FEW_VALUES or "label" not in name)
    if len(counts) <= HANDFUL:
        return max(map(abs, values)) <= FEW_VALUES
    is_even = max(counts.values()) <= 4 * min(counts.values())  # a count or a score is rarer at its ends
    if name in ("target", "y"):
        return recur and is_numbered and (is_even or len(counts) <= 10)
    return is_numbered and is_even and len(counts) <= 10


def _read(raw: RawExamples, preprocessor: Preprocessor[Any], unit: str) -> Values:
    rows = _rows_of(raw)
    return _values(_numeric_labels(rows), rows.label_key, preprocessor, unit, rows.data.decimal)


def _rows_of(raw: RawExamples) -> RawRows:
    assert isinstance(raw, RawRows | RawImages)
    return raw.label_table() if isinstance(raw, RawImages) else raw


def _values(table: Table, key: str, preprocessor: Preprocessor[Any], unit: str, decimal: str | None) -> Values:
    if not isinstance(preprocessor, RowPreprocessor):  # no other column shows how the table writes numbers
        preprocessor = TablePreprocessor(columns=[], ids=[], encoding="", notation=numbers.Notation(None, ""))
    return preprocessor.read_target(table, key, unit, decimal)


def _numeric_labels(raw: RawRows) -> Table:
    """The table, once all its labels are known to be numbers."""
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
