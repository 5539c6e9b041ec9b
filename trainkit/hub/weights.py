"""A model's tensors in safetensors files, each read only when it is asked for."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import safetensors
import torch
from torch import Tensor, nn

from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_file, sha256_json
from trainkit.config.model import ModelConfig
from trainkit.models.families import family_of
from trainkit.models.lm.quantize import quantized, restored
from trainkit.models.lora import DOWN, UP
from trainkit.training.tensor_files import Mismatch, named_tensors, untied

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class TensorLocation:
    file: Path
    name: str  # in that file
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it: F32, BF16

    def read(self) -> Tensor:
        """A copy. A mapped tensor would keep the whole file mapped, and Windows reserves memory for each mapping."""
        with _open_file(self.file) as file:
            tensor: Tensor = file.get_tensor(self.name)
            return tensor.clone()


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter. Its tensors have peft's names."""

    tensors: Mapping[str, Tensor]
    scale: float
    is_transposed: bool = False  # whether the weights that it changes are stored as (inputs, outputs)

    def merged_into(self, name: str, weight: Tensor) -> Tensor:
        layer = name.removesuffix("weight")
        if layer + DOWN not in self.tensors:
            return weight
        update = self.tensors[layer + UP] @ self.tensors[layer + DOWN] * self.scale
        return weight.float() + (update.T if self.is_transposed else update)


@dataclass(frozen=True)
class Weights(Mapping[str, Tensor]):
    locations: dict[str, TensorLocation]
    adapter: Adapter | None = None  # it is merged into each tensor that is read
    adapter_files: tuple[Path, ...] = ()
    rounded_to: str | None = None  # the quantisation on which the adapter was trained. It is merged into those values.

    @staticmethod
    def in_files(*paths: Path) -> "Weights":
        locations = {}
        for path in paths:
            with _open_file(path) as file:
                for name in file.keys():  # noqa: SIM118 (no dict)
                    part = file.get_slice(name)
                    locations[name] = TensorLocation(path, name, tuple(part.get_shape()), part.get_dtype())
        return Weights(locations)

    def __getitem__(self, name: str) -> Tensor:
        tensor = self.locations[name].read()
        if not self.adapter:
            return tensor
        is_transposed = self.adapter.is_transposed
        tensor = restored(name, quantized(name, tensor, self.rounded_to, is_transposed), is_transposed)
        return self.adapter.merged_into(name, tensor)

    def __contains__(self, name: object) -> bool:
        return name in self.locations

    def __iter__(self) -> Iterator[str]:
        return iter(self.locations)

    def __len__(self) -> int:
        return len(self.locations)

    @property
    def files(self) -> list[Path]:
        return sorted({*(location.file for location in self.locations.values()), *self.adapter_files})

    @cached_property
    def without_adapter(self) -> "Weights":
        return replace(self, adapter=None, adapter_files=(), rounded_to=None)

    @cached_property
    def sha256(self) -> str:
        """One hash of all the files. For a single file, that file's hash."""
        hashes = [sha256_file(path) for path in self.files]
        return hashes[0] if len(hashes) == 1 else sha256_json(hashes)

    def merged_with(self, trained: "Weights", config: ModelConfig) -> "Weights":
        """These weights after fine-tuning: with the tensors that were `trained`, and the adapters merged in."""
        adapter = Adapter(trained, config.lora.scale, _is_transposed(config)) if config.lora else None
        plain = {name: location for name, location in trained.locations.items() if not name.endswith((DOWN, UP))}
        return Weights(self.locations | plain, adapter, tuple(trained.files), config.quantize)

    def mismatch(self, model: nn.Module) -> Mismatch:
        return Mismatch.between(
            untied(named_tensors(model)), {name: tensor.shape for name, tensor in self.locations.items()}
        )


def load_weights(weights: Weights, model: M, dtype: torch.dtype | None = torch.float32) -> M:
    """Load all the tensors of a meta-device model on the CPU. With no `dtype`, each keeps its stored one."""
    _refuse_mismatch(weights, model)
    load_parameters(model, ((name, weights[name]) for name in weights), torch.device("cpu"), dtype)
    return model


def load_quantized(weights: Weights, model: M, config: ModelConfig) -> M:
    """As `load_weights`, a tensor at a time, so the model is never in memory in 16 bits."""
    _refuse_mismatch(weights, model)
    tensors = ((name, quantized(name, weights[name], config.quantize, _is_transposed(config))) for name in weights)
    load_parameters(model, tensors, torch.device("cpu"), torch.float32)
    return model


def _refuse_mismatch(weights: Weights, model: nn.Module) -> None:
    if mismatch := weights.mismatch(model):
        raise InputError(f"{weights.files[0]} does not fit the model. Tensors {mismatch}.")


def _is_transposed(config: ModelConfig) -> bool:
    stored_as = family_of(config).hugging_face
    return bool(stored_as and stored_as.is_transposed)


def load_parameters(
    model: nn.Module, tensors: Iterable[tuple[str, Tensor]], device: torch.device, dtype: torch.dtype | None
) -> None:
    """Load some parameters of a meta-device model. Tied parameters stay tied."""
    for name, tensor in tensors:
        is_float = tensor.is_floating_point()  # and not quantised
        moved = tensor.to(device, dtype if dtype and is_float else tensor.dtype)
        torch.utils.swap_tensors(model.get_parameter(name), nn.Parameter(moved, requires_grad=is_float))


@contextmanager
def _open_file(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is not a valid safetensors file ({error}). Fetch it again; in a git clone, with `git lfs pull`."
        ) from None
