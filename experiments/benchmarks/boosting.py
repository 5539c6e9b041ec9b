"""configs/table.yaml, with only the path and the label, beside CatBoost and LightGBM."""

import json
import math
import statistics
import time
from pathlib import Path
from typing import Any

from bench import CONFIGS, Setting, timed
from tables import read_rows

import trainkit

PEERS = ("catboost", "lightgbm")


def measure(setting: Setting) -> dict[str, Any]:
    """On each table of the folder tables/: the error on its test file, and the CPU time to read, train and predict."""
    if not (setting.data and setting.peers):
        return {"skipped": "name the folder of the data sets with --data, and a Python with both peers with --peers"}
    folder = setting.data / "tables"
    found: dict[str, Any] = {}
    for name, entry in json.loads((folder / "index.json").read_text()).items():
        path, test = (folder / f"{name}_{part}.csv.gz" for part in ("train", "test"))
        true = [row[entry["label"]] for row in read_rows(test)]
        runs = {"trainkit": [_trainkit(setting, path, test, entry["label"], seed) for seed in range(setting.seeds)]}
        for peer in PEERS:
            command = [setting.peers, Path(__file__).with_name("boosting_peer.py"), peer, path, test]
            runs[peer] = [json.loads(timed([*map(str, command), entry["label"], entry["objective"]])[1])]
        found[name] = {
            tool: {
                "error": statistics.fmean(_error(one["predictions"], true) for one in each),
                "cpu_seconds": statistics.fmean(one["cpu_seconds"] for one in each),
            }
            for tool, each in runs.items()
        }
    return {tool: _summary(found, tool) for tool in ("trainkit", *PEERS)} | found


def _trainkit(setting: Setting, path: Path, test: Path, label: str, seed: int) -> dict[str, Any]:
    start = time.process_time()
    keys = {"data.path": path, "data.label": label, "seed": seed, "device": "cpu"}
    rows = trainkit.load(trainkit.train(CONFIGS / "table.yaml", keys, runs=setting.scratch / "runs")).predict(test)
    predictions = [row["value"] if "value" in row else row["probabilities"] for row in rows]
    return {"predictions": predictions, "cpu_seconds": time.process_time() - start}


def _error(predictions: list[Any], true: list[str]) -> float:
    """The log loss, or the root of the mean squared error."""
    pairs = list(zip(predictions, true, strict=True))
    if isinstance(predictions[0], dict):
        return statistics.fmean(-math.log(max(row.get(label, 0), 1e-15)) for row, label in pairs)
    return math.sqrt(statistics.fmean((value - float(label)) ** 2 for value, label in pairs))


def _summary(found: dict[str, Any], tool: str) -> dict[str, float]:
    shares = [table[tool]["error"] / table["catboost"]["error"] for table in found.values()]
    return {
        "share_of_catboost": statistics.geometric_mean(shares),
        "worst_share": max(shares),
        "cpu_seconds": sum(table[tool]["cpu_seconds"] for table in found.values()),
    }
