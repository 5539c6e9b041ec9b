"""The kinds of task. Each has one file here, which answers all that depends on it. This list needs no torch."""

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainkit.config.schema import CUSTOM

if TYPE_CHECKING:
    from trainkit.tasks.kind import TaskKind


@dataclass(frozen=True)
class Entry:
    module: str  # in this package. Its `KIND` is the `TaskKind`.
    noun: str  # for its trained model. A model of one kind can be fine-tuned or scored as any with the same noun.
    commands: tuple[str, ...]  # those that apply, beside the ones that apply to every run. The first is the usual one.
    optional_commands: tuple[str, ...] = ()  # they apply only if the task defines a method for them
    has_reference_model: bool = False  # its loss needs the pretrained weights too


KINDS = {
    "preference": Entry("preference", "language model", ("sample", "chat", "serve model"), has_reference_model=True),
    "chat": Entry("chat", "language model", ("sample", "chat", "serve model")),
    "next_token": Entry("text", "language model", ("sample", "chat", "serve model")),
    "classification": Entry("classify", "classifier", ("predict", "serve model", "learn", "serve review")),
    "regression": Entry("regress", "regressor", ("predict", "serve model", "learn")),
    "transcription": Entry("transcribe", "speech recogniser", ("predict", "serve model")),
    CUSTOM: Entry("custom", "task of your own", ("eval",), ("predict",)),
}


def task_kind(name: str) -> "TaskKind[Any]":
    kind: TaskKind[Any] = importlib.import_module(f"trainkit.tasks.{KINDS[name].module}").KIND
    return kind
