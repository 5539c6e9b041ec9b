"""What the wrappers share: which parts are the encoder and the head, and how a frozen part behaves."""

from collections.abc import Iterator
from typing import Any, Self

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


class TransformersModel(nn.Module):
    auto_class: str  # the name of the class in transformers that builds its network

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network: Any = network
        # Batch statistics would make the result depend on how a batch is split. As frozen parameters, the pretrained
        # statistics are also left out of a checkpoint that holds only what trains.
        for norm in self.batch_norms():
            for name in ("running_mean", "running_var"):
                setattr(norm, name, nn.Parameter(getattr(norm, name), requires_grad=False))
            norm.register_buffer("num_batches_tracked", norm.num_batches_tracked, persistent=False)

    def batch_norms(self) -> Iterator[_BatchNorm]:
        return (module for module in self.modules() if isinstance(module, _BatchNorm) and module.track_running_stats)

    def encoder(self) -> list[nn.Module]:
        """The modules whose outputs `encode` computes. `model.freeze_encoder` freezes them."""
        return []

    def frozen_by_default(self) -> list[nn.Module]:
        """The modules that train only if `model.trainable` names them."""
        return []

    def modules_to_freeze(self) -> list[nn.Module]:
        return self.encoder()

    def head(self) -> list[nn.Module]:
        """The modules that are new for each set of labels. They always train."""
        return []

    def encode(self, inputs: Tensor) -> list[Tensor]:
        """The encoder's output for each example. `forward` takes a batch of these with `is_encoded=True`."""
        raise NotImplementedError

    @property
    def has_frozen_encoder(self) -> bool:
        return bool(self.encoder()) and all(map(_is_frozen, self.encoder()))

    def train(self, mode: bool = True) -> Self:
        """A frozen encoder has no dropout, so that its outputs can be computed once."""
        super().train(mode)
        for module in [*self.batch_norms(), *filter(_is_frozen, [*self.encoder(), *self.modules_to_freeze()])]:
            module.eval()
        return self


def _is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())
