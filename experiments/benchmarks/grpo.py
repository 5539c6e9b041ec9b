"""A GRPO step beside one of TRL's GRPOTrainer."""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

from bench import CONFIGS, Setting, manifest, timed, train
from lora import MODEL

from trainkit.runs.folder import RunFolder

STEPS = 4  # the first is not timed
REPLY_TOKENS = 24


def measure(setting: Setting) -> dict[str, Any]:
    """Both sides sample 8 replies to each of 4 prompts, from a model that a tiny learning rate keeps as it is."""
    keys = [f"train.steps={STEPS}", f"train.max_reply_tokens={REPLY_TOKENS}", "optim.lr=1e-6", "train.eval_replies=1"]
    _, run = train(setting.scratch, "grpo", *keys, "train.predictions=false", "train.sample_tokens=0")
    rows = [row for row in RunFolder(run).metrics() if "reward" in row]
    ours = {
        "step_seconds": (rows[-1]["t"] - rows[0]["t"]) / (STEPS - 1),
        "peak": manifest(run)["peak_memory_bytes"],
        "reply_tokens": statistics.mean(row["reply_tokens"] for row in rows),
    }
    report: dict[str, Any] = {"trainkit": ours}
    same = {"model": MODEL, "max_steps": STEPS, "logging_steps": STEPS, "max_completion_length": REPLY_TOKENS}
    same |= {"learning_rate": 1e-6, "beta": 0.04, "per_device_train_batch_size": 16, "gradient_accumulation_steps": 2}
    for name, is_checkpointed in (("trl", True), ("trl without checkpointing", False)):
        options = json.dumps(same | {"gradient_checkpointing": is_checkpointed})
        peer = [str(Path(__file__).with_name("trl_grpo.py")), str(CONFIGS), str(setting.scratch / "trl"), options]
        theirs = json.loads(timed([str(setting.peers or sys.executable), *peer])[1].splitlines()[-1])
        ratios = {
            "speed_up": theirs["step_seconds"] / ours["step_seconds"],
            "memory_ratio": ours["peak"] / theirs["peak"],
        }
        report[name] = theirs | ratios
    return report
