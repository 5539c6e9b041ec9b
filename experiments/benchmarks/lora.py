"""LoRA on conversations of mixed lengths, as whole processes, beside a plain transformers and peft loop."""

import json
import random
import statistics
import sys
from pathlib import Path
from typing import Any

from bench import CONFIGS, TRAINKIT, Setting, manifest, timed, train

from trainkit.runs.folder import RunFolder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
BATCH = 4


def measure(setting: Setting) -> dict[str, Any]:
    if setting.device != "cpu":
        return _beside_peft(setting, 300, with_checkpointing=True)
    return {"8 steps": _beside_peft(setting, 8, False), "20 steps": _beside_peft(setting, 20, False)}


def checkpointed(setting: Setting) -> dict[str, Any]:
    return _beside_peft(setting, 20, with_checkpointing=True)


def _beside_peft(setting: Setting, steps: int, with_checkpointing: bool) -> dict[str, Any]:
    """Both sides train for one epoch, evaluate before and after, and save their adapters."""
    folder = setting.scratch
    _write_conversations(folder / "train.jsonl", steps * BATCH, seed=0)
    _write_conversations(folder / "val.jsonl", 8, seed=1)
    peer = [sys.executable, str(Path(__file__).with_name("peft_loop.py")), MODEL, str(folder), setting.device]
    keys = [f"data.path={folder / 'train.jsonl'}", f"data.val_path={folder / 'val.jsonl'}", f"device={setting.device}"]
    keys += [f"train.{key}={steps}" for key in ("steps", "eval_every", "save_every")]
    keys += [
        "optim.schedule=constant",
        "optim.warmup=0",
        "train.predictions=false",
        "train.eval_replies=0",
    ]  # the peer generates no text either
    ours = [*TRAINKIT, "run", str(CONFIGS / "finetune.yaml"), *keys, "--runs", str(folder / "runs"), "--json"]
    sides = {"default": ours}
    if with_checkpointing:
        sides["checkpointed"] = [*ours, "train.checkpoint_activations=true"]
    plans = {name: json.loads(timed([*command, "--dry-run"])[1]) for name, command in sides.items()}  # and it downloads
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in ["peft", *sides]}
    for _ in range(setting.seeds):
        seconds, printed = timed(peer)
        rounds["peft"].append(json.loads(printed) | {"seconds": seconds})
        for name, command in sides.items():
            seconds, printed = timed(command)
            result = json.loads(printed)
            peak = manifest(Path(result["run_dir"]))["peak_memory_bytes"]
            losses = {key: result[key]["val_loss"] for key in ("before", "after")}
            rounds[name].append(losses | {"seconds": seconds, "peak": peak})
    report = {
        name: {key: statistics.median(one[key] for one in done) for key in done[0]} for name, done in rounds.items()
    }
    for name in sides:
        pairs = list(zip(rounds["peft"], rounds[name], strict=True))
        report[name]["speed_up"] = statistics.median(theirs["seconds"] / own["seconds"] for theirs, own in pairs)
        report[name]["memory_ratio"] = report[name]["peak"] / report["peft"]["peak"]
        report[name]["estimate_ratio"] = plans[name]["memory"]["total_bytes"] / report[name]["peak"]
    return report


def quantized_base(setting: Setting) -> dict[str, Any]:
    if not setting.data:
        return {"skipped": "name the folder of the data sets with --data"}
    keys = [f"model.pretrained={LARGER}", f"data.path={setting.data / 'bookings.json'}", "train.steps=10"]
    keys += ["train.eval_replies=0", "train.predictions=false", "train.sample_tokens=0"]
    report = {}
    for kind in ("null", "int8", "int4"):
        _, run = train(setting.scratch, "finetune", *keys, f"model.quantize={kind}")
        rows = RunFolder(run).metrics()
        steps = [row["t"] for row in rows if "loss" in row]
        losses = [row["val_loss"] for row in rows if "val_loss" in row]
        report[kind.replace("null", "16 bits")] = {
            "peak": manifest(run)["peak_memory_bytes"],
            "before": losses[0],
            "after": losses[-1],
            "step_seconds": (steps[-1] - steps[0]) / (len(steps) - 1),
        }
    return report


def _write_conversations(path: Path, count: int, seed: int) -> None:
    """Each joins 1 to 8 questions of the example file, and their answers: 60 to 300 tokens, half of them trained."""
    records = [json.loads(line)["messages"] for line in (CONFIGS / "captain.jsonl").read_text().splitlines()]
    draws, lines = random.Random(seed), []
    for _ in range(count):
        chosen = draws.sample(records, draws.randint(1, 8))
        texts = {"user": [one[0]["content"] for one in chosen], "assistant": [one[1]["content"] for one in chosen]}
        messages = [{"role": role, "content": " ".join(parts)} for role, parts in texts.items()]
        lines.append(json.dumps({"messages": messages}) + "\n")
    path.write_text("".join(lines))
