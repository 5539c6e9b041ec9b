"""Whether what a run reports holds on new data: its intervals, its probabilities and its ranges."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from bench import CONFIGS, Setting
from tables import read_rows

import trainkit
from trainkit.launch.result import Result


def coverage(setting: Setting) -> dict[str, Any]:
    """On each table of the folder tables/, with its test file as data.test_path."""
    if not setting.data:
        return {"skipped": "name the folder of the data sets with --data"}
    folder = setting.data / "tables"
    found: dict[str, Any] = {}
    for name, entry in json.loads((folder / "index.json").read_text()).items():
        test = folder / f"{name}_test.csv.gz"
        result = _train(setting, folder / f"{name}_train.csv.gz", test, entry["label"])
        predictions = trainkit.load(result).predict(test)
        true = [row[entry["label"]] for row in read_rows(test)]
        metrics = [metric for metric in ("acc", "auc", "mae", "rmse", "loss") if f"val_{metric}" in result.intervals]
        found[name] = {"holds": {metric: _holds(result, metric) for metric in metrics}}
        if entry["objective"] == "regression":
            pairs = zip(predictions, map(float, true), strict=True)
            found[name]["range_coverage"] = np.mean([row["low"] <= value <= row["high"] for row, value in pairs])
        else:
            found[name]["calibration_error"] = _calibration_error(predictions, true)
    checks = [holds for table in found.values() for holds in table["holds"].values()]
    return {"intervals_that_hold": sum(checks), "intervals": len(checks), **found}


def later_months(setting: Setting) -> dict[str, Any]:
    """Hotel prices: the reported mean absolute error, and that of the next three months, also after `refit`."""
    if not setting.data:
        return {"skipped": "name the folder of the data sets with --data"}
    past, future = (setting.data / f"hotel_{part}.csv.gz" for part in ("past", "future"))
    results = [_train(setting, past, future, "avg_price_per_room", seed) for seed in range(setting.seeds)]
    return {
        "reported": [result.figures["val_mae"] for result in results],
        "later": [result.test["test_mae"] for result in results],
        "later_after_refit": [trainkit.refit(result).test["test_mae"] for result in results],
    }


def _train(setting: Setting, path: Path, test: Path, label: str, seed: int = 0) -> Result:
    keys = {"data.path": path, "data.test_path": test, "data.label": label, "seed": seed, "device": "cpu"}
    return trainkit.train(CONFIGS / "table.yaml", keys, runs=setting.scratch / "runs")


def _holds(result: Result, metric: str) -> bool:
    """Whether the two figures differ by less than their intervals' reaches towards each other, added in squares."""
    val = result.to_dict()[f"val_{metric}"]
    test = result.test[f"test_{metric}"]
    val_end = result.intervals[f"val_{metric}"][test > val]
    test_end = result.intervals[f"test_{metric}"][test <= val]
    return bool(abs(test - val) <= math.hypot(val_end - val, test_end - test))


def _calibration_error(predictions: list[dict[str, Any]], true: list[str]) -> float:
    """The mean gap between the confidence and the accuracy, over five bins of equal size."""
    confidence = np.array([row["confidence"] for row in predictions])
    gaps = confidence - [row["label"] == label for row, label in zip(predictions, true, strict=True)]
    return float(np.mean([abs(part.mean()) for part in np.array_split(gaps[np.argsort(confidence)], 5)]))
