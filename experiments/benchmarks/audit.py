"""A privacy audit in one run (Steinke, Nasr and Jagielski, 2023): plant records at random, and guess which trained.

Under epsilon-DP no guess is right with odds above exp(epsilon), so the guesses give a lower bound on epsilon. The job
has one site and no masks, so that no other site's noise or records hide the planted ones.
"""

import math
from contextlib import nullcontext
from typing import Any
from unittest import mock

import numpy as np
from bench import CONFIGS, Setting
from numpy.typing import NDArray
from scipy import stats
from tables import Rows, read_rows, write_rows

import trainkit
from trainkit.federated.sites.dp_sgd import PrivateTrainer

CANDIDATES = 4000  # each is planted with probability one half
GUESSES = (100, 300, 1000)  # how many of the highest scores are guessed to be planted
CONFIDENCE = 0.95  # over all of those together
EPSILON = 3
LABELS = ("<=50K", ">50K")


def measure(setting: Setting) -> dict[str, Any]:
    """Each candidate has a random label, and a tag that no other row has."""
    tables: dict[str, tuple[Rows, list[str]]] = {
        "a linear model on the tags alone": ([], ["model.kind=mlp", "model.hidden=[]"])
    }
    if setting.data:
        tables["private.yaml on Adult"] = (read_rows(setting.data / "adult.csv.gz")[:6000], [])
    found: dict[str, list[float]] = {}
    for name, (rows, keys) in tables.items():
        for noise, share in (("as stated", 1.0), ("a quarter", 0.25), ("off", 0.0)):
            with nullcontext() if share == 1 else _noise_scaled_by(share):
                found[f"{name}, noise {noise}"] = [_audit(setting, rows, keys, seed) for seed in range(setting.seeds)]
    return {"stated epsilon": EPSILON, **found}


def lower_bound(scores: NDArray[np.float64], is_planted: NDArray[np.bool_]) -> float:
    """From the Clopper-Pearson bound on the share of right guesses. It leaves out delta, which could only lower it."""
    ranked = is_planted[np.argsort(-scores)]
    risk = (1 - CONFIDENCE) / len(GUESSES)
    rights = {guesses: int(ranked[:guesses].sum()) for guesses in GUESSES}
    share = max(stats.beta.ppf(risk, right, guesses - right + 1) for guesses, right in rights.items())
    return max(0.0, math.log(share / (1 - share)))


def _audit(setting: Setting, rows: Rows, keys: list[str], seed: int) -> float:
    draws = np.random.default_rng(seed)
    bases = [rows[index] for index in draws.integers(len(rows), size=CANDIDATES)] if rows else [{}] * CANDIDATES
    candidates = [base | {"tag": f"t{n}", "income": str(draws.choice(LABELS))} for n, base in enumerate(bases)]
    is_planted = draws.random(CANDIDATES) < 0.5
    ordinary = [row | {"tag": "none", "income": row["income"].strip()} for row in rows]
    parts = {
        "sample": ordinary[:1000] + candidates,
        "site": ordinary[1000:] + [row for row, planted in zip(candidates, is_planted, strict=True) if planted],
        "tagged": candidates,
        "untagged": [row | {"tag": "unknown"} for row in candidates],
    }
    paths = {name: setting.scratch / f"{name}.csv" for name in parts}
    for name, part in parts.items():
        write_rows(paths[name], part)
    data = [f"data.path={paths['sample']}", "data.label=income", "data.categorical=tag"]
    job = [f"site_paths={paths['site']}", "volunteers=1", "secure_aggregation=false", f"privacy.epsilon={EPSILON}"]
    overrides = [*data, *keys, f"seed={seed}", *(f"federated.{key}" for key in job)]
    model = trainkit.load(trainkit.train(CONFIGS / "private.yaml", overrides, runs=setting.scratch / "runs"), "current")

    def log_odds(name: str) -> NDArray[np.float64]:
        predicted = [prediction["probabilities"] for prediction in model.predict(paths[name])]
        odds = [probabilities[LABELS[0]] / probabilities[LABELS[1]] for probabilities in predicted]
        return np.asarray(np.log(odds) * [1 if row["income"] == LABELS[0] else -1 for row in candidates])

    return lower_bound(log_odds("tagged") - log_odds("untagged"), is_planted)


def _noise_scaled_by(share: float) -> Any:
    """The site still clips, and still reports the stated epsilon."""
    scaled = property(lambda self: self.planned * share, lambda self, value: setattr(self, "planned", value))
    return mock.patch.object(PrivateTrainer, "noise_multiplier", scaled, create=True)
