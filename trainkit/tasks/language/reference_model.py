"""The model that a run started from, near which DPO and GRPO keep the one that trains."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

from torch import nn

from trainkit.base.seeding import preserved_rng_state
from trainkit.config.schema import Config
from trainkit.models.lora import adapters_disabled
from trainkit.training.evaluate import evaluating


class Reference:
    def __init__(self, config: Config, build: Callable[[], nn.Module]) -> None:
        self._only_adapters_train = bool(config.model.lora and not config.model.trainable)
        self._build = build

    @contextmanager
    def of(self, model: nn.Module) -> Iterator[nn.Module]:
        """The same model with its adapters off, if only they train. No gradients are recorded."""
        reference = model if self._only_adapters_train else self._copy.to(next(model.parameters()).device)
        with evaluating(reference), adapters_disabled(reference):
            yield reference

    @cached_property
    def _copy(self) -> nn.Module:
        with preserved_rng_state():
            return self._build()
