"""Evaluating a chat model by what it says: greedy replies to held-out prompts, and their scores."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainkit.base.hashing import sha256_bytes
from trainkit.base.user_code import Code
from trainkit.config.schema import Config
from trainkit.data.chat.dataset import ChatData
from trainkit.data.chat.prompts import Prompt, reply_limit
from trainkit.data.order import Indices
from trainkit.inference.generate import Generator
from trainkit.inference.reply import Reply, Settings
from trainkit.inference.sampling import Sampling
from trainkit.runs.metrics import LOSS, PERPLEXITY, Metric
from trainkit.tasks.language.conversations import ITEMS, ConversationTask
from trainkit.tasks.language.model import token_metrics
from trainkit.tasks.language.reply_scores import Generated, Scorer, suitable_scores
from trainkit.training.evaluate import eval_remainder, eval_subset, evaluation_rows
from trainkit.training.task import NO_TARGET, Batch


class _Measured(NamedTuple):
    outputs: NDArray[np.float64]  # its summed loss, its targets, and then its scores, which are NaN without a reply
    reply: Generated | None


class ReplyTask(ConversationTask):
    """What it has measured is kept until the weights change, since the end of a run asks for it three times."""

    generates = True
    keeps_outputs = True

    def __init__(
        self, config: Config, data: ChatData, build: Callable[[], nn.Module], functions: Sequence[Code]
    ) -> None:
        super().__init__(config, data, build)
        self.prompts = self._held_out_prompts()
        self.max_tokens = config.train.max_reply_tokens or reply_limit(self._longest_reference())
        self.scorer = Scorer(self.built_in_scores(), functions)
        for prompt in self.prompts.values():
            self.scorer.check(prompt)
        self._generator: Generator | None = None
        self._measured: dict[int, _Measured] = {}
        self._weights: object = None

    @property
    def declared_metrics(self) -> Sequence[Metric]:  # type: ignore[override]
        return [LOSS, PERPLEXITY, *self.scorer.metrics()]

    def built_in_scores(self) -> list[str]:
        return suitable_scores([prompt.reference for prompt in self.prompts.values()])

    def val_batch(self, indices: Sequence[int]) -> Batch:
        return *super().val_batch(indices), torch.tensor(indices)

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
        if self._generator:  # training needs its memory
            self._generator.release()
        return super().loss(model, batch)

    def measure(self, model: nn.Module, batch: Batch) -> Mapping[str, Any]:
        indices = batch[-1].tolist()
        measured = self.measured(model, indices)
        loss, count = np.sum([example.outputs[:2] for example in measured], 0).tolist()
        return {
            "loss": loss,
            "count": count,
            "outputs": [example.outputs for example in measured],
            "replies": [example.reply for example in measured],
            "examples": indices,
        }

    def figures(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        return self.figures_of(np.array(sums["outputs"]))

    def figures_of_part(self, sums: Mapping[str, Any]) -> Callable[[Indices], dict[str, Any]]:
        outputs = np.array(sums["outputs"])
        return lambda positions: self.figures_of(outputs[positions])

    def figures_of(self, outputs: NDArray[np.float64]) -> dict[str, Any]:
        loss, count = outputs[:, :2].sum(0).tolist()
        return token_metrics({"loss": loss, "count": count}) | self.mean_scores(outputs)

    def mean_scores(self, outputs: NDArray[np.float64]) -> dict[str, Any]:
        scores = outputs[:, 2:]
        is_scored = ~np.isnan(scores)
        means = {
            f"val_{name}": float(values[is_own].mean()) if is_own.any() else None
            for name, values, is_own in zip(self.scorer.names, scores.T, is_scored.T, strict=True)
        }
        return means | {"val_replies": int(is_scored.any(1).sum())} if means else {}

    def items(self) -> list[dict[str, Any]]:
        if not self.prompts:
            return super().items()
        return [
            {"prompt": self.tokenizer.decode(self.prompt_ids(index)), "reference": self.prompts[index].reference}
            for index in self.shown
        ]

    def predict(self, model: nn.Module) -> list[Any]:
        if not self.prompts:
            return super().predict(model)
        return [example.reply and example.reply.text for example in self.measured(model, self.shown)]

    def answers(self, sums: Mapping[str, Any]) -> dict[str, str]:
        replies = zip(sums["examples"], sums["replies"], strict=True)
        return {
            sha256_bytes(self.prompts[index].text.encode()): reply.text.strip() for index, reply in replies if reply
        }

    def worst_replies(self, sums: Mapping[str, Any], are_wrong: bool) -> list[dict[str, Any]]:
        """The worst first. A reply is wrong if its first score is below 1, or below another's."""
        found = []
        for index, outputs, reply in zip(sums["examples"], sums["outputs"], sums["replies"], strict=True):
            if reply and (scores := self.scores_in(outputs)):
                prompt = self.prompts[index]
                texts = {"prompt": prompt.text, "true": prompt.reference or "", "text": reply.text.strip()}
                found.append({"input": prompt.place, **texts, "scores": scores})
        ranked = sorted(found, key=lambda mistake: list(mistake["scores"].values()))
        firsts = [next(iter(mistake["scores"].values())) for mistake in ranked]
        wrong = sum(first < max(1.0, firsts[-1]) for first in firsts)
        return ranked[:wrong] if are_wrong else ranked[wrong:]

    def scores_in(self, outputs: NDArray[np.float64]) -> dict[str, float]:
        pairs = zip(self.scorer.names, outputs[2:].tolist(), strict=True)
        return {name: value for name, value in pairs if not math.isnan(value)}

    @cached_property
    def shown(self) -> list[int]:
        """The examples on the dashboard."""
        in_subset = np.intersect1d(list(self.prompts), eval_subset(self, self.config.train))
        return list(spaced(in_subset, ITEMS).tolist())

    def measured(self, model: nn.Module, indices: list[int]) -> list[_Measured]:
        weights = [parameter.sum() for parameter in model.parameters() if parameter.requires_grad]
        if (now := (id(model), torch.stack(weights).tolist() if weights else None)) != self._weights:
            self._measured = {}
            self._weights = now
        missing = [index for index in indices if index not in self._measured]
        losses = self.losses(model, missing)
        asked = [index for index in missing if index in self.prompts]
        generated = self.complete(model, list(map(self.prompt_ids, asked))) if asked else []
        replies = dict(zip(asked, map(self.generated, generated), strict=True))
        for index, loss in zip(missing, losses, strict=True):
            reply = replies.get(index)
            scores = self.scorer.scores(self.prompts[index], reply) if reply else {}
            outputs = np.array([*loss, *(scores.get(name, math.nan) for name in self.scorer.names)])
            self._measured[index] = _Measured(outputs, reply)
        return [self._measured[index] for index in indices]

    def losses(self, model: nn.Module, indices: list[int]) -> list[tuple[float, float]]:
        """Each example's summed loss, and its count of targets."""
        found: list[tuple[float, float]] = []
        rows = evaluation_rows(self.config.train)
        for start in range(0, len(indices), rows):
            inputs, targets = self.batch_of(self.val, indices[start : start + rows])
            counts = (targets != NO_TARGET).sum(1).tolist()
            found += zip(self.sequence_losses(model, inputs, targets).tolist(), counts, strict=True)
        return found

    def complete(self, model: nn.Module, prompts: list[list[int]], seeds: list[int] | None = None) -> list[Reply]:
        """Greedy replies; or, with a seed for each, samples from the model's own distribution."""
        if not self._generator or self._generator.model is not model:
            self._generator = Generator(model, is_exact=self.config.objective == "reward")
        sampling = Sampling(1.0 if seeds else 0.0)
        stops, never = self.prompting.stop_tokens, self.prompting.never
        settings = Settings(self.max_tokens, sampling, stops, never, slides=False, logprobs=0 if seeds else None)
        return self._generator.complete(prompts, settings, self.config.model.longest, seeds)

    def generated(self, reply: Reply) -> Generated:
        return Generated(self.text_of(reply.tokens), reply.finish_reason == "stop")

    def prompt_ids(self, index: int) -> list[int]:
        ids, is_target = self.val.example(index)
        return list(ids[: last_reply_start(is_target)].tolist())

    def _held_out_prompts(self) -> dict[int, Prompt]:
        """By validation example. The evaluation subset comes first."""
        train = self.config.train
        is_last = np.diff(self.val.rows[:, 3], append=-1) != 0  # of its record's examples
        chosen: list[int] = []
        for examples in (eval_subset(self, train), eval_remainder(self, train)):
            if (wanted := (train.eval_replies or 0) - len(chosen)) > 0:
                whole = [index for index in examples[is_last[examples]].tolist() if self.is_whole(index)]
                chosen += spaced(np.array(whole, int), wanted).tolist()
        return self.read_prompts(chosen)

    def _longest_reference(self) -> int:
        references = (prompt.reference for prompt in self.prompts.values() if prompt.reference)
        return max((len(self.tokenizer.backend.encode(text)) for text in references), default=0)

    def is_whole(self, index: int) -> bool:
        """Whether it ends with all of a reply, and was not cut at the context."""
        ids, is_target = self.val.example(index)
        return bool(is_target[-1]) and ids[-1] in self.prompting.stop_tokens

    def read_prompts(self, indices: list[int]) -> dict[int, Prompt]:
        """Each reference is as the template writes it, with any tool calls."""
        prompts = self.val.prompts(indices, Prompt.of_last_trained_reply)
        for index, prompt in prompts.items():
            ids, is_target = self.val.example(index)
            reference = self.text_of(ids[last_reply_start(is_target) :].tolist())
            prompts[index] = replace(prompt, reference=reference.strip())
        return prompts


def last_reply_start(is_target: NDArray[np.bool_]) -> int:
    return len(is_target) - sum(1 for _ in itertools.takewhile(bool, is_target[::-1]))


def spaced(values: Indices, count: int) -> Indices:
    count = min(count, len(values))
    return values[np.arange(count) * len(values) // max(1, count)]
