"""Evaluation: sums over fixed examples, divided once at the end."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from trainkit.base.seeding import derive_seed
from trainkit.config.train import TrainConfig
from trainkit.data.order import Indices
from trainkit.runs.metrics import SOURCE_LOSS
from trainkit.runs.predictions import write_predictions
from trainkit.training.ranks import reshard
from trainkit.training.runtime import Runtime
from trainkit.training.task import Task, placed

REPLIES_AT_ONCE = 64

Sums = dict[str, Any]  # floats, and lists with a value for each example, which are joined and not added


class Interrupted(Exception):
    """A stop was requested in the middle of an evaluation."""


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        reshard(model)
        model.train(was_training)


def eval_subset(task: Task, config: TrainConfig) -> Indices:
    """The evenly spaced validation examples that are scored during training, and that choose the best checkpoint."""
    count = min(task.val_size, config.eval_examples)
    if task.source_mixture:
        return task.source_mixture.val_subset(count)
    return np.arange(count) * task.val_size // count


def eval_remainder(task: Task, config: TrainConfig) -> Indices:
    return np.delete(np.arange(task.val_size), eval_subset(task, config))


def evaluation_order(task: Task, config: TrainConfig) -> Indices:
    """The examples, in the order of the lists that `evaluate_all` returns on one rank."""
    return np.concatenate([eval_subset(task, config), eval_remainder(task, config)])


def evaluation_rows(config: TrainConfig, ranks: int = 1) -> int:
    """In one forward pass. Without gradients, a larger batch fits."""
    return config.micro_batch or 2 * -(-config.batch // ranks)


def evaluate(
    task: Task,
    model: nn.Module,
    examples: Indices,
    config: TrainConfig,
    runtime: Runtime,
    before_batch: Callable[[int], None],
) -> Sums:
    """The task's sums over `examples`, split across the ranks.

    `before_batch` gets the next batch's size. It may raise `Interrupted`, but only on all ranks at once.
    """
    if not task.source_mixture:
        return _evaluate(task, model, examples, config, runtime, before_batch)
    sums: Sums = {}
    sources = task.source_mixture.val_source(examples.tolist())[0]
    for source in np.unique(sources):
        own = _evaluate(task, model, examples[sources == source], config, runtime, before_batch)
        name = task.source_mixture.names[source]
        sums = add_sums(sums, own) | {f"loss/{name}": own["loss"], f"count/{name}": own["count"]}
    return sums


def figures_of(task: Task, sums: Sums) -> dict[str, Any]:
    """The task's metrics, and the loss of each of its sources."""
    names = [name for name in task.source_mixture.names if sums.get(f"count/{name}")] if task.source_mixture else []
    return task.figures(sums) | {SOURCE_LOSS + name: sums[f"loss/{name}"] / sums[f"count/{name}"] for name in names}


def _evaluate(
    task: Task,
    model: nn.Module,
    examples: Indices,
    config: TrainConfig,
    runtime: Runtime,
    before_batch: Callable[[int], None],
) -> Sums:
    ranks = runtime.ranks
    rows = REPLIES_AT_ONCE if task.generates else evaluation_rows(config, ranks.size)
    sums, lists = dict[str, float](), dict[str, list[Any]]()
    ranks.broadcast_buffers(model)
    with evaluating(model):
        for part in ranks.micro_batches(len(examples), rows):
            before_batch(len(part) * ranks.size)
            # A rank with no examples still runs a forward pass, to stay in sync, and discards the result.
            indices = examples[part.start : part.stop] if part else examples[:1]
            runtime.seed_all(derive_seed("validation", int(indices[0])))
            with _precision(task, model, runtime):
                measured = task.measure(model, placed(task, task.val_batch(indices.tolist()), runtime.device))
            for name, value in measured.items():
                if isinstance(value, list):
                    lists.setdefault(name, []).extend(value if part else [])
                else:
                    sums[name] = sums.get(name, 0.0) + (float(value) if part else 0.0)
    totals = ranks.all_sum(torch.tensor(list(sums.values()), dtype=torch.float64))
    joined = functools.reduce(add_sums, ranks.all_gather(lists)) if lists else {}
    return dict(zip(sums, totals.tolist(), strict=True)) | joined


def evaluate_all(
    task: Task, model: nn.Module, config: TrainConfig, runtime: Runtime, before_batch: Callable[[int], None]
) -> Sums:
    """In the same two parts as at a run's last step, so that the metrics match to the last digit."""
    parts = [examples for examples in (eval_subset(task, config), eval_remainder(task, config)) if len(examples)]
    sums = (evaluate(task, model, examples, config, runtime, before_batch) for examples in parts)
    return functools.reduce(add_sums, sums, {})


def store_predictions(task: Task, model: nn.Module, runtime: Runtime, run_dir: Path | None, step: int) -> None:
    """Every rank must call this. Only the rank that has `run_dir` writes."""
    runtime.seed_all(0)
    with evaluating(model), _precision(task, model, runtime):
        outputs = task.predict(model)
    if run_dir and outputs:
        write_predictions(run_dir, step, task.items, outputs)


def _precision(task: Task, model: nn.Module, runtime: Runtime) -> AbstractContextManager[Any]:
    """On a CPU it is float32, unless FSDP gathers the weights in 16 bits."""
    is_mixed = task.tolerates_16_bits and (runtime.device.type != "cpu" or hasattr(model, "reshard"))
    return runtime.autocast() if is_mixed else nullcontext()


def add_sums(first: Sums, second: Sums) -> Sums:
    return first | {name: first[name] + value if name in first else value for name, value in second.items()}
