"""A trained model, loaded from one generation and nothing else."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainkit.base.devices import pick_device
from trainkit.base.errors import InputError
from trainkit.config.load import load_config
from trainkit.config.schema import Config
from trainkit.data.tokenizer import FILE, Tokenizer
from trainkit.launch.resume import require_trained
from trainkit.models.generate import Sampling, generate
from trainkit.runs.folder import RunFolder
from trainkit.runs.generation import WEIGHTS, Generation
from trainkit.runs.locate import PathLike, choose_run
from trainkit.training.language import build_language_model
from trainkit.training.tensors import named_tensors, read_into


@dataclass(frozen=True, repr=False)
class LanguageModel:
    model: nn.Module  # in evaluation mode; tokens (batch, time) in, logits (batch, time, vocabulary) out
    tokenizer: Tokenizer
    config: Config
    run: RunFolder
    info: dict[str, Any]  # the generation's checkpoint.json

    def __repr__(self) -> str:
        return f"<LanguageModel {self.run.id} at step {self.info['step']}>"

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


def choose_trained(run: PathLike | None, runs: PathLike | None) -> RunFolder:
    folder = choose_run(run, runs, lambda run: run.kind == "train" and bool(run.store.line()), "run with a checkpoint")
    require_trained(folder, "Load its weights with trainkit.load_checkpoint.")
    return folder


def load(
    run: PathLike | None = None,
    checkpoint: str | int = "current",
    *,
    device: str = "auto",
    runs: PathLike | None = None,
) -> LanguageModel:
    """A run's model, as `trainkit sample` loads it. `checkpoint` is "current", "best" or a step."""
    folder, target = choose_trained(run, runs), pick_device(device)

    def read(generation: Generation) -> LanguageModel:
        info, tokenizer = generation.info(), Tokenizer.from_file(generation.path / FILE)
        config = load_config(info["config"])
        with torch.random.fork_rng(devices=[]):  # the throwaway initial weights must not move the caller's generator
            model = build_language_model(config.model, tokenizer.vocab_size)
        read_into(named_tensors(model), generation.path / WEIGHTS)
        return LanguageModel(model.to(target).eval(), tokenizer, config, folder, info)

    return folder.store.read(checkpoint, read)
