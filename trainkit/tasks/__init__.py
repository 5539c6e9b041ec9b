"""What is learnt from the data: one file for each task. `config/objectives.py` lists them."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, cast

from trainkit.config.objectives import OBJECTIVES

if TYPE_CHECKING:
    from torch import nn

    from trainkit.base.user_code import Code
    from trainkit.config.schema import Config
    from trainkit.data.io.sources import Sources
    from trainkit.tasks.base import BuildModel, PreparedTask
    from trainkit.tasks.loaded import LoadedModel
    from trainkit.training.task import Task


class TaskModule(Protocol):
    """What a task's file defines."""

    MODEL: "type[LoadedModel]"

    def prepare(self, config: "Config", data: Any, code: "Code | None", build: "BuildModel") -> "PreparedTask":
        """The task for a config's data, which `data.datasets.read_dataset` has read."""

    def without_data(self, config: "Config", code: "Code | None", build: "Callable[[], nn.Module]") -> "Task":
        """The task for callers that supply their own batches: a volunteer, a learner, or `load`."""

    def on_other_data(self, loaded: Any, config: "Config", sources: "Sources") -> "Task | None":
        """A task whose validation set is the files under `path`. None if they hold another task's data."""


def task_module(objective: str) -> TaskModule:
    return cast(TaskModule, importlib.import_module(f"trainkit.tasks.{OBJECTIVES[objective].module}"))
