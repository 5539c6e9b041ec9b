"""How much of the hardware a training step uses, and how much of a run goes to anything else."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median
from typing import Any
from unittest import mock

import torch
from bench import Setting

import trainkit
from trainkit.base.devices import has_fast_bfloat16
from trainkit.config.load import load_config
from trainkit.experiment.build import new_experiment
from trainkit.launch.attempt import Attempt
from trainkit.runs.heartbeat import Heartbeat
from trainkit.tasks.language.text import TextTask
from trainkit.training import loop
from trainkit.training.ranks import Ranks
from trainkit.training.step import Trainer

LAYERS, WIDTH, CONTEXT, BATCH = 6, 384, 256, 8
SIDE = 2048  # of the square matrices that give torch.mm's rate
ROUNDS = 12


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def _trainer(setting: Setting, precision: str) -> Trainer:
    model = {"layers": LAYERS, "width": WIDTH, "heads": 6, "context": CONTEXT}
    train = {"batch": BATCH, "precision": precision}
    config = load_config({"device": "cpu", "data": {"path": setting.text}, "model": model, "train": train})
    attempt = Attempt(new_experiment(config), Ranks(), None, None)
    trainer = Trainer(attempt.experiment.task, attempt.model, attempt.config, attempt.runtime)
    trainer.step(0)
    return trainer


def flops(setting: Setting) -> dict[str, Any]:
    """Whole steps (batch, passes, clipping, AdamW), each between two timings of torch.mm."""
    trainer, matrix = _trainer(setting, "float32"), torch.randn(SIDE, SIDE)
    mixed = _trainer(setting, "bfloat16") if has_fast_bfloat16(torch.device("cpu")) else None
    weights = sum(p.numel() for name, p in trainer.model.named_parameters() if p.ndim == 2 and "embed" not in name)
    step_flops = 6 * BATCH * CONTEXT * (weights + LAYERS * WIDTH * CONTEXT)  # attention counts its causal half only
    rounds = []
    for step in range(1, ROUNDS + 1):
        before, seconds, after = (
            _seconds(torch.mm, matrix, matrix),
            _seconds(trainer.step, step),
            _seconds(torch.mm, matrix, matrix),
        )
        rounds.append(
            (step_flops / seconds, 4 * SIDE**3 / (before + after), seconds / _seconds(mixed.step, step) if mixed else 0)
        )
    return {
        "parameters": sum(p.numel() for p in trainer.model.parameters()),
        "model_gflops": median(model for model, _, _ in rounds) / 1e9,
        "mm_gflops": median(mm for _, mm, _ in rounds) / 1e9,
        "share_of_mm": median(model / mm for model, mm, _ in rounds),
        "bfloat16_times_faster": median(gain for _, _, gain in rounds) if mixed else "this CPU has no bfloat16",
    }


def overhead(setting: Setting) -> dict[str, Any]:
    """A run at the defaults, for one period of saving. Two runs differ by more than 2%, so this times the parts of one.

    Bookkeeping is all of the run's time that is not a step or an evaluation, plus the heartbeat's thread.
    """
    spent = dict.fromkeys(["step", "evaluate", "predict", "lead", "beat"], 0.0)

    def clocked(name: str, real: Callable[..., object]) -> Callable[..., object]:
        def call(*arguments: object, **options: object) -> object:
            start = time.perf_counter()
            try:
                return real(*arguments, **options)
            finally:
                spent[name] += time.perf_counter() - start

        return call

    with ExitStack() as stack:
        for owner, name in zip([Trainer, loop, TextTask, Attempt, Heartbeat], spent, strict=True):
            stack.enter_context(mock.patch.object(owner, name, clocked(name, getattr(owner, name))))
        trainkit.train({"device": "cpu", "data": {"path": setting.text}}, runs=setting.scratch / "runs", stop_at=250)
    bookkeeping = spent["lead"] - spent["step"] - spent["evaluate"] - spent["predict"] + spent["beat"]
    return {
        "run_seconds": spent["lead"],
        "bookkeeping_share": bookkeeping / spent["lead"],
        "predictions_share": spent["predict"] / spent["lead"],
    }
