"""A search of configs/smoke.yaml beside a 27-point grid over the same ranges: the best loss, and the steps spent."""

import json
import shutil
from pathlib import Path
from typing import Any

from bench import CONFIGS, TRAINKIT, Setting, manifest, timed

AXES = {
    "grid": ["optim.lr=1e-3,1e-2,1e-1", "optim.weight_decay=0,0.1,0.3", "train.batch=4,12,32"],
    "search": ["optim.lr=1e-3..1e-1", "optim.weight_decay=0..0.3", "train.batch=4..32"],
}


def measure(setting: Setting) -> dict[str, Any]:
    config, found = shutil.copy(CONFIGS / "smoke.yaml", setting.scratch), dict[str, list[Any]]()
    for seed in range(setting.seeds):
        for name, axes in AXES.items():
            runs = setting.scratch / f"{name}{seed}"
            seconds, printed = timed(
                [*TRAINKIT, "sweep", str(config), *axes, f"seed={seed}", "--runs", str(runs), "--json"]
            )
            best = json.loads(printed)["best"]
            steps = sum(manifest(Path(run))["step"] for run in runs.glob("smoke*"))
            found.setdefault(name, []).append(
                {"val_loss": best["val_loss"], "steps": steps, "seconds": seconds} | best["settings"]
            )
    return found
