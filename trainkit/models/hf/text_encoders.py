"""Text encoders that give a tag for each token, or one vector for each text. Both take ids that are padded with -1."""

from typing import Self

import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.models.hf.base import TransformersModel
from trainkit.models.hf.classifiers import Classifier
from trainkit.models.hf.token_batches import token_outputs


class TokenClassifier(Classifier):
    auto_class = "AutoModelForTokenClassification"

    def frozen_by_default(self) -> list[nn.Module]:
        """The table of words. It is half of a small encoder, and a quarter of a step's time on a CPU."""
        return [self.network.get_input_embeddings()]

    def logits(self, inputs: Tensor) -> Tensor:
        """(batch, length, tags)."""
        return token_outputs(self, inputs, self.from_tokens)

    def from_tokens(self, input_ids: Tensor, attention_mask: Tensor, **options: Tensor) -> Tensor:
        return self.network(input_ids=input_ids, attention_mask=attention_mask, **options).logits


class SentenceEncoder(TransformersModel):
    auto_class = "AutoModel"

    def __init__(self, network: nn.Module, pooling: str, normalises: bool) -> None:
        super().__init__(network)
        self.pooling = pooling
        self.normalises = normalises
        for module in self.head():
            module.requires_grad_(False)

    def head(self) -> list[nn.Module]:
        """BERT's pooler. Nothing uses it, and it stays so that transformers finds all its weights in an export."""
        return [pooler] if (pooler := getattr(self.network, "pooler", None)) else []

    def encoder(self) -> list[nn.Module]:
        return [self.network]

    def train(self, mode: bool = True) -> Self:
        """It has no dropout, whose masks would depend on how a batch is split."""
        super().train(mode)
        self.network.eval()
        return self

    def forward(self, inputs: Tensor) -> Tensor:
        """(batch, width)."""
        return self._pooled(token_outputs(self, inputs, self._hidden), inputs >= 0)

    def from_tokens(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self._pooled(self._hidden(input_ids=input_ids, attention_mask=attention_mask), attention_mask)

    def _hidden(self, **arguments: Tensor) -> Tensor:
        return self.network(**arguments).last_hidden_state.float()

    def _pooled(self, hidden: Tensor, attention_mask: Tensor) -> Tensor:
        mask = attention_mask[..., None]
        if self.pooling == "cls":
            vectors = hidden[:, 0]
        elif self.pooling == "max":
            vectors = hidden.masked_fill(mask == 0, -1e9).amax(1)
        else:
            vectors = (hidden * mask).sum(1) / mask.sum(1)
        return F.normalize(vectors, dim=1) if self.normalises else vectors
