"""Image and text encoders, with a head for classes or for a number."""

from functools import partial

import torch
from torch import Tensor, nn

from trainkit.models.hf.base import TransformersModel


class Classifier(TransformersModel):
    def logits(self, inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def smallest_input(self) -> Tensor:
        """A batch of one that costs the encoder as little as possible."""
        raise NotImplementedError

    def head(self) -> list[nn.Module]:
        return [module for module in self.network.children() if module is not self.network.base_model]

    def encoder(self) -> list[nn.Module]:
        return [self.network.base_model]

    @property
    def output_layer(self) -> nn.Linear:
        return [module for part in self.head() for module in part.modules() if isinstance(module, nn.Linear)][-1]

    def forward(self, inputs: Tensor, is_encoded: bool = False) -> Tensor:
        if not is_encoded:
            return self.logits(inputs)
        if (layers := self._head_layers()) == [self.output_layer]:
            return self.output_layer(inputs)
        # A deeper head has its activations in the network's own forward, so that runs with the head's input replaced.
        with layers[0].register_forward_pre_hook(lambda *_: (inputs,)):
            return self.logits(self.smallest_input().to(inputs.device))

    def encode(self, inputs: Tensor) -> list[Tensor]:
        """The input of the head's first layer."""
        found: list[Tensor] = []
        with self._head_layers()[0].register_forward_pre_hook(lambda _, given: found.extend(given[0])):
            self.logits(inputs)
        return found

    def _head_layers(self) -> list[nn.Module]:
        """Those with parameters. transformers defines them in the order in which they run."""
        return [module for part in self.head() for module in part.modules() if list(module.parameters(recurse=False))]


class ImageClassifier(Classifier):
    auto_class = "AutoModelForImageClassification"

    def logits(self, inputs: Tensor) -> Tensor:
        return self.network(pixel_values=inputs).logits

    @property
    def has_frozen_encoder(self) -> bool:
        """With a deeper head, each step would still have to run the encoder on one image."""
        return super().has_frozen_encoder and self._head_layers() == [self.output_layer]


class TextClassifier(Classifier):
    """Its inputs are token ids (batch, context) in float32, as a table's inputs are, padded with -1."""

    auto_class = "AutoModelForSequenceClassification"

    def forward(self, inputs: Tensor, is_encoded: bool = False) -> Tensor:
        """On a CPU, short, middling and long texts each get their own pass. With less padding it is twice as fast."""
        is_sharded = hasattr(self, "unshard")  # FSDP needs the same number of passes on every rank
        if is_encoded or is_sharded or not inputs.is_cpu or len(inputs) < 8:
            return super().forward(inputs, is_encoded)
        order = (inputs >= 0).sum(1).argsort(stable=True)
        # The words are looked up once for all passes, since each lookup has a gradient as large as the whole table.
        table = self.network.get_input_embeddings()
        logits = []
        words = table(inputs.long().where(inputs >= 0, self.network.config.pad_token_id or 0))
        for part in order.tensor_split([len(order) // 2, len(order) * 13 // 16]):
            with table.register_forward_hook(partial(_looked_up, words[part, : (inputs[part] >= 0).sum(1).max()])):
                logits.append(self.logits(inputs[part]))
        return torch.cat(logits)[order.argsort()]

    def logits(self, inputs: Tensor) -> Tensor:
        mask = inputs >= 0
        longest = int(mask.sum(1).max())
        ids = inputs.long().where(mask, self.network.config.pad_token_id or 0)
        return self.network(input_ids=ids[:, :longest], attention_mask=mask[:, :longest].long()).logits

    def smallest_input(self) -> Tensor:
        return torch.zeros(1, 1)

    def head(self) -> list[nn.Module]:
        """With BERT's pooler, which many checkpoints lack or never trained."""
        pooler = getattr(self.network.base_model, "pooler", None)
        return [*([pooler] if pooler else []), *super().head()]

    def encoder(self) -> list[nn.Module]:
        return [module for name, module in self.network.base_model.named_children() if name != "pooler"]


def _looked_up(words: Tensor, _table: nn.Module, _ids: object, output: Tensor) -> Tensor:
    """A forward hook. A model that pads the ids by itself keeps its own lookup."""
    return words if words.shape == output.shape else output
