"""What Ray adds to a trial: sweeps of configs/smoke.yaml on one Ray node, beside the same sweeps without Ray.

Both train one trial at a time on one thread. A trial's cost is the slope between a short and a long sweep, so it
leaves out the driver's start, which is reported apart.
"""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bench import CONFIGS, TRAINKIT, Setting, manifest, timed

SHORT, LONG = 1, 7  # trials
LOCAL_RAY = Path(__file__).parents[1] / "examples/local_ray.py"


def measure(setting: Setting) -> dict[str, Any]:
    environment = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
    environment["OMP_NUM_THREADS"] = "1"
    private = setting.scratch / "private"
    private.mkdir()
    can_hide = sys.platform == "linux" and os.geteuid() == 0
    found: dict[str, Any] = {}
    weights = set()
    with _node(environment, setting.scratch, private if can_hide else None) as address:
        ways = {"local": (setting.scratch, []), "shared_disk": (setting.scratch, ["--ray", address])}
        if can_hide:
            ways["mirror_only"] = (private, ["--ray", address, f"mirror={setting.scratch / 'mirror'}"])
        _sweep(setting.scratch / "warm-up", SHORT, ["--ray", address], environment)
        for name, (folder, options) in ways.items():
            short, _ = _sweep(folder / f"{name}-short", SHORT, [*options, "optim.lr=2e-2"], environment)
            long, hashes = _sweep(folder / f"{name}-long", LONG, options, environment)
            per_trial = (long - short) / (LONG - SHORT)
            found[name] = {"seconds_a_trial": per_trial, "seconds_to_start": short - per_trial}
            found[name]["ratio"] = per_trial / found["local"]["seconds_a_trial"]
            weights.add(hashes)
    return found | {"same_weights": len(weights) == 1}


def _sweep(runs: Path, trials: int, options: list[str], environment: dict[str, str]) -> tuple[float, tuple[str, ...]]:
    """Its seconds, and the hashes of its weights."""
    command = [*TRAINKIT, "sweep", str(CONFIGS / "smoke.yaml"), f"seed=0..{trials - 1}", "device=cpu", *options]
    seconds, printed = timed([*command, "--runs", str(runs), "--json"], env=environment)
    return seconds, tuple(manifest(Path(point["run_dir"]))["weights_sha256"] for point in json.loads(printed)["points"])


@contextmanager
def _node(environment: dict[str, str], folder: Path, hidden: Path | None) -> Iterator[str]:
    """The address of a head with one CPU, which sees `hidden` as empty."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        command = [sys.executable, "-u", str(LOCAL_RAY), "--head", f"--port={port}", "--num-cpus=1"]
        command += [f"--temp-dir={temporary}", "--object-store-memory=80000000"]
        if hidden:
            command = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(hidden), *command]
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as node:
            try:
                next(line for line in node.stdout or () if "Ray runtime started" in line)
                yield f"127.0.0.1:{port}"
            finally:
                node.terminate()
                node.communicate()
