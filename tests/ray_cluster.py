"""Real Ray nodes on loopback. Each has a working folder of its own, and may have the driver's files hidden from it."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.helpers import REPOSITORY, prose, wait_for

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(16),
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
}


# A model of the user's, which STEP_SECONDS slows down once it has saved, without changing its weights.
MODEL = """\
import os
import time

from torch import nn

from widths import WIDTH


class Model(nn.Sequential):
    def __init__(self, vocab_size, fault=None):
        super().__init__(nn.Embedding(vocab_size, WIDTH), nn.Dropout(0.1), nn.Linear(WIDTH, vocab_size))
        self.fault, self.steps = fault, 0

    def forward(self, tokens):
        self.steps += self.training
        if self.training and self.steps > 7:
            time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
            if self.fault == "raise":
                raise ValueError("a bug of the user's")
            if self.fault == "die":
                os.kill(os.getpid(), 9)
        return super().forward(tokens)
"""
CONFIG = """\
extends: base.yaml
model: {kind: "model.py:Model", context: 16}
train: {steps: 30, batch: 4, eval_every: 10, save_every: 5, sample_tokens: 0, threads: 1}
"""


def write_project(folder):
    """A config that needs four other files, all by relative paths. Returns its file."""
    folder.mkdir(parents=True, exist_ok=True)
    base = "device: cpu\ndata: {path: input.txt}\noptim: {lr: 1e-2}\n"
    contents = {"own.yaml": CONFIG, "base.yaml": base, "model.py": MODEL, "widths.py": "WIDTH = 8\n"}
    for name, content in (contents | {"input.txt": prose()}).items():
        (folder / name).write_text(content, "utf-8")
    return folder / "own.yaml"


def weights_by_seed(runs):
    assert len({run.manifest["seed"] for run in runs}) == len(runs)
    return {run.manifest["seed"]: run.manifest["weights_sha256"] for run in runs}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def require_hiding():
    if not shutil.which("unshare") or subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("hiding the driver's files from a node needs Linux and root")


class Cluster:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # a socket's path has to be short
        self.address = f"127.0.0.1:{free_port()}"
        self.nodes = []

    def add_node(self, cpus=1, gpus=0, hide=None, variables=None):
        """The first is the head. It sees the folder `hide` as an empty one that it cannot write to."""
        home = self.folder / f"node{len(self.nodes)}"
        home.mkdir()
        head = ["--head", f"--port={self.address.partition(':')[2]}", "--include-dashboard=false"]
        command = [sys.executable, REPOSITORY / "experiments/examples/local_ray.py"]
        command += [f"--address={self.address}"] if self.nodes else [*head, f"--temp-dir={self.folder}"]
        command += [f"--num-cpus={cpus}", f"--num-gpus={gpus}", "--object-store-memory=80000000"]
        command = ["sh", "-c", 'trap "" INT && exec "$@"', "sh", *command]  # as after `&` in a script
        if hide:
            command = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o ro none "$0" && exec "$@"', hide, *command]
        own = {name: value for name, value in os.environ.items() if not name.startswith("TRAINKIT_")}
        environment = own | ENVIRONMENT | {"HOME": str(self.folder), "PYTHONUNBUFFERED": "1"} | (variables or {})
        with (home / "log").open("w") as log:
            node = subprocess.Popen(command, cwd=home, env=environment, stdout=log, stderr=log, start_new_session=True)
        node.home = home
        self.nodes.append(node)

        def has_started():
            assert node.poll() is None, (home / "log").read_text()
            return "Ray runtime started" in (home / "log").read_text()

        wait_for(has_started)
        return node

    def processes(self, node):
        return [psutil.Process(node.pid), *psutil.Process(node.pid).children(True)] if node.poll() is None else []

    def trials_on(self, node):
        found = []
        for process in self.processes(node):
            with suppress(psutil.Error):
                found += [process] if "trainkit.studies.trials.ray_node" in process.cmdline()[:3] else []
        return found

    def kill(self, node, spare=()):
        """As a power cut would: none of its processes sees another go."""
        doomed = [process for process in self.processes(node) if process not in spare]
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in doomed:
                with suppress(psutil.NoSuchProcess):
                    action(process)
        node.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in reversed(self.nodes):
            self.kill(node)
        shutil.rmtree(self.folder, ignore_errors=True)
