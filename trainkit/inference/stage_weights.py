"""A model's tensors as a `Stage` takes them: named within their layer, quantised, and with adapters unmerged."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from trainkit.hub.weights import Adapter
from trainkit.models.lm.quantize import kind_for, quantize
from trainkit.models.lm.transformer import Transformer
from trainkit.models.lora import DOWN, UP


class StageWeights:
    """Every matrix is (outputs, inputs). Each served model has an entry in `adapters`, which is None for the base."""

    def __init__(
        self,
        model: Transformer,
        base: Mapping[str, Tensor],
        adapters: Sequence[Adapter | None],
        quantized: str | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self._model = model
        self._base = base
        self._adapters = adapters
        self.quantized = quantized
        self._dtype = dtype

    def names(self, layer: int) -> list[str]:
        """An adapter's tensors end in its number."""
        names = [name for name, _ in self._model.blocks[layer].named_parameters() if not name.endswith((DOWN, UP))]
        wanted = [name.removesuffix("weight") + part for name in names for part in (DOWN, UP)]
        for number, adapter in enumerate(self._adapters):
            if adapter:
                names += [f"{name}.{number}" for name in wanted if self._in_model(layer, name) in adapter.tensors]
        return names

    def read(self, layer: int, name: str) -> Tensor:
        owner, _, last = name.rpartition(".")
        if last.isdecimal():
            adapter = self._adapters[int(last)]
            assert adapter
            return adapter.tensors[self._in_model(layer, owner)].float() * (adapter.scale if owner.endswith(UP) else 1)
        tensor = self._base[self._in_model(layer, name)]
        is_transposed = getattr(self._model.blocks[layer].get_submodule(owner), "is_transposed", False)
        return self._rounded(name, tensor.t() if is_transposed else tensor)

    def layer(self, layer: int) -> dict[str, Tensor]:
        return {name: self.read(layer, name) for name in self.names(layer)}

    def ends(self) -> dict[str, Tensor]:
        """All that is in no layer."""
        names = [name for name, _ in self._model.named_parameters() if not name.startswith(self._model.BLOCKS)]
        return {name: self._rounded(name, self._base[name]) for name in names}

    def _in_model(self, layer: int, name: str) -> str:
        return f"{self._model.BLOCKS}.{layer}.{name}"

    def _rounded(self, name: str, tensor: Tensor) -> Tensor:
        """In float32, a matrix stays as it was stored, so that no more is sent to a worker."""
        if tensor.ndim == 1:
            return tensor
        if kind := kind_for(name, self.quantized):
            tensor = quantize(tensor, kind)
        return tensor.to(self._dtype) if tensor.is_floating_point() and self._dtype.itemsize == 2 else tensor


def adapters_of(tensors: Mapping[str, Tensor], linear: str, count: int) -> dict[int, tuple[Tensor, Tensor]]:
    """A and B of each adapter that changes this linear layer, by its number. B includes the scale."""
    return {
        number: (tensors[f"{linear}.{DOWN}.{number}"], tensors[f"{linear}.{UP}.{number}"])
        for number in range(count)
        if f"{linear}.{DOWN}.{number}" in tensors
    }
