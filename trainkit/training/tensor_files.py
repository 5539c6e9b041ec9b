"""Tensors to and from safetensors files, under the unwrapped model's parameter names."""

import ctypes
import errno
import os
import re
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainkit.base.errors import TrainkitError
from trainkit.training.fsdp import assign


@dataclass(frozen=True)
class Mismatch:
    missing: list[str]  # in the model, and not in the file with that shape
    unexpected: list[str]  # in the file, and not in the model
    reshaped: list[str]

    @staticmethod
    def between(targets: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> "Mismatch":
        """Compare a model's tensors with those in a file. A tied tensor needs only one of its names."""
        found = {id(target) for name, target in targets.items() if shapes.get(name) == target.shape}
        return Mismatch(
            missing=[name for name, target in targets.items() if id(target) not in found],
            unexpected=[name for name in shapes if name not in targets],
            reshaped=[name for name, target in targets.items() if shapes.get(name, target.shape) != target.shape],
        )

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected)

    def __str__(self) -> str:
        absent = [name for name in self.missing if name not in self.reshaped]
        kinds = {"missing": absent, "unexpected": self.unexpected, "of another shape": self.reshaped}
        return "; ".join(
            f"{kind}: {', '.join(names[:5])}{', ...' if len(names) > 5 else ''}"
            for kind, names in kinds.items()
            if names
        )


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers, without the prefixes of DDP and `torch.compile`. Tied names give the same object."""
    while isinstance(
        inner := getattr(model, "_orig_mod", model), nn.parallel.DistributedDataParallel | nn.DataParallel
    ):
        model = inner.module
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in model.state_dict(keep_vars=True).items()}


def untied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each tensor once, under its first name, as Hugging Face stores tied weights."""
    first_names = {id(tensor): name for name, tensor in reversed(list(tensors.items()))}
    return {name: tensor for name, tensor in tensors.items() if first_names[id(tensor)] == name}


def stored_tensors(model: nn.Module, is_partial: bool) -> dict[str, Tensor]:
    """The tensors that a checkpoint holds. A partial one omits frozen parameters, which are in the base model."""
    tensors = untied(named_tensors(model))
    return {name: tensor for name, tensor in tensors.items() if not (is_partial and is_frozen(tensor))}


def is_frozen(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad


def all_finite(tensors: Mapping[str, Tensor]) -> bool:
    # A sum is several times faster than a test of each number, and is finite only if they all are.
    return all(tensor.sum().isfinite() or tensor.isfinite().all() for tensor in tensors.values())


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Equal tensors give equal bytes: safetensors sorts the names, and there is only one metadata key to order."""
    separate = {}
    storages = set()
    for name, tensor in tensors.items():
        stored = tensor.detach().cpu().contiguous()
        storage = stored.untyped_storage().data_ptr()
        separate[name] = stored.clone() if storage in storages else stored  # safetensors refuses shared memory
        storages.add(storage)
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors creates owner-only files, whatever the umask
    try:
        safetensors.torch.save_file(separate, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        if "I/O" not in str(error) and "Io" not in str(error):
            raise
        found = re.search(r"(?:os error|code:) (\d+)", str(error))
        number = int(found[1]) if found else errno.EIO
        if found and sys.platform == "win32":  # there it is the system's own code, which Python turns into an errno
            raise OSError(0, ctypes.FormatError(number), str(path), number) from None
        raise OSError(number, os.strerror(number), str(path)) from None
    path.chmod(usual_mode)


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    with warnings.catch_warnings(action="ignore"):  # torch warns of read-only memory, and this only reads
        write_tensors(path, {name: torch.from_numpy(array) for name, array in arrays.items()})


def read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    return safetensors.numpy.load_file(path)


def mapped_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """Memory-mapped arrays. The file stays open for as long as they exist."""
    return {name: tensor.numpy() for name, tensor in safetensors.torch.load_file(path).items()}


def read_into(targets: Mapping[str, Tensor], path: Path, strict: bool = True) -> Mismatch:
    """Copy a file's tensors into `targets`, one at a time. When strict, a mismatch raises before any is copied."""
    try:
        file = safetensors.safe_open(path, "pt")
    except safetensors.SafetensorError as error:
        raise TrainkitError(f"{path} is not a valid safetensors file ({error}).") from None
    with file:
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118 (no dict)
        mismatch = Mismatch.between(targets, shapes)
        if mismatch and strict:
            raise TrainkitError(f"{path} does not fit this model. Tensors {mismatch}.")
        for name, target in targets.items():
            if shapes.get(name) == target.shape:
                assign(target, file.get_tensor(name))
    return mismatch
