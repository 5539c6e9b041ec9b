"""Direct preference optimisation (Rafailov et al., 2023), with the sigmoid loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.base.user_code import Code
from trainkit.config.schema import Config
from trainkit.data.chat.conversations import is_pair
from trainkit.data.chat.dataset import ChatData, Chats, first_record
from trainkit.data.io.sources import Sources
from trainkit.runs.metrics import ACCURACY, LOSS, Metric
from trainkit.tasks.base import BuildModel, PreparedTask, Records
from trainkit.tasks.language.chat import ChatModel, other_chats
from trainkit.tasks.language.conversations import ConversationTask
from trainkit.tasks.language.model import LanguageModel, language_shapes, prepared_language_task
from trainkit.tasks.language.reference_model import Reference
from trainkit.tasks.language.token_loss import token_task_without_data
from trainkit.training.task import Batch, Task

BETA = 0.1


class PreferenceTask(ConversationTask):
    """A batch's tensors are (pairs, 2, time), with the chosen conversation first."""

    declared_metrics = (
        LOSS,
        replace(ACCURACY, baseline=None),
        Metric("val_margin", higher_is_better=True, denominator="count"),
        Metric("val_chosen_reward", higher_is_better=True, denominator="count"),
    )

    def __init__(
        self, config: Config, data: ChatData, build: Callable[[], nn.Module], build_reference: Callable[[], nn.Module]
    ) -> None:
        super().__init__(config, data, build)
        self._reference = Reference(config, build_reference)
        self.loss_ceiling = Task.loss_ceiling

    def batch_of(self, chats: Chats, indices: Sequence[int]) -> Batch:
        rows = super().batch_of(chats, [2 * index + side for index in indices for side in (0, 1)])
        return tuple(part.unflatten(0, (-1, 2)) for part in rows)

    def records(self) -> Records:
        hashes = self.train.records()[1]
        return Records("pair", hashes, lambda indices, _: self.batch_of(self.train, indices.tolist()))

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, int]:
        return self._losses(self._rewards(model, batch)).sum(), len(batch[0])

    def measure(self, model: nn.Module, batch: Batch) -> Mapping[str, Any]:
        rewards = self._rewards(model, batch)
        chosen = rewards[:, 0]
        margin = rewards[:, 0] - rewards[:, 1]
        wins = (margin.sign() + 1) / 2  # a tie counts as half, and before training every pair is tied
        each = {"loss": self._losses(rewards), "acc": wins, "margin": margin, "chosen_reward": chosen}
        return {name: values.sum() for name, values in each.items()} | {"count": len(rewards)}

    def figures(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        means = {metric.name: sums[metric.short_name] / sums["count"] for metric in self.declared_metrics}
        return means | {"val_examples": int(sums["count"])}

    def _losses(self, rewards: Tensor) -> Tensor:
        return -F.logsigmoid(rewards[:, 0] - rewards[:, 1])

    def _rewards(self, model: nn.Module, batch: Batch) -> Tensor:
        """(pairs, 2): beta times the log of how much likelier the model finds a reply than the reference does."""
        inputs, targets = (part.flatten(0, 1) for part in batch)
        with self._reference.of(model) as reference:
            before = self.sequence_losses(reference, inputs, targets)
        return (self.config.train.beta or BETA) * (before - self.sequence_losses(model, inputs, targets)).view(-1, 2)


class PreferenceModel(ChatModel):
    def task_on_own_data(self, config: Config, data: ChatData) -> Task:
        assert self.build_base
        return PreferenceTask(config, data, lambda: self.model, self.build_base)


def prepare(config: Config, data: ChatData, code: Mapping[str, Code], build: BuildModel) -> PreparedTask:
    shapes = language_shapes(config, data.tokenizer, data.prompting)
    task = PreferenceTask(config, data, lambda: build(shapes), lambda: build(shapes))
    return prepared_language_task(config, data, task, shapes)


def on_other_data(loaded: LanguageModel, config: Config, sources: Sources) -> Task | None:
    """Only a model of this objective has a reference model to be scored against."""
    if not (isinstance(loaded, PreferenceModel) and is_pair(first_record(sources["path"][0], config.data.encoding))):
        return None
    return loaded.task_on_own_data(config, other_chats(loaded, config, sources, are_pairs=True))


MODEL = PreferenceModel
without_data = token_task_without_data
