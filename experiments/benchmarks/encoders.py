"""Entities and embeddings, each beside its usual trainer, with the same rows, batch size, rates and number of steps."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from bench import Setting, timed, train
from tables import every_fifth, read_rows

import trainkit
from trainkit.config.load import load_config
from trainkit.runs.folder import RunFolder

PEER = Path(__file__).with_name("encoder_peers.py")
Rows = list[dict[str, Any]]


def entities(setting: Setting) -> dict[str, Any]:
    """The span F1 on every fifth request."""
    if not setting.data:
        return {"skipped": "name the folder of the data sets with --data"}
    given, held = every_fifth(list(map(json.loads, (setting.data / "entities.jsonl").read_text("utf-8").splitlines())))
    seconds, run, peer_seconds, peer = _both(setting, "entities", given)

    def f1(predictions: Rows) -> float:
        true, said = (
            {(n, e["start"], e["end"], e["label"]) for n, row in enumerate(rows) for e in row["entities"]}
            for rows in (held, predictions)
        )
        return 2 * len(true & said) / (len(true) + len(said))

    ours, theirs = (f1(trainkit.load(model).predict([row["text"] for row in held])) for model in (run, peer))
    return _result("f1", ours, theirs, seconds, peer_seconds)


def embeddings(setting: Setting) -> dict[str, Any]:
    """How often the nearest training text of every fifth request has its intent. A pair is drawn within an intent."""
    if not setting.data:
        return {"skipped": "name the folder of the data sets with --data"}
    given, held = every_fifth(read_rows(setting.data / "banking.csv"))
    draws = np.random.default_rng(0)
    alike = (
        [other["text"] for other in given if other["category"] == row["category"] and other is not row] for row in given
    )
    pairs = [
        {"anchor": row["text"], "positive": str(draws.choice(texts))} for row, texts in zip(given, alike, strict=True)
    ]
    seconds, run, peer_seconds, peer = _both(setting, "embedding", pairs)

    def accuracy(model: Any) -> float:
        known, new = (trainkit.load(model).encode([row["text"] for row in rows]) for rows in (given, held))
        nearest = (new @ known.T).argmax(1)
        return float(np.mean([given[n]["category"] == row["category"] for n, row in zip(nearest, held, strict=True)]))

    base = accuracy(load_config(RunFolder(run).config).model.pretrained)
    return _result("accuracy", accuracy(run), accuracy(peer), seconds, peer_seconds) | {"base_accuracy": base}


def _both(setting: Setting, config: str, rows: Rows) -> tuple[float, Path, float, Path]:
    """Whole processes, on the same rows. The run also validates, on every tenth row, and the peer evaluates nothing."""
    kept = _write(setting.scratch / "kept.jsonl", [row for number, row in enumerate(rows) if number % 10])
    validation = _write(setting.scratch / "validation.jsonl", rows[::10])
    seconds, run = train(setting.scratch, config, f"data.path={kept}", f"data.val_path={validation}")
    peer = setting.scratch / "peer"
    arguments = [config, run / "config.yaml", kept, peer]
    peer_seconds, _ = timed([str(setting.peers or sys.executable), str(PEER), *map(str, arguments)])
    return seconds, run, peer_seconds, peer


def _write(path: Path, rows: Rows) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _result(name: str, ours: float, theirs: float, seconds: float, peer_seconds: float) -> dict[str, Any]:
    return {
        name: ours,
        f"peer_{name}": theirs,
        "seconds": seconds,
        "peer_seconds": peer_seconds,
        "times_as_fast": peer_seconds / seconds,
    }
