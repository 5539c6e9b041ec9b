import hashlib
import random
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import trainkit
from trainkit.base import devices


def test_auto_prefers_cuda_then_mps_then_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)  # as it does with a driver that is too old
    for cuda, mps, expected in [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]:
        monkeypatch.setattr(torch.cuda, "is_available", lambda cuda=cuda: cuda)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda mps=mps: mps)
        assert trainkit.pick_device() == torch.device(expected)


@pytest.mark.parametrize("name", ["cuda:99", "tpu", "cuda:x"])
def test_a_device_that_is_not_here_is_refused_and_not_replaced(name):
    with pytest.raises(trainkit.InputError, match="auto"):
        trainkit.pick_device(name)


def test_seed_all_repeats_every_generator():
    def draws(seed):
        trainkit.seed_all(seed)
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draws(1) == draws(1)
    assert all(a != b for a, b in zip(draws(1), draws(2), strict=True))


def test_peak_memory_is_in_bytes():
    held = torch.ones(50_000_000, dtype=torch.uint8)
    trainkit.sync("cpu")
    assert held.numel() < trainkit.peak_memory_bytes(torch.device("cpu")) < 20e9


def test_git_sha_is_the_commit_or_unknown(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert trainkit.git_sha() == "unknown"
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    subprocess.run([*git, "init", "-q", "-b", "main"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "first"], check=True)
    assert trainkit.git_sha() == Path(".git/refs/heads/main").read_text().strip()


def test_sha256_file_matches_hashlib():
    Path("a").write_bytes(b"abc" * 10**6)
    assert trainkit.sha256_file("a") == hashlib.sha256(b"abc" * 10**6).hexdigest()


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a torch that finds no GPU")
@pytest.mark.parametrize(
    ("built_for", "visible", "said"),
    [(None, "0", "built without CUDA"), ("13.0", "", "hides it"), ("13.0", "0", "driver 470.1, which may be too old")],
)
def test_it_says_why_a_listed_gpu_is_not_used(monkeypatch, capsys, built_for, visible, said):
    Path("nvidia-smi").write_text("#!/bin/sh\necho Tesla T4, 470.1\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    devices._say_why_no_gpu.cache_clear()
    assert trainkit.pick_device() == torch.device("cpu")
    assert re.search(f"Using the CPU. nvidia-smi lists Tesla T4, but .*{said}", capsys.readouterr().err)
