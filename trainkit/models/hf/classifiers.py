"""Image and text encoders, with a head for classes or for a number."""

import torch
from torch import Tensor, nn

from trainkit.models.hf.base import TransformersModel
from trainkit.models.hf.resizing import deterministic_resizing
from trainkit.models.hf.token_batches import by_length, ids_and_mask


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
        with deterministic_resizing():
            return self.network(pixel_values=inputs).logits

    @property
    def has_frozen_encoder(self) -> bool:
        """With a deeper head, each step would still have to run the encoder on one image."""
        return super().has_frozen_encoder and self._head_layers() == [self.output_layer]


class TextClassifier(Classifier):
    """Its inputs are token ids (batch, context) in float32, as a table's inputs are, padded with -1."""

    auto_class = "AutoModelForSequenceClassification"

    def forward(self, inputs: Tensor, is_encoded: bool = False) -> Tensor:
        return super().forward(inputs, is_encoded) if is_encoded else by_length(self, inputs, self.logits)

    def logits(self, inputs: Tensor) -> Tensor:
        return self.from_tokens(*ids_and_mask(self.network, inputs))

    def from_tokens(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.network(input_ids=input_ids, attention_mask=attention_mask).logits

    def smallest_input(self) -> Tensor:
        return torch.zeros(1, 1)

    def head(self) -> list[nn.Module]:
        """With BERT's pooler, which many checkpoints lack or never trained."""
        pooler = getattr(self.network.base_model, "pooler", None)
        return [*([pooler] if pooler else []), *super().head()]

    def encoder(self) -> list[nn.Module]:
        return [module for name, module in self.network.base_model.named_children() if name != "pooler"]
