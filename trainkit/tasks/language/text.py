"""Language modelling: predict each token of a window from those before it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.base import units
from trainkit.base.errors import InputError
from trainkit.base.user_code import Code
from trainkit.config.schema import Config
from trainkit.data import order
from trainkit.data.io.sources import Sources
from trainkit.data.mixture import Mixture
from trainkit.data.splits import content_hashes
from trainkit.data.text.bins import PADDING, Windows
from trainkit.data.text.corpus import Corpus, Split, TextData, prepare_other
from trainkit.inference.generate import generate
from trainkit.inference.reply import Settings
from trainkit.inference.sampling import Sampling
from trainkit.models.families import family_of
from trainkit.runs.metrics import ACCURACY, BITS_PER_BYTE, LOSS, PERPLEXITY, Metric
from trainkit.tasks.base import BuildModel, PreparedTask, Records, ShardFormat
from trainkit.tasks.language.model import (
    LanguageModel,
    language_shapes,
    loss_ceiling,
    prepared_language_task,
    token_metrics,
)
from trainkit.tasks.language.token_loss import TokenTask, token_task_without_data
from trainkit.training.task import NO_TARGET, Batch, Task, measure_with_accuracy

ITEMS = 36  # the dashboard shows 12 of them
CONTINUATION = 48  # tokens, at most


class TextTask(TokenTask):
    declared_metrics: Sequence[Metric] = (LOSS, PERPLEXITY, BITS_PER_BYTE)

    def __init__(
        self, config: Config, corpus: Corpus, build: Callable[[], nn.Module], prefix: Sequence[int] = ()
    ) -> None:
        super().__init__(config, build)
        self.corpus = corpus
        self._prefix = torch.tensor(prefix, dtype=torch.int64)
        self.context = self.tokens_per_example = config.model.context
        self.train_size = (len(corpus.train.tokens) - 1) // self.context
        self.val_size = math.ceil((len(corpus.val.tokens) - 1) / self.context)  # the last window may be short
        self.loss_ceiling = loss_ceiling(corpus.tokenizer)
        self._span = np.arange(self.context + 1)

    def train_batch(self, indices: Sequence[int], epochs: Sequence[int]) -> Batch:
        tokens = self.corpus.train.tokens
        starts = order.window_starts(indices, epochs, len(tokens), self.context, self.config.seed)
        rows = torch.from_numpy(tokens.take(starts[:, None] + self._span))
        return self._with_prefix(rows[:, :-1], rows[:, 1:])

    def val_batch(self, indices: Sequence[int]) -> Batch:
        """Windows that do not overlap. Over all of them, every token but the first is a target exactly once."""
        tokens = self.corpus.val.tokens
        positions = np.asarray(indices)[:, None] * self.context + self._span
        rows = tokens.take(np.minimum(positions, len(tokens) - 1))
        targets = np.where(positions < len(tokens), rows, NO_TARGET)
        return self._with_prefix(torch.from_numpy(rows[:, :-1]), torch.from_numpy(targets[:, 1:]))

    def records(self) -> Records:
        tokens = self.corpus.train.tokens
        end_of_text = self.corpus.tokenizer.end_of_text
        windows = Windows.of(tokens, self.context + 1, self._shortest_window(), end_of_text)
        hashes = content_hashes(windows.take(np.array([index])).tobytes().hex() for index in range(len(windows)))
        unit = f"{self.context + 1}-token window"
        return Records(unit, hashes, lambda indices, _: self._window_batch(torch.from_numpy(windows.take(indices))))

    def shard_format(self) -> ShardFormat:
        if len(self._prefix):  # a volunteer would not put it into the windows that it cuts
            return ShardFormat(is_contiguous=True)
        return ShardFormat("tokens", is_contiguous=True, tokens=self.corpus.train.tokens)

    def _shortest_window(self) -> int:
        """That has a target."""
        return max(1, len(self._prefix)) + 1

    def _window_batch(self, rows: Tensor) -> Batch:
        targets = rows[:, 1:].where(rows[:, 1:] != PADDING, NO_TARGET)
        return self._with_prefix(rows[:, :-1].clamp_min(0), targets)

    def _with_prefix(self, inputs: Tensor, targets: Tensor) -> Batch:
        """A model that expects BOS gets it in place of a window's first token, which is not a target."""
        if count := len(self._prefix):
            inputs = inputs.clone()
            targets = targets.clone()
            inputs[:, :count] = self._prefix
            targets[:, : count - 1] = NO_TARGET
        return inputs, targets

    def figures(self, sums: Mapping[str, float]) -> dict[str, float]:
        return token_metrics(sums) | _bits_per_byte(sums, [self.corpus.val])

    def val_groups(self) -> tuple[range, str]:
        return range(self.val_size), "passages"

    def items(self) -> list[dict[str, Any]]:
        decode = self.corpus.tokenizer.decode
        pairs = zip(*(part.tolist() for part in self._prompts()), strict=True)
        return [{"prompt": decode(prompt), "reference": decode(reference)} for prompt, reference in pairs]

    def predict(self, model: nn.Module) -> list[Any]:
        prompts, references = self._prompts()
        tokenizer = self.corpus.tokenizer
        never = [] if self.corpus.train.has_breaks or tokenizer.end_of_text is None else [tokenizer.end_of_text]
        settings = Settings(references.shape[1], Sampling(), suppressed=never)
        return list(map(tokenizer.decode, generate(model, prompts.tolist(), settings, self.context)))

    def _prompts(self) -> tuple[Tensor, Tensor]:
        """Passages spread over the validation text, each cut into a prompt and what follows it."""
        tokens = self.corpus.val.tokens
        prompt, length = self._passage_lengths()
        count = math.ceil(ITEMS / max(1, len(self.config.data.sources)))
        starts = np.unique(np.linspace(0, len(tokens) - length, count).astype(np.int64))
        rows = torch.from_numpy(tokens.take(starts[:, None] + np.arange(length)))
        rows[:, : len(self._prefix)] = self._prefix
        return rows[:, :prompt], rows[:, prompt:]

    def _passage_lengths(self) -> tuple[int, int]:
        """The lengths of a prompt, and of the prompt with what follows."""
        prompt = min(max(1, self.context // 4), 32)
        return prompt, min(self.context + 1, prompt + CONTINUATION)


class LastTokenTask(TextTask):
    """For an MLP: an example is a window, and its one target is the token after it."""

    declared_metrics = (*TextTask.declared_metrics, ACCURACY)
    has_plain_cross_entropy = True

    def __init__(self, config: Config, corpus: Corpus, build: Callable[[], nn.Module], vocab_size: int) -> None:
        super().__init__(config, corpus, build)
        self.vocab_size = vocab_size
        self.tokens_per_example = 1
        self.moves_batches = False
        self.train_size, self.val_size = (len(split.tokens) - self.context for split in (corpus.train, corpus.val))

    def train_batch(self, indices: Sequence[int], epochs: Sequence[int]) -> Batch:
        return self._examples(self.corpus.train, indices)

    def val_batch(self, indices: Sequence[int]) -> Batch:
        return self._examples(self.corpus.val, indices)

    def measure(self, model: nn.Module, batch: Batch) -> Mapping[str, Tensor | float]:
        return measure_with_accuracy(model(batch[0]), batch[1])

    def figures(self, sums: Mapping[str, float]) -> dict[str, float]:
        return super().figures(sums) | {"val_acc": sums["acc"] / sums["count"]}

    def shard_format(self) -> ShardFormat:
        is_char = self.config.data.tokenizer == "char"
        characters = [self.corpus.tokenizer.decode([token]) for token in range(self.vocab_size)] if is_char else []
        return ShardFormat(
            "onehot" if self.vocab_size <= 256 else "rows",
            is_contiguous=True,
            header={"vocab": self.vocab_size},
            job={"chars": "".join(characters) if set(map(len, characters)) == {1} else None},
        )

    def _examples(self, split: Split, indices: Sequence[int]) -> Batch:
        return self._window_batch(torch.from_numpy(split.tokens.take(np.asarray(indices)[:, None] + self._span)))

    def _shortest_window(self) -> int:
        return self.context + 1

    def _window_batch(self, rows: Tensor) -> Batch:
        return rows[:, :-1], rows[:, -1].where(rows[:, -1] < self.vocab_size, NO_TARGET)

    def _passage_lengths(self) -> tuple[int, int]:
        return self.context, min(len(self.corpus.val.tokens), self.context + CONTINUATION)


class MixedTextTask(TokenTask):
    """Several sources, with a task for each. No window spans two of them."""

    source_mixture: Mixture

    def __init__(self, config: Config, parts: Mapping[str, TextTask]) -> None:
        self._parts = list(parts.values())
        self._first = self._parts[0]
        super().__init__(config, self._first.build_model)
        for name in ("declared_metrics", "tokens_per_example", "loss_ceiling", "moves_batches"):
            setattr(self, name, getattr(self._first, name))
        train_sizes, val_sizes = [part.train_size for part in self._parts], [part.val_size for part in self._parts]
        self.source_mixture = Mixture(list(parts), train_sizes, val_sizes, config.data.weights)
        self.train_size, self.val_size = sum(train_sizes), sum(val_sizes)

    def train_batch(self, indices: Sequence[int], epochs: Sequence[int]) -> Batch:
        sources, own = self.source_mixture.train_source(indices)
        of_each = np.array(epochs)
        return self._joined(sources, lambda part, rows: part.train_batch(own[rows].tolist(), of_each[rows].tolist()))

    def val_batch(self, indices: Sequence[int]) -> Batch:
        sources, own = self.source_mixture.val_source(indices)
        return self._joined(sources, lambda part, rows: part.val_batch(own[rows].tolist()))

    def _joined(self, sources: order.Indices, batch_of: Callable[[TextTask, Any], Batch]) -> Batch:
        batches = [batch_of(self._parts[source], sources == source) for source in np.unique(sources)]
        return tuple(map(torch.cat, zip(*batches, strict=True)))

    def measure(self, model: nn.Module, batch: Batch) -> Mapping[str, Any]:
        return self._first.measure(model, batch)

    def figures(self, sums: Mapping[str, float]) -> dict[str, float]:
        return self._first.figures(sums) | _bits_per_byte(sums, [part.corpus.val for part in self._parts])

    def val_groups(self) -> tuple[range, str]:
        return range(self.val_size), "passages"

    def items(self) -> list[dict[str, Any]]:
        return [item for part in self._parts for item in part.items()]

    def predict(self, model: nn.Module) -> list[Any]:
        return [output for part in self._parts for output in part.predict(model)]


def _bits_per_byte(sums: Mapping[str, float], splits: Sequence[Split]) -> dict[str, float]:
    tokens, text_bytes = sum(len(split.tokens) for split in splits), sum(split.text_bytes or 0 for split in splits)
    return {"val_bits_per_byte": sums["loss"] / sums["count"] / math.log(2) * tokens / text_bytes} if text_bytes else {}


def prepare(config: Config, data: TextData, code: Mapping[str, Code], build: BuildModel) -> PreparedTask:
    shapes = language_shapes(config, data.tokenizer, data.prompting)
    prefix = data.prompting.text_prefix
    vocab_size = shapes["vocab_size"]
    parts = {name: _task(config, own, lambda: build(shapes), vocab_size, prefix) for name, own in data.corpora.items()}
    task = MixedTextTask(config, parts) if config.data.sources else parts[""]
    return prepared_language_task(config, data, task, shapes)


def on_other_data(loaded: LanguageModel, config: Config, sources: Sources) -> Task:
    files = sources["path"]
    last_only = family_of(config).predicts_last_token_only
    text = prepare_other(config.data, files, loaded.tokenizer, prefix := loaded.prompting.text_prefix)
    if len(text.tokens) < (fewest := config.model.context + 1 if last_only else 2):
        raise InputError(
            f"{files[0].path} has {units.plural(len(text.tokens), 'token')}. Scoring needs at least {fewest}."
        )
    corpus = Corpus(loaded.tokenizer, text, text)
    return _task(config, corpus, lambda: loaded.model, loaded.info["shapes"]["vocab_size"], prefix)


def _task(
    config: Config, corpus: Corpus, build: Callable[[], nn.Module], vocab_size: int, prefix: list[int]
) -> TextTask:
    if family_of(config).predicts_last_token_only:
        return LastTokenTask(config, corpus, build, vocab_size)
    return TextTask(config, corpus, build, prefix)


MODEL = LanguageModel
without_data = token_task_without_data
