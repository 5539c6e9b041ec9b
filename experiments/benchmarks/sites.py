"""Adult over four sites with skewed labels: beside pooled training, each site alone, Flower, and under DP-SGD."""

import json
import math
import os
import socket
import subprocess
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from bench import CONFIGS, Setting
from federation import CAPTURED, HERE, QUIET
from tables import Rows, every_fifth, read_rows, write_rows
from torch.nn.utils import vector_to_parameters

import trainkit
from trainkit.tasks.predictor import Predictor

SAMPLE = 2000  # rows that the coordinator has
HIGH_INCOME = [0.05, 0.10, 0.25, 0.60]  # each site's share of the rows with that label
LOW_INCOME = [0.315, 0.30, 0.25, 0.135]


def accuracy(setting: Setting) -> dict[str, Any]:
    """On every fifth row, which is used for nothing else. Pooled training gets the sample's rows too."""
    if not setting.data:
        return {"skipped": "name the folder of the data sets with --data"}
    rows, held = every_fifth(read_rows(setting.data / "adult.csv.gz"))
    parts = {"all": rows, "held": held, "sample": rows[:SAMPLE]} | _skewed(rows[SAMPLE:])
    paths = {name: setting.scratch / f"{name}.csv" for name in parts}
    for name, part in parts.items():
        write_rows(paths[name], part)
    sites = [path for name, path in paths.items() if name.startswith("site")]

    def trained(config: Any, *keys: str) -> Predictor:
        model = trainkit.load(trainkit.train(config, keys, runs=setting.scratch / "runs"))
        assert isinstance(model, Predictor)
        return model

    def score(*models: Predictor) -> dict[str, float]:
        pairs = [pair for model in models for pair in zip(model.predict(paths["held"]), held, strict=True)]
        return {
            "accuracy": fmean(predicted["label"] == row["income"] for predicted, row in pairs),
            "log loss": fmean(-math.log(predicted["probabilities"][row["income"]]) for predicted, row in pairs),
        }

    found: dict[str, list[float]] = {}
    for seed in range(setting.seeds):
        usual = ["data.label=income", f"seed={seed}"]
        table = [str(CONFIGS / "table.yaml"), "model.kind=tabular", "model.dropout=0.2", *usual]  # as the job's
        job = [str(CONFIGS / "private.yaml"), *usual, f"data.path={paths['sample']}"]
        job.append(f"federated.site_paths={','.join(map(str, sites))}")
        scores = {
            "pooled": score(trained(*table, f"data.path={paths['all']}")),
            "a site alone": score(*(trained(*table, f"data.path={path}") for path in sites)),
            "federated": score(model := trained(*job)),
            "epsilon 3": score(trained(*job, "federated.privacy.epsilon=3")),
        }
        if setting.peers:
            vector_to_parameters(torch.tensor(_flower(setting.peers, job)), model.model.parameters())
            scores["Flower's FedAvg"] = score(model)
        for name, values in scores.items():
            for metric, value in values.items():
                found.setdefault(f"{name}, {metric}", []).append(value)
    return found


def _skewed(rows: Rows) -> dict[str, Rows]:
    draws = np.random.default_rng(0)
    owners = [draws.choice(4, p=HIGH_INCOME if row["income"].startswith(">") else LOW_INCOME) for row in rows]
    return {f"site{n}": [row for row, owner in zip(rows, owners, strict=True) if owner == n] for n in range(4)}


def _flower(python: Path, job: list[str]) -> list[float]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        rest = [f"127.0.0.1:{free.getsockname()[1]}", json.dumps(job)]
    quiet = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    script, environment = [python, HERE / "flower_sites.py"], os.environ | quiet | {"PYTHONPATH": str(CONFIGS.parent)}
    server = subprocess.Popen([*script, "server", *rest], env=environment, **CAPTURED)
    assert server.stdout and server.stdout.readline()  # a client that finds no server gives up
    clients = [subprocess.Popen([*script, str(n), *rest], env=environment, **QUIET) for n in range(4)]
    weights: list[float] = json.loads(server.communicate()[0].splitlines()[-1])
    for client in clients:
        client.wait()
    return weights
