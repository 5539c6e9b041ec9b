"""The base of the tasks on conversations: language modelling, with the loss on the assistant's tokens alone."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from trainkit.config.schema import Config
from trainkit.data.chat.dataset import ChatData, Chats
from trainkit.data.order import Indices
from trainkit.inference.generate import generate
from trainkit.inference.reply import Settings
from trainkit.inference.sampling import Sampling
from trainkit.runs.metrics import LOSS, PERPLEXITY, Metric
from trainkit.tasks.base import Records
from trainkit.tasks.language.model import loss_ceiling, token_metrics
from trainkit.tasks.language.token_loss import TokenTask
from trainkit.training.task import NO_TARGET, Batch

ITEMS = 6  # few, because replies are generated a token at a time
REPLY = 32  # tokens, at most


class ConversationTask(TokenTask):
    declared_metrics: Sequence[Metric] = (LOSS, PERPLEXITY)

    def __init__(self, config: Config, data: ChatData, build: Callable[[], nn.Module]) -> None:
        super().__init__(config, build)
        self.train = data.train
        self.val = data.val
        self.source_mixture = data.mixture
        self.tokenizer = data.tokenizer
        self.prompting = data.prompting
        self.train_size = data.sizes()["train_examples"]
        self.val_size = data.sizes()["val_examples"]
        self.loss_ceiling = loss_ceiling(self.tokenizer)

    def train_batch(self, indices: Sequence[int], epochs: Sequence[int]) -> Batch:
        return self.batch_of(self.train, indices)

    def val_batch(self, indices: Sequence[int]) -> Batch:
        return self.batch_of(self.val, indices)

    def batch_of(self, chats: Chats, indices: Sequence[int]) -> Batch:
        return padded([chats.example(index) for index in indices])

    def records(self) -> Records:
        examples, hashes = self.train.records()

        def batch(indices: Indices, step: int | None) -> Batch:
            return self.batch_of(self.train, np.concatenate([examples[index] for index in indices]).tolist())

        return Records("conversation", hashes, batch)

    def figures(self, sums: Mapping[str, float]) -> dict[str, float]:
        return token_metrics(sums)

    def val_groups(self) -> tuple[Indices, str]:
        return self.val.rows[:: len(self.val) // self.val_size, 2], "conversations"

    def items(self) -> list[dict[str, Any]]:
        return [
            {"prompt": self.tokenizer.decode(prompt_ids), "reference": self.text_of(reply_ids)}
            for prompt_ids, reply_ids in self._first_turns()
        ]

    def predict(self, model: nn.Module) -> list[Any]:
        prompts = [ids for ids, _ in self._first_turns()]
        settings = Settings(REPLY, Sampling(0), self.prompting.stop_tokens, self.prompting.never, slides=False)
        return list(map(self.tokenizer.decode, generate(model, prompts, settings, self.config.model.context)))

    def text_of(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(itertools.takewhile(lambda token: token not in self.prompting.stop_tokens, tokens))

    def _first_turns(self) -> list[tuple[list[int], list[int]]]:
        """For evenly spaced validation examples: the tokens before the first reply, and the start of that reply."""
        indices = np.unique(np.linspace(0, self.val_size - 1, ITEMS).astype(int)) * (len(self.val) // self.val_size)
        examples = map(self.val.example, indices)
        return [
            (ids[: is_target.argmax()].tolist(), ids[is_target.argmax() :][:REPLY].tolist())
            for ids, is_target in examples
        ]


def padded(examples: Sequence[tuple[Indices, NDArray[np.bool_]]]) -> Batch:
    """Padded at the end, where a causal model's earlier positions cannot see it."""
    inputs = np.zeros((len(examples), max(len(ids) for ids, _ in examples) - 1), np.int64)
    targets = np.full_like(inputs, NO_TARGET)
    for row, (ids, is_target) in enumerate(examples):
        inputs[row, : len(ids) - 1] = ids[:-1]
        targets[row, : len(ids) - 1] = np.where(is_target, ids, NO_TARGET)[1:]
    return torch.from_numpy(inputs), torch.from_numpy(targets)
