"""A trained model, loaded from one generation."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from trainkit.base.devices import pick_device
from trainkit.base.errors import InputError
from trainkit.config.load import Overrides, absolute, load_config
from trainkit.config.schema import Config, filled
from trainkit.data import tokenizer as tokenizers
from trainkit.data.sources import gather
from trainkit.launch.code import code_of
from trainkit.launch.reopen import config_for_other_data, open_trained
from trainkit.launch.trial import model_builder, own_task
from trainkit.models.generate import Sampling, generate
from trainkit.runs.folder import RunFolder
from trainkit.runs.generation import WEIGHTS, Generation
from trainkit.runs.locate import PathLike
from trainkit.training.task import Task
from trainkit.training.tensors import named_tensors, read_into

if TYPE_CHECKING:
    from trainkit.data.labelled import Codebook


@dataclass(frozen=True, repr=False)
class Trained:
    model: nn.Module  # in evaluation mode
    config: Config
    run: RunFolder
    info: dict[str, Any]  # the generation's checkpoint.json

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.run.id} at step {self.info['step']}>"


@dataclass(frozen=True, repr=False)
class LanguageModel(Trained):
    tokenizer: tokenizers.Tokenizer

    def sample(
        self,
        prompt: str = "",
        tokens: int = 400,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> str:
        """The continuation of `prompt`: `tokens` tokens, or fewer if the model ends its document."""
        return "".join(self.stream(prompt, tokens, Sampling(temperature, top_k, top_p, seed)))

    def stream(self, prompt: str, tokens: int, sampling: Sampling) -> Iterator[str]:
        """The continuation in pieces. Bad input is refused by this call, and not at the first piece."""
        if tokens < 0:
            raise InputError(f"The number of tokens should be 0 or more, not {tokens}.")
        ids = self.tokenizer.encode(prompt) or [self.info["start_token"]]
        return self.tokenizer.decode_stream(ids, self._draw(ids, tokens, sampling))

    def _draw(self, ids: list[int], count: int, sampling: Sampling) -> Iterator[int]:
        end = self.tokenizer.end_of_text
        prompts = torch.tensor([ids], device=next(self.model.parameters()).device)
        never = None if self.info["has_documents"] else end
        for column in generate(self.model, prompts, count, self.config.model.context, sampling, never):
            if (token := int(column)) == end:
                return
            yield token


@dataclass(frozen=True, repr=False)
class Classifier(Trained):
    codebook: "Codebook"

    @property
    def labels(self) -> list[str]:
        return self.codebook.labels

    def predict(self, source: PathLike, overrides: Overrides = ()) -> list[dict[str, Any]]:
        """For each row or picture in a file, folder or glob: its `input`, `label`, `confidence` and `probabilities`."""
        from trainkit.data.labelled import read_examples
        from trainkit.training.classify import probabilities

        config = config_for_other_data(self.run, overrides)
        examples = read_examples(
            config.data, gather(absolute(str(source), Path.cwd()), "path"), None, self.codebook, None
        )
        rows = probabilities(self.model, examples, np.arange(len(examples)), config.train.rows_at_once)
        return [
            {
                "input": name,
                "label": self.labels[row.index(max(row))],
                "confidence": max(row),
                "probabilities": dict(zip(self.labels, row, strict=True)),
            }
            for name, row in zip(examples.names, rows.tolist(), strict=True)
        ]


@dataclass(frozen=True, repr=False)
class OwnTaskModel(Trained):
    task: Task


def load(
    run: PathLike | None = None,
    checkpoint: str | int = "current",
    *,
    device: str = "auto",
    runs: PathLike | None = None,
    trust_code: bool = False,
) -> Any:
    """A run's model: one with `sample` for text, with `predict` for labelled data, or with `task` for your own.

    `checkpoint` is "current", "best" or a step.
    """
    folder, target = open_trained(run, runs, trust_code), pick_device(device)
    with torch.random.fork_rng(devices=[]):  # the throwaway initial weights must not move the caller's generator
        return folder.store.read(checkpoint, lambda generation: _read(folder, generation, target))


def _read(run: RunFolder, generation: Generation, device: torch.device) -> Trained:
    info = generation.info()
    config = load_config(info["config"])
    code = code_of(run, config.code)
    task = own_task(filled(code), config.args) if config.task else None
    model = task.build_model() if task else model_builder(config.model, info["shapes"], code)()
    read_into(named_tensors(model), generation.path / WEIGHTS)
    common = (model.to(device).eval(), config, run, info)
    if task:
        return OwnTaskModel(*common, task)
    if config.is_language:
        return LanguageModel(*common, tokenizers.Tokenizer.from_file(generation.path / tokenizers.FILE))
    from trainkit.data import labelled

    return Classifier(*common, labelled.Codebook.from_file(generation.path / labelled.FILE))
