"""Learning to reply: language modelling on conversations, with the loss on the assistant's tokens alone."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from trainkit.base.files import read_json
from trainkit.base.user_code import Code
from trainkit.config.schema import Config
from trainkit.data.chat.chat_tokens import with_template
from trainkit.data.chat.conversations import is_conversation
from trainkit.data.chat.dataset import ChatData, Chats, first_record, read_chats
from trainkit.data.io.sources import Sources
from trainkit.data.order import Indices
from trainkit.inference.generate import generate
from trainkit.inference.reply import Settings
from trainkit.inference.sampling import Sampling
from trainkit.models.families import family_of
from trainkit.runs import predictions
from trainkit.runs.metrics import LOSS, PERPLEXITY, Metric
from trainkit.tasks.base import BuildModel, PreparedTask, Records
from trainkit.tasks.language import LanguageModel, language_shapes, loss_ceiling, prepared_language_task, token_metrics
from trainkit.tasks.token_loss import TokenTask, token_task_without_data
from trainkit.training.task import NO_TARGET, Batch, Task

ITEMS = 6  # few, because replies are generated a token at a time
REPLY = 32  # tokens, at most


class ChatTask(TokenTask):
    declared_metrics: Sequence[Metric] = (LOSS, PERPLEXITY)

    def __init__(self, config: Config, data: ChatData, build: Callable[[], nn.Module]) -> None:
        super().__init__(config, build)
        self.train = data.train
        self.val = data.val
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
        return _padded(chats, indices)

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
            {"prompt": self.tokenizer.decode(prompt_ids), "reference": self._text(reply_ids)}
            for prompt_ids, reply_ids in self._first_turns()
        ]

    def predict(self, model: nn.Module) -> list[Any]:
        prompts = [ids for ids, _ in self._first_turns()]
        settings = Settings(REPLY, Sampling(0), self.prompting.stop_tokens, self.prompting.never, slides=False)
        return list(map(self.tokenizer.decode, generate(model, prompts, settings, self.config.model.context)))

    def _text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(itertools.takewhile(lambda token: token not in self.prompting.stop_tokens, tokens))

    def _first_turns(self) -> list[tuple[list[int], list[int]]]:
        """For evenly spaced validation examples: the tokens before the first reply, and the start of that reply."""
        indices = np.unique(np.linspace(0, self.val_size - 1, ITEMS).astype(int)) * (len(self.val) // self.val_size)
        examples = map(self.val.example, indices)
        return [
            (ids[: is_target.argmax()].tolist(), ids[is_target.argmax() :][:REPLY].tolist())
            for ids, is_target in examples
        ]


def _padded(chats: Chats, indices: Sequence[int]) -> Batch:
    """Padded at the end, where a causal model's earlier positions cannot see it."""
    examples = [chats.example(index) for index in indices]
    inputs = np.zeros((len(examples), max(len(ids) for ids, _ in examples) - 1), np.int64)
    targets = np.full_like(inputs, NO_TARGET)
    for row, (ids, is_target) in enumerate(examples):
        inputs[row, : len(ids) - 1] = ids[:-1]
        targets[row, : len(ids) - 1] = np.where(is_target, ids, NO_TARGET)[1:]
    return torch.from_numpy(inputs), torch.from_numpy(targets)


class ChatModel(LanguageModel):
    next_command = ("chat",)
    expects_chat = True

    def example_text(self) -> str:
        """Its reply to a conversation of the validation set, if the run stored one."""
        items = read_json(self.run.path / predictions.FOLDER / predictions.ITEMS).get("items") if self.run else None
        prompt: str = items[0]["prompt"] if items else self.tokenizer.decode(self.chat_ids("Who are you?"))
        reply = self.stream(self.tokenizer.encode(prompt), self.config.train.sample_tokens, Sampling(0))
        return prompt + "".join(reply)


def prepare(config: Config, data: ChatData, code: Code | None, build: BuildModel) -> PreparedTask:
    shapes = language_shapes(config, data.tokenizer, data.prompting)
    task = ChatTask(config, data, lambda: build(shapes))
    return prepared_language_task(config, data, task, shapes)


def on_other_data(loaded: LanguageModel, config: Config, sources: Sources) -> Task | None:
    record = first_record(sources["path"][0], config.data.encoding)
    is_text = config.data.kind != "chat" and "text" in record and "messages" not in record
    if is_text or not is_conversation(record) or family_of(config).predicts_last_token_only:
        return None
    return ChatTask(config, other_chats(loaded, config, sources, are_pairs=False), lambda: loaded.model)


def other_chats(loaded: LanguageModel, config: Config, sources: Sources, are_pairs: bool) -> ChatData:
    prompting = with_template(loaded.prompting, loaded.tokenizer, None)
    chats = read_chats(sources["path"], config, loaded.tokenizer, prompting, are_pairs)
    return ChatData(loaded.tokenizer, prompting, chats, chats, are_pairs)


MODEL = ChatModel
without_data = token_task_without_data
