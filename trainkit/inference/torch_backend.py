"""The built-in transformers on a GPU: their own modules, with linear layers that may be quantised and have adapters."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.base.devices import to_device
from trainkit.hub.weights import load_parameters
from trainkit.inference.kv_cache import Chunk, Chunks, KVCache
from trainkit.inference.stage_weights import adapters_of
from trainkit.models.lm.quantize import dequantize
from trainkit.models.lm.transformer import Transformer


class ServedLinear(nn.Module):
    """A quantised weight is expanded for each call. `rows` says which tokens of the current pass use each adapter."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        adapters: Mapping[int, Sequence[Tensor]],
        rows: Mapping[int, Tensor],
    ) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias
        self._adapters = adapters
        self._rows = rows

    def forward(self, x: Tensor) -> Tensor:
        y = F.linear(x, dequantize(self.weight, x.dtype), self.bias)
        for number, (down, up) in self._adapters.items():
            if (rows := self._rows.get(number)) is not None:
                y.index_add_(1, rows, F.linear(F.linear(x[:, rows], down), up))
        return y


class ServedEmbedding(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self._weight = weight

    def forward(self, tokens: Tensor) -> Tensor:
        return dequantize(self._weight[tokens], torch.float32)


class TorchBackend:
    """It loads the weights into `model`, which is on the meta device.

    A matmul rounds a row by the size of its batch. So with `batches`, a reply's last bits depend on the load.
    """

    def __init__(self, model: Transformer, adapters: int, device: torch.device, dtype: torch.dtype, batches: bool):
        self._model = model
        self._adapters = adapters
        self._device = device
        self._dtype = dtype
        self._batches = batches
        self._rows: dict[int, Tensor] = {}
        for name, buffer in model.named_buffers():
            torch.utils.swap_tensors(model.get_buffer(name), buffer.to(device, copy=True))

    def load_layer(self, layer: int, tensors: Mapping[str, Tensor]) -> None:
        block = self._model.blocks[layer]
        moved = {name: self._moved(tensor) for name, tensor in tensors.items()}
        for name, _ in list(block.named_modules()):
            weight = moved.get(f"{name}.weight")
            if weight is not None and weight.ndim == 2:
                adapters = adapters_of(moved, name, self._adapters)
                block.set_submodule(name, ServedLinear(weight, moved.get(f"{name}.bias"), adapters, self._rows))
        load_parameters(block, [(name, moved[name]) for name, _ in block.named_parameters()], self._device, None)

    def drop_layer(self, layer: int) -> None:
        block = self._model.blocks[layer]
        for name, module in list(block.named_modules()):
            if isinstance(module, ServedLinear):
                block.set_submodule(name, nn.Identity())

    def load_ends(self, tensors: Mapping[str, Tensor]) -> None:
        model = self._model
        moved = {name: self._moved(tensor) for name, tensor in tensors.items()}
        table = moved.pop(f"{model.EMBEDDING}.weight")
        model.set_submodule(model.EMBEDDING, ServedEmbedding(table))
        model.set_submodule("lm_head", ServedLinear(moved.pop("lm_head.weight", table), None, {}, {}))
        load_parameters(model, moved.items(), self._device, None)

    def new_cache(self, capacity: int, span: range) -> KVCache:
        return KVCache(capacity)

    def embed(self, tokens: list[int], positions: list[int]) -> Tensor:
        both = to_device(torch.tensor([tokens, positions]), self._device)  # in one copy
        return self._model.embed(both[0], both[1]).float()

    def forward(self, x: Tensor, chunks: Sequence[Chunk[KVCache]], span: range) -> Tensor:
        if not self._batches and len(chunks) > 1:
            parts = zip(x.split([chunk.length for chunk in chunks]), chunks, strict=True)
            return torch.cat([self.forward(part, [chunk], span) for part, chunk in parts])
        numbers = torch.tensor([chunk.adapter for chunk in chunks for _ in range(chunk.length)])
        self._rows.clear()
        for number in {chunk.adapter for chunk in chunks}:
            self._rows[number] = to_device((numbers == number).nonzero()[:, 0], self._device)
        context = Chunks(chunks, self._device)
        row = x.to(self._device, self._dtype, copy=True)[None]
        return self._model.run_blocks(row, span, context.positions, context)[0].float()

    def logits(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self._batches and len(parts) > 1:
            return [self.logits([part])[0] for part in parts]
        logits = self._model.logits(torch.cat(list(parts)).to(self._device, self._dtype))
        return torch.split(logits, list(map(len, parts)))

    def _moved(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)
