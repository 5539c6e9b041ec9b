"""Helpers that treat FSDP's sharded tensors like plain ones. They also accept plain tensors."""

from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"  # by name, because importing the class takes most of a second


def local(tensor: Any) -> Any:
    """This rank's shard, as a view."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def full_tensor(tensor: Any) -> Any:
    """The full tensor. If it is sharded, every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


@torch.no_grad()
def assign(target: Any, value: Tensor) -> None:
    """Copy a full tensor into `target`; into a sharded one, only this rank's shard."""
    if is_sharded(target):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(value)
