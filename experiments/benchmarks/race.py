"""Whole-process time and loss on Tiny Shakespeare, against nanoGPT's CPU recipe."""

import pickle
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from bench import Setting, manifest, train

from trainkit.runs.folder import RunFolder

# The command in nanoGPT's README, under "I only have a macbook".
RECIPE = (
    "--device=cpu --compile=False --eval_iters=20 --log_interval=1 --block_size=64 --batch_size=12 "
    "--n_layer=4 --n_head=4 --n_embd=128 --max_iters=2000 --lr_decay_iters=2000 --dropout=0.0"
)


@dataclass(frozen=True)
class Timing:
    seconds: float
    val_loss: float
    curve: list[tuple[float, float]]  # seconds since the process started, and the training loss


def measure(setting: Setting) -> dict[str, Any]:
    # The baseline runs in the middle of each round, so that a slow period on the machine affects both sides.
    names = ["nanogpt_cpu", "speedrun", *(["nanoGPT"] if setting.nanogpt else []), "shakespeare"]
    timings: dict[str, list[Timing]] = {name: [] for name in names}
    for seed in range(setting.seeds):
        for name in names:
            timings[name].append(timing := _nanogpt(setting) if name == "nanoGPT" else _trainkit(setting, name, seed))
            print(
                f"  seed {seed}  {name:12} {timing.seconds:6.1f} s  {timing.val_loss:.4f}", file=sys.stderr, flush=True
            )
    baseline = "nanoGPT" if setting.nanogpt else "nanogpt_cpu"
    _plot(timings, setting.out / "loss-against-time.svg")
    return {"baseline": baseline} | {
        name: {
            "seconds": median(timing.seconds for timing in own),
            "val_loss": median(timing.val_loss for timing in own),
            "times_faster": median(
                base.seconds / timing.seconds for base, timing in zip(timings[baseline], own, strict=True)
            ),
            "laps": [[round(timing.seconds, 1), round(timing.val_loss, 4)] for timing in own],
        }
        for name, own in timings.items()
    }


def _trainkit(setting: Setting, config: str, seed: int) -> Timing:
    """With an empty cache, so tokenizing counts, as do the last evaluation, the save and the printed sample."""
    seconds, run = train(setting.scratch / f"{config}-{seed}", config, f"data.path={setting.text}", f"seed={seed}")
    outside = seconds - manifest(run)["wall_seconds"]  # nearly all of it is imports
    return Timing(
        seconds, manifest(run)["val_loss"], [(outside + row["t"], row["loss"]) for row in RunFolder(run).metrics()]
    )


def _nanogpt(setting: Setting) -> Timing:
    """Preparing its data is not timed. Its seed is fixed; its loss is its estimate from 20 batches."""
    checkout, folder = Path(str(setting.nanogpt)), setting.scratch / "nanoGPT"
    data = folder / "data/shakespeare_char"
    data.mkdir(parents=True, exist_ok=True)
    alphabet, ids = np.unique(np.frombuffer(setting.text.read_bytes(), np.uint8), return_inverse=True)
    for name, part in zip(("train", "val"), np.split(ids, [int(len(ids) * 0.9)]), strict=True):
        part.astype(np.uint16).tofile(data / f"{name}.bin")
    (data / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(alphabet)}))
    shutil.copy(checkout / "configurator.py", folder)  # it looks for this in the working folder
    command = [sys.executable, "-u", str(checkout / "train.py"), str(checkout / "config/train_shakespeare_char.py")]
    curve, val_loss, start = [], float("nan"), time.perf_counter()
    with subprocess.Popen([*command, *RECIPE.split()], cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or []:
            if found := re.match(r"iter \d+: loss ([\d.]+)", line):
                curve.append((time.perf_counter() - start, float(found[1])))
            elif found := re.search(r"val loss ([\d.]+)", line):
                val_loss = float(found[1])
    if process.returncode:
        sys.exit("nanoGPT failed")
    return Timing(time.perf_counter() - start, val_loss, curve)


def _plot(timings: dict[str, list[Timing]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, own in timings.items():
        timing = sorted(own, key=lambda timing: timing.seconds)[len(own) // 2]
        points = np.array([part.mean(axis=0) for part in np.array_split(np.array(timing.curve), 60)])
        [line] = axes.plot(*points.T, label=name if name == "nanoGPT" else f"{name}.yaml", linewidth=1.5)
        axes.plot(timing.seconds, timing.val_loss, "o", color=line.get_color())
    axes.axhline(1.89, color="grey", linestyle=":", linewidth=1)
    axes.set(xlabel="seconds since the process started", ylabel="loss", ylim=(1.2, 2.8), xlim=(0, None))
    axes.set_title("Tiny Shakespeare. Lines: training loss. Dots: validation loss at exit.", fontsize=10, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
