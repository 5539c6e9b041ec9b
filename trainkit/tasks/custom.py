"""A user's own subclass of `trainkit.Task`, named in a config as `task: file.py:Name`."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_bytes, sha256_json
from trainkit.base.seeding import preserved_rng_state, seed_all
from trainkit.base.user_code import Code, load_code
from trainkit.config.changes import overridden
from trainkit.config.load import Overrides, load_config
from trainkit.config.schema import Config
from trainkit.data.io.sources import Sources
from trainkit.runs.locate import PathLike, short_path
from trainkit.runs.metrics import checked_metrics
from trainkit.runs.metrics_log import plain
from trainkit.tasks.base import BuildModel, PreparedTask
from trainkit.tasks.loaded import LoadedModel, Prediction
from trainkit.tasks.tensor_spec import TensorSpec
from trainkit.training.task import Batch, LanguageTask, Task

SAMPLED = 64  # examples of each split that are hashed to recognise the data


class CustomModel(LoadedModel):
    def predict(self, source: PathLike, overrides: Overrides = ()) -> list[Prediction]:
        """What the task's `predict_file` returns. The override `task=FILE:NAME` takes that method from other code."""
        named = overridden(overrides, {})
        if others := named.keys() - {"task"}:
            raise InputError(f"{min(others)} has no effect here, because a task of your own reads its own files.")
        if not (path := Path(source).expanduser()).exists():
            raise InputError(f"There is nothing at {path}.")
        task = self.task
        config = load_config(self.config.to_dict(), overrides)
        if named and config.task:
            with preserved_rng_state():
                task = _whole_task(load_code(config.task), config)
        if type(task).predict_file is Task.predict_file:
            raise InputError(
                f"The task of {self.name} defines no predict_file(self, model, path). Add that method to your file. "
                "A run keeps the code that it started with, so also name the new code: "
                f"task={short_path(config.task or '')}. Use `trainkit.load` to call the model from Python."
            )
        with torch.no_grad():
            found = plain(task.predict_file(self.model, path))
        if not isinstance(found, list):
            raise InputError("The task's `predict_file` should return a list, with one prediction for each input.")
        records = (value if isinstance(value, dict) else {"prediction": value} for value in found)
        return [{"input": number, **record} for number, record in enumerate(records, start=1)]

    def task_on_own_data(self, config: Config, data: None) -> Task:
        return self.task

    def batch_spec(self) -> list[TensorSpec]:
        """From the task's own examples. A size that differs between them may be anything."""
        examples = [self.task.val_batch([int(index)]) for index in np.linspace(0, self.task.val_size - 1, 16)]
        specs = []
        for number, tensors in enumerate(zip(*examples, strict=True)):
            seen = zip(*(tensor.shape[1:] for tensor in tensors), strict=True)
            shape = tuple(range(sizes[0], sizes[0] + 1) if len(set(sizes)) == 1 else range(1, 2**31) for sizes in seen)
            name = "targets" if number and number == len(examples[0]) - 1 else "inputs"
            specs.append(TensorSpec(name, tensors[0].dtype, shape))
        return specs


def prepare(config: Config, data: None, code: Mapping[str, Code], build: BuildModel) -> PreparedTask:
    own = code[str(config.task)]
    return replace(prepared(_whole_task(own, config)), model_sha256=sha256_json([own.identity, config.args]))


def prepared(task: Task) -> PreparedTask:
    _check_batch(task.train_batch([0, task.train_size - 1], [0, 0]), "train_batch")
    _check_batch(task.val_batch([0, task.val_size - 1]), "val_batch")
    return PreparedTask(
        task,
        data_sample_sha256(task),
        {"train_examples": task.train_size, "val_examples": task.val_size},
        f"{task.train_size:,} training and {task.val_size:,} validation examples",
        sha256_bytes(b""),
    )


def without_data(config: Config, code: Code | None, build: Callable[[], nn.Module]) -> Task:
    """A user's task always loads its data, so this constructs the whole task."""
    assert code
    return _whole_task(code, config)


def on_other_data(loaded: CustomModel, config: Config, sources: Sources) -> Task:
    raise InputError(
        f"{loaded.name} has a task of your own, which brings its own data. Only its validation set can be scored."
    )


def _whole_task(code: Code, config: Config) -> Task:
    if isinstance(code.target, type) and issubclass(code.target, LanguageTask):
        raise InputError(f"{code.spec} is a LanguageTask, which needs a model.pretrained. Name one.")
    return construct(code, config.args, {})


def construct(code: Code, arguments: Mapping[str, Any] | None, offered: Mapping[str, Any]) -> Task:
    if missing := sorted(getattr(code.target, "__abstractmethods__", ())):
        advice = " To train a model.pretrained, subclass trainkit.LanguageTask." if "build_model" in missing else ""
        raise InputError(f"{code.spec} does not define {', '.join(missing)}.{advice}")
    seed_all(0)  # not the run's seed: synthetic data is then the same for every seed, so runs can be compared
    task = code.call(arguments, offered, "args")
    if not isinstance(task, Task):
        raise InputError(f"{code.spec} should be a subclass of trainkit.Task, but returned a {type(task).__name__}.")
    for name in ("train_size", "val_size"):
        if not isinstance(size := getattr(task, name, None), int) or size < 1:
            raise InputError(f"{code.spec} should set self.{name} to its number of examples, but it is {size!r}.")
    checked_metrics(task.declared_metrics, f"The declared_metrics of {code.spec}")
    return task


def data_sample_sha256(task: Task) -> str:
    """A hash of examples from all over both splits, in bfloat16, so another machine's rounding seldom changes it."""
    train, val = (
        np.unique(np.linspace(0, size - 1, SAMPLED).astype(int)).tolist() for size in (task.train_size, task.val_size)
    )
    seed_all(0)
    digest = hashlib.sha256(f"{task.train_size}/{task.val_size}".encode())
    for part in (*task.train_batch(train, [0] * len(train)), *task.val_batch(val)):
        digest.update((part.bfloat16().float() if part.is_floating_point() else part).detach().cpu().numpy().tobytes())
    return digest.hexdigest()


def _check_batch(batch: Batch, method: str) -> None:
    if (
        not isinstance(batch, tuple | list)
        or not batch
        or any(not isinstance(part, Tensor) or part.shape[:1] != (2,) for part in batch)
    ):
        raise InputError(f"The task's `{method}` should return a tuple of tensors, each with one row for each index.")


MODEL = CustomModel
