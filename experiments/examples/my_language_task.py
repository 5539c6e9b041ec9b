"""A loss of one's own for a pretrained language model: cross-entropy with label smoothing, on a few conversations.

trainkit run experiments/examples/my_language_task.yaml
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import trainkit

Batch = tuple[Tensor, ...]
IGNORED = -100


class Doubling(trainkit.LanguageTask):
    train_size, val_size = 40, 10

    def __init__(self, encode_chat: Callable[[list[dict[str, str]]], list[int]], smoothing: float = 0.1) -> None:
        self.smoothing = smoothing
        self.examples = []
        for number in torch.randperm(50).tolist():
            question = [{"role": "user", "content": f"Double {number}."}]
            tokens = torch.tensor(encode_chat([*question, {"role": "assistant", "content": str(2 * number)}]))
            targets = tokens.clone()
            targets[: len(encode_chat(question))] = IGNORED  # only the reply is trained
            self.examples.append((tokens[:-1], targets[1:]))

    def train_batch(self, indices: Sequence[int], epochs: Sequence[int]) -> Batch:
        inputs, targets = zip(*(self.examples[index] for index in indices), strict=True)
        return pad_sequence(list(inputs), True), pad_sequence(list(targets), True, IGNORED)

    def val_batch(self, indices: Sequence[int]) -> Batch:
        return self.train_batch([self.train_size + index for index in indices], [])

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        inputs, targets = batch
        is_target = targets != IGNORED
        logits = model(inputs)[is_target].float()
        total = F.cross_entropy(logits, targets[is_target], reduction="sum", label_smoothing=self.smoothing)
        return total, is_target.sum()
