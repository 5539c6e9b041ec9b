"""Costs that should stay flat: step time against corpus and run length, memory against text size, and start-up time."""

import json
import random
import shutil
import string
import sys
from pathlib import Path
from statistics import median
from typing import Any

from bench import CONFIGS, TRAINKIT, Setting, manifest, timed, train

from trainkit.runs.folder import RunFolder


def _enlarged_corpus(setting: Setting, copies: int) -> Path:
    """Copies of the text, each with its letters permuted, so that new words keep coming as in a real corpus."""
    path, text, letters = setting.scratch / f"x{copies}.txt", setting.text.read_bytes(), string.ascii_lowercase.encode()
    with path.open("wb") as file:
        for copy in range(copies):
            file.write(text.translate(bytes.maketrans(letters, bytes(random.Random(copy).sample(letters, 26)))))
    return path


def growth(setting: Setting) -> dict[str, Any]:
    """The smoke config's tiny model, beside which any cost that grows would show soonest."""
    (val := setting.scratch / "val.txt").write_bytes(setting.text.read_bytes()[:20_000])
    small, large = _enlarged_corpus(setting, 10), _enlarged_corpus(setting, 100)
    cases = {"11 MB, 200 steps": (small, 200), "112 MB, 200 steps": (large, 200), "11 MB, 2000 steps": (small, 2000)}
    found: dict[str, list[tuple[float, float]]] = {name: [] for name in cases}
    for seed in range(-1, setting.seeds):  # the first round fills the cache
        for name, (text, steps) in cases.items():
            keys = [
                f"data.path={text}",
                f"data.val_path={val}",
                f"train.steps={steps if seed >= 0 else 1}",
                f"seed={abs(seed)}",
            ]
            _, run = train(setting.scratch / "growth", "smoke", *keys, "train.eval_every=0", "train.save_every=250")
            rows = RunFolder(run).metrics()[-151:]  # the end of the run, where growth would be greatest
            if seed >= 0:
                found[name].append(((rows[-1]["t"] - rows[0]["t"]) / 150, manifest(run)["peak_memory_bytes"]))
    return {
        name: {"step_ms": 1e3 * median(s for s, _ in runs), "peak_mb": median(m for _, m in runs) / 1e6}
        for name, runs in found.items()
    }


_PREPARE = """
import sys, filelock, trainkit.experiment.inputs
from trainkit.base.machine import peak_process_memory
from trainkit.base.process import tune_allocator
from trainkit.experiment.prepare import prepare
tune_allocator()
imports = peak_process_memory()
prepare({"data": {"path": sys.argv[1], "tokenizer": sys.argv[2]}})
print(peak_process_memory() - imports)
"""


def prepare(setting: Setting) -> dict[str, Any]:
    """1 GB of text by characters, and 200 MB with BPE, which would take a quarter of an hour for the gigabyte."""
    report = {}
    for tokenizer, copies in (("char", 900), ("bpe", 180)):
        text = _enlarged_corpus(setting, copies)
        seconds, printed = timed([sys.executable, "-c", _PREPARE, str(text), tokenizer])
        report[tokenizer] = {"seconds": seconds, "mb_beyond_imports": int(printed) / 1e6}
    return report


def listing(setting: Setting) -> dict[str, Any]:
    """Seconds for 1,000 runs: copies of one real run's records, as 200 learning rates with five seeds each."""
    _, run = train(setting.scratch / "one", "smoke")
    record = manifest(run)
    for number in range(1000):
        (copy := setting.scratch / "many" / f"run{number}").mkdir(parents=True)
        record["seed"], record["attempts"][0]["config"]["optim"]["lr"] = number % 5, 1e-4 * (1 + number // 5)
        (copy / "manifest.json").write_text(json.dumps(record | {"val_loss": 2 + random.random()}, indent=2))
        for name in ("status.json", "metrics.jsonl"):
            shutil.copy(run / name, copy)
    commands = {name: [*TRAINKIT, name, "--runs", str(setting.scratch / "many")] for name in ("ls", "compare")}
    return {name: median(timed(command)[0] for _ in range(5)) for name, command in commands.items()}


def startup(setting: Setting) -> dict[str, Any]:
    """Each as a share of the time that `import torch` takes."""
    _, run = train(setting.scratch / "startup", "smoke")
    commands = {
        "import torch": [sys.executable, "-c", "import torch"],
        "--help": [*TRAINKIT, "--help"],
        "ls": [*TRAINKIT, "ls", "--runs", str(run.parent)],
        "misspelt key": [*TRAINKIT, "run", str(CONFIGS / "smoke.yaml"), "train.stpes=1"],
    }
    rounds = [{name: timed(command)[0] for name, command in commands.items()} for _ in range(9)]
    return {
        name: {"seconds": median(r[name] for r in rounds), "share": median(r[name] / r["import torch"] for r in rounds)}
        for name in commands
    }
