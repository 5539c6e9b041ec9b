"""What is learnt from the data: one file for each task. `config/objectives.py` lists them."""

import importlib
from collections.abc import Callable, Mapping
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

    def prepare(self, config: "Config", data: Any, code: "Mapping[str, Code]", build: "BuildModel") -> "PreparedTask":
        """`data` is from `data.datasets.read_dataset`. `code` has the user's own, by its name in the config."""

    def without_data(self, config: "Config", code: "Code | None", build: "Callable[[], nn.Module]") -> "Task":
        """The task for callers that supply their own batches: a volunteer, a learner, or `load`."""

    def on_other_data(self, loaded: Any, config: "Config", sources: "Sources") -> "Task | None":
        """A task whose validation set is the files under `path`. None if they hold another task's data."""


def task_module(objective: str) -> TaskModule:
    return cast(TaskModule, importlib.import_module(f"trainkit.tasks.{OBJECTIVES[objective].module}"))
