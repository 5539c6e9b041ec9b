"""A config with its data and code, made into a task that is ready to train."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainkit.config.schema import Config
from trainkit.data.sources import Sources
from trainkit.launch.code import Code
from trainkit.runs.generation import Binding

if TYPE_CHECKING:
    from trainkit.training.journal import Companions
    from trainkit.training.task import Task


@dataclass(frozen=True)
class Inputs:
    """What a config points to."""

    sources: Sources
    code: Code | None
    kept: Path | None = None  # a folder with the tokenizer or the labels that the run already has


@dataclass(frozen=True)
class Experiment:
    config: Config  # with the keys filled in that depend on the data
    inputs: Inputs
    task: "Task"
    binding: Binding
    companions: "Companions"
    facts: dict[str, Any]  # the sizes of the data
    description: str  # the same in words
    parameters: int
    activations: int  # numbers kept for the backward pass, for each example
