"""A trained model, ready to use: what `trainkit.load` returns. Each kind of task has a subclass."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import nn

from trainkit.base.errors import InputError
from trainkit.base.units import with_article
from trainkit.base.user_code import Code, load_code
from trainkit.config.load import Overrides
from trainkit.config.objectives import OBJECTIVES
from trainkit.config.schema import Config
from trainkit.data.order import Indices
from trainkit.data.transformers_files import TransformersFiles
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import PathLike
from trainkit.tasks import task_module
from trainkit.tasks.tensor_spec import TensorSpec
from trainkit.training.task import Task

Prediction = dict[str, Any]


def worst_first(badness: ArrayLike, is_wanted: ArrayLike, count: int) -> Indices:
    """The positions of up to `count` of the wanted examples."""
    wanted = np.flatnonzero(is_wanted)
    return wanted[np.argsort(-np.asarray(badness)[wanted], kind="stable")][:count]


def _as_named(config: Config, spec: str) -> Code:
    return load_code(spec)


@dataclass(frozen=True, repr=False)
class LoadedModel:
    model: nn.Module  # in evaluation mode
    config: Config
    name: str
    run: RunFolder | None  # None for a model from the Hub or an exported folder
    info: dict[str, Any]  # the checkpoint's checkpoint.json
    assets: dict[str, bytes]  # its tokenizer or its labels, by file name
    task: Task  # a built-in one has its loss, and no data
    build_base: Callable[[], nn.Module] | None = None  # builds the pretrained model that its run started from
    own_code: Callable[[Config, str], Code] = _as_named  # what a config names, from the run's copy if it has one

    lists_mistakes: ClassVar[bool] = False
    next_command: ClassVar[tuple[str, ...]] = ("eval",)  # suggested at the end of a run

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} at step {self.info['step']}>"

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @cached_property
    def pretrained(self) -> TransformersFiles:
        """Only for a model that transformers builds."""
        files = TransformersFiles.from_assets(self.assets)
        assert files
        return files

    @classmethod
    def stored_example(cls, run: RunFolder, step: int) -> str | None:
        """A sample of its text that the run has stored, which saves loading the model to print one."""
        return None

    def origin(self) -> dict[str, Any]:
        """The fields of a command's JSON output that say where the model is from."""
        if self.run:
            return {
                "run_id": self.run.id,
                "run_dir": str(self.run.path),
                "state": self.run.state,
                **{key: self.info[key] for key in ("step", "weights_sha256")},
            }
        outside = {"model": self.name, "revision": self.config.model.revision}
        return {"run_id": None, "run_dir": None, "state": None, "step": self.info["step"], **outside}

    def task_on_own_data(self, config: Config, data: Any) -> Task:
        """Its task with the data of its run."""
        return task_module(config.task_kind).prepare(config, data, {}, lambda _: self.model).task

    def scores(self, config: Config) -> list[Code]:
        """The user's functions that score replies."""
        return [self.own_code(config, spec) for spec in config.scores]

    def details(self, task: Any, sums: Mapping[str, Any]) -> dict[str, Any]:
        """What `eval` shows beside the metrics."""
        return {}

    def worst_examples(
        self, task: Any, sums: Mapping[str, Any], order: Indices, count: int, are_wrong: bool
    ) -> list[dict[str, Any]]:
        """The worst of its wrong answers, or the least sure of its right ones.

        Each has its place as `input`, and `true`. `order` is that of the lists in `sums`.
        """
        return []

    def against_truth(self, sums: Mapping[str, Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]] | None:
        """The predicted values and the true ones, if they are quantities."""
        return None

    def with_threshold(self, threshold: Any) -> Self:
        raise InputError(f"A threshold is for a model with two classes or with tags, and {self.name} is neither.")

    def batch_spec(self) -> list[TensorSpec]:
        """The tensors of a training batch."""
        noun = OBJECTIVES[self.config.task_kind].noun
        raise InputError(f"{self.name} is {with_article(noun)}, which a Learner does not take.")

    def encode_targets(self, given: Any) -> Any:
        """Convert the targets passed to `Learner.train` into the form that the loss takes."""
        return given

    def decode_output(self, output: Any) -> Any:
        """The model's output as `Learner.infer` returns it."""
        return output

    def predict_in_parts(self, source: PathLike, overrides: Overrides = ()) -> Iterator[list[Prediction]]:
        """For a model that predicts: what its `predict` returns for a file, a part at a time."""
        yield cast(Any, self).predict(source, overrides)

    def subtitles(self, source: PathLike, form: str = "srt", overrides: Overrides = ()) -> str:
        raise InputError(f"Subtitles need a speech recogniser, and {self.name} is none. Leave out --{form}.")

    def vectors_in_parts(self, source: Any, overrides: Overrides, input_type: str | None) -> Iterator[list[Prediction]]:
        raise InputError(f"--npy and --as need an embedding model, and {self.name} is none. Leave them out.")

    def search_in_parts(self, source: Any, corpus: Any, top: int, overrides: Overrides) -> Iterator[list[Prediction]]:
        raise InputError(f"--corpus needs an embedding model, and {self.name} is none. Leave it out.")

    def as_rows(self, prediction: Prediction, for_csv: bool) -> list[dict[str, Any]]:
        """The rows in which `trainkit predict` prints a prediction."""
        return [prediction]
