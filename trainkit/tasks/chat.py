"""Learning to reply: language modelling on conversations, with the loss on the assistant's tokens alone."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.base.files import read_json
from trainkit.base.user_code import Code
from trainkit.config.schema import Config
from trainkit.data.chat import Chats, holds_chats, read_chats, with_template
from trainkit.data.language import ChatData
from trainkit.data.prompting import Prompting
from trainkit.data.sources import Sources
from trainkit.data.tokenizer import Tokenizer
from trainkit.models.families import family_of
from trainkit.models.generate import Sampling, generate
from trainkit.runs import predictions
from trainkit.tasks.kind import BuildModel, LossOnly, PreparedTask, Sharding, TaskKind
from trainkit.tasks.language import LanguageModel, language_shapes, loss_ceiling, prepared_language_task, token_metrics
from trainkit.training.task import NO_TARGET, Batch, Task, cross_entropy

ITEMS = 6  # few, because each reply is generated separately, a token at a time
REPLY = 32  # tokens, at most


@dataclass
class ChatTask(Task):
    train: Chats
    val: Chats
    tokenizer: Tokenizer
    prompting: Prompting
    context: int
    build: Callable[[], nn.Module]

    def __post_init__(self) -> None:
        self.train_size, self.val_size = len(self.train), len(self.val)
        self.loss_ceiling = loss_ceiling(self.tokenizer)

    def build_model(self) -> nn.Module:
        return self.build()

    def train_batch(self, indices: Sequence[int], epochs: Sequence[int]) -> Batch:
        return _padded(self.train, indices)

    def val_batch(self, indices: Sequence[int]) -> Batch:
        return _padded(self.val, indices)

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        return cross_entropy(model(batch[0]), batch[1])

    def figures(self, sums: Mapping[str, float]) -> dict[str, float]:
        return token_metrics(sums)

    def items(self) -> list[dict[str, Any]]:
        return [
            {"prompt": self.tokenizer.decode(prompt_ids), "reference": self._text(reply_ids)}
            for prompt_ids, reply_ids in self._first_turns()
        ]

    def predict(self, model: nn.Module) -> list[Any]:
        device, replies = next(model.parameters()).device, []
        for prompt_ids, _ in self._first_turns():
            prompt = torch.tensor([prompt_ids], device=device)
            columns = generate(model, prompt, REPLY, self.context, Sampling(0), self.prompting.never)
            replies.append(self._text(map(int, columns)))
        return replies

    def _text(self, tokens: Any) -> str:
        return self.tokenizer.decode(itertools.takewhile(lambda one: one not in self.prompting.stop_tokens, tokens))

    def _first_turns(self) -> list[tuple[list[int], list[int]]]:
        """For evenly spaced validation examples: the tokens before the first reply, and the start of that reply."""
        examples = (
            self.val.example(index) for index in np.unique(np.linspace(0, len(self.val) - 1, ITEMS).astype(int))
        )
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
        inputs[row, : len(ids) - 1], targets[row, : len(ids) - 1] = ids[:-1], np.where(is_target, ids, NO_TARGET)[1:]
    return torch.from_numpy(inputs), torch.from_numpy(targets)


class ChatModel(LanguageModel):
    expects_chat = True

    def example_text(self) -> str:
        """Its reply to a conversation of the validation set."""
        items = read_json(self.run.path / predictions.FOLDER / predictions.ITEMS).get("items") if self.run else None
        prompt: str = items[0]["prompt"] if items else "\n"
        reply = self.stream(self.tokenizer.encode(prompt), self.config.train.sample_tokens, Sampling(0))
        return prompt + "".join(reply)


class ChatKind(TaskKind[ChatData]):
    model_class = ChatModel
    next_command = ("sample", "--chat", "--prompt", "How do bees make honey?")

    def prepare(self, config: Config, data: ChatData, code: Code | None, build: BuildModel) -> PreparedTask:
        shapes, context = language_shapes(config, data.tokenizer, data.prompting), config.model.context
        task = ChatTask(data.train, data.val, data.tokenizer, data.prompting, context, lambda: build(shapes))
        return prepared_language_task(config, data, task, shapes, Sharding())

    def without_data(self, config: Config, code: Code | None, build: Callable[[], nn.Module]) -> Task:
        return LossOnly(build, cross_entropy)

    def recognises(self, config: Config, sources: Sources) -> bool:
        return not family_of(config).predicts_last_token_only and holds_chats(sources["path"][0], config.data.encoding)

    def on_other_data(self, loaded: LanguageModel, config: Config, sources: Sources) -> Task:
        prompting, context = with_template(loaded.prompting, loaded.tokenizer, None), config.model.context
        chats = read_chats(sources["path"], config.data.encoding, loaded.tokenizer, prompting, context)
        return ChatTask(chats, chats, loaded.tokenizer, prompting, context, lambda: loaded.model)


KIND = ChatKind()
