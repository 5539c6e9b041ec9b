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
    """Each job's last round, and its best on the sample. Pooled training gets the sample's rows too.

    The sample and every fifth row were scored while private.yaml's settings were chosen, so neither is reported on.
    """
    if not setting.data:
        return {"skipped": "name the folder of the data sets with --data"}
    rows, tuned_on = every_fifth(read_rows(setting.data / "adult.csv.gz"))
    sample, held = rows[:SAMPLE], rows[SAMPLE::4]
    at_sites = [row for number, row in enumerate(rows[SAMPLE:]) if number % 4] + tuned_on
    parts = {"all": sample + at_sites, "held": held, "sample": sample} | _skewed(at_sites)
    paths = {name: setting.scratch / f"{name}.csv" for name in parts}
    for name, part in parts.items():
        write_rows(paths[name], part)
    sites = [path for name, path in paths.items() if name.startswith("site")]

    def trained(config: Any, *keys: str) -> Any:
        return trainkit.train(config, keys, runs=setting.scratch / "runs")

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
            "pooled": score(trainkit.load(trained(*table, f"data.path={paths['all']}"))),
            "a site alone": score(*(trainkit.load(trained(*table, f"data.path={path}")) for path in sites)),
        }
        runs = {"federated": trained(*job), "epsilon 3": trained(*job, "federated.privacy.epsilon=3")}
        for name, run in runs.items():
            scores[f"{name}, last round"] = score(trainkit.load(run, "current"))
            scores[f"{name}, best round"] = score(trainkit.load(run, "best"))
        if setting.peers:
            model = trainkit.load(runs["federated"])
            for rule, weights in _flower(setting.peers, job).items():
                vector_to_parameters(torch.tensor(weights), model.model.parameters())
                scores[f"Flower's FedAvg, {rule} round"] = score(model)
        for name, values in scores.items():
            for metric, value in values.items():
                found.setdefault(f"{name}, {metric}", []).append(value)
    return found


def _skewed(rows: Rows) -> dict[str, Rows]:
    draws = np.random.default_rng(0)
    owners = [draws.choice(4, p=HIGH_INCOME if row["income"].startswith(">") else LOW_INCOME) for row in rows]
    return {f"site{n}": [row for row, owner in zip(rows, owners, strict=True) if owner == n] for n in range(4)}


def _flower(python: Path, job: list[str]) -> dict[str, list[float]]:
    """The weights of its last round, and of its best."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        rest = [f"127.0.0.1:{free.getsockname()[1]}", json.dumps(job)]
    quiet = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    script, environment = [python, HERE / "flower_sites.py"], os.environ | quiet | {"PYTHONPATH": str(CONFIGS.parent)}
    server = subprocess.Popen([*script, "server", *rest], env=environment, **CAPTURED)
    assert server.stdout and server.stdout.readline()  # a client that finds no server gives up
    clients = [subprocess.Popen([*script, str(n), *rest], env=environment, **QUIET) for n in range(4)]
    weights: dict[str, list[float]] = json.loads(server.communicate()[0].splitlines()[-1])
    for client in clients:
        client.wait()
    return weights
