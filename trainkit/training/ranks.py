"""The processes that train one run together, on `torch.distributed`. A single process is a group of size 1."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainkit.base.errors import TrainkitError
from trainkit.training.fsdp import is_sharded

T = TypeVar("T")
TIMEOUT = timedelta(minutes=30)  # for a collective. It is long because rank 0 may be saving a large model.


class RankLost(TrainkitError):
    """Another rank has died or cannot be reached."""


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among those on this machine
    local_size: int = 1

    @staticmethod
    def from_environment() -> "Ranks":
        """From the environment variables that torchrun sets."""
        if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            return Ranks()
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        return Ranks(rank, size, int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))

    @contextmanager
    def connected(self, store: "dist.Store", device: torch.device) -> Iterator[None]:
        """Join the process group. It uses NCCL for GPU tensors and gloo for CPU tensors."""
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        with self.detecting_lost_ranks():
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=TIMEOUT)
            try:
                yield
                self.all_max([0])  # a barrier: no rank disconnects while another is still receiving
            except BaseException:
                if device.type != "cuda":  # NCCL would wait for the dead rank
                    dist.destroy_process_group()
                raise
        dist.destroy_process_group()

    @contextmanager
    def detecting_lost_ranks(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
                raise
            raise RankLost(
                f"Rank {self.rank} has lost contact with another rank, which died or cannot be reached. "
                "The last checkpoint is safe: `trainkit resume` continues from it."
            ) from error

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            with self.detecting_lost_ranks():
                dist.all_gather_object(values, value)
        return values

    def all_sum(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_max(self, values: list[int]) -> list[int]:
        """Each value's maximum over the ranks, used to agree on stopping. It runs on the CPU, so no GPU syncs."""
        if self.size == 1:
            return values
        tensor = torch.tensor(values)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def broadcast_buffers(self, model: nn.Module) -> None:
        """Broadcast rank 0's buffers, such as running statistics, so that the model scored is the model saved."""
        for buffer in model.buffers() if self.size > 1 else ():
            dist.broadcast(buffer, src=0)

    def micro_batches(self, count: int, max_size: int | None) -> list[range]:
        """This rank's part of `count` examples, in micro-batches of at most `max_size`.

        Every rank gets the same number, because under FSDP each forward pass needs all ranks. One may be empty.
        """
        per_rank = -(-count // (self.size * max_size)) if max_size else 1
        parts = self.size * per_rank
        return [range(-(-count * n // parts), -(-count * (n + 1) // parts)) for n in range(self.rank, parts, self.size)]

    def wrap(self, model: nn.Module, parallel: str, device: torch.device, gathered_as: torch.dtype) -> nn.Module:
        """Move the model to the device, and return the module to train through: the DDP wrapper, if there is one."""
        if self.size == 1:
            return model.to(device)
        if parallel == "fsdp":
            return self._shard(model, device, gathered_as)
        # find_unused_parameters also stops DDP from rebuilding its gradient buckets after the first step.
        # Rebuilding changes the order of summation, so a resumed run would drift from an uninterrupted one.
        return nn.parallel.DistributedDataParallel(model.to(device), find_unused_parameters=True)

    def _shard(self, model: nn.Module, device: torch.device, gathered_as: torch.dtype) -> nn.Module:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(device.type, (self.size,))
        policy = MixedPrecisionPolicy(gathered_as, reduce_dtype=torch.float32, cast_forward_inputs=False)
        policy = MixedPrecisionPolicy() if gathered_as == torch.float32 else policy
        lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
        for block in reversed([block for blocks in lists for block in blocks]):  # inner ones first
            fully_shard(block, mesh=mesh, mp_policy=policy)
        fully_shard(model, mesh=mesh, mp_policy=policy)
        return model

    def norm(self, tensors: Sequence[Tensor]) -> Tensor:
        """The Euclidean norm over the full tensors, sharded or not."""
        sharded = is_sharded(tensors[0])
        parts = [tensor.to_local() for tensor in tensors] if sharded else list(tensors)  # type: ignore[attr-defined]
        norm: Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(parts)))
        return self.all_sum(norm.square()).sqrt() if sharded else norm


def no_gradient_sync(model: nn.Module) -> AbstractContextManager[None]:
    """Inside it, DDP's backward passes accumulate gradients locally, with no all-reduce."""
    return model.no_sync() if isinstance(model, nn.parallel.DistributedDataParallel) else nullcontext()


def reshard(model: nn.Module) -> None:
    """Free the full weights that FSDP gathered for forward passes that had no backward pass."""
    if hasattr(model, "reshard"):
        model.reshard()  # type: ignore[operator]
