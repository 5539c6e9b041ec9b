"""The processes that train one run together, on `torch.distributed`. One process alone is a group of one."""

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
from trainkit.training.sharding import is_sharded

T = TypeVar("T")
PATIENCE = timedelta(minutes=30)  # how long a rank waits for a silent one; rank 0 may be saving a large model


class RankLost(TrainkitError):
    """Another process of the run has gone."""


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among those on this machine
    local_size: int = 1

    @staticmethod
    def from_environment() -> "Ranks":
        """As torchrun describes this process."""
        if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            return Ranks()
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        return Ranks(rank, size, int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))

    @contextmanager
    def connected(self, store: "dist.Store", device: torch.device) -> Iterator[None]:
        """Join the others. Tensors on a GPU travel by NCCL, and those on the CPU by gloo."""
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        with self.noticing_loss():
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=PATIENCE)
            try:
                yield
                self.largest([0])  # nobody hangs up while another still has something to receive
            except BaseException:
                if device.type != "cuda":  # NCCL would wait for the rank that is gone
                    dist.destroy_process_group()
                raise
        dist.destroy_process_group()

    @contextmanager
    def noticing_loss(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
                raise
            raise RankLost(
                f"Rank {self.rank} has lost contact with another rank, which died or cannot be reached. "
                "The last checkpoint is safe: `trainkit resume` continues from it."
            ) from error

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def largest(self, values: list[int]) -> list[int]:
        """Each value's maximum over the ranks: how they agree to stop. It goes by the CPU, so no GPU waits."""
        if self.size == 1:
            return values
        tensor = torch.tensor(values)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def align_buffers(self, model: nn.Module) -> None:
        """Give every rank rank 0's running statistics: they are the ones saved, so they are the ones to score."""
        for buffer in model.buffers() if self.size > 1 else ():
            dist.broadcast(buffer, src=0)

    def share(self, count: int, most: int | None) -> list[range]:
        """This rank's part of `count` examples, in pieces of at most `most`.

        Every rank gets as many pieces, because under FSDP each forward pass needs them all. A piece may be empty.
        """
        rounds = -(-count // (self.size * most)) if most else 1
        pieces = self.size * rounds
        return [
            range(-(-count * n // pieces), -(-count * (n + 1) // pieces)) for n in range(self.rank, pieces, self.size)
        ]

    def spread(self, model: nn.Module, parallel: str, device: torch.device) -> nn.Module:
        """Put the model on the device, and give the module through which training passes should go."""
        if self.size == 1:
            return model.to(device)
        if parallel == "fsdp":
            return self._shard(model, device)
        # Looking for unused parameters also stops DDP from regrouping the gradients after its first step.
        # Regrouping changes the order of the sums, so a resumed run would drift from an unbroken one.
        return nn.parallel.DistributedDataParallel(model.to(device), find_unused_parameters=True)

    def _shard(self, model: nn.Module, device: torch.device) -> nn.Module:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device.type, (self.size,))
        lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
        for block in reversed([block for blocks in lists for block in blocks]):  # inner ones first
            fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh)
        return model

    def norm(self, tensors: Sequence[Tensor]) -> Tensor:
        """The Euclidean norm over whole tensors, sharded or not."""
        sharded = is_sharded(tensors[0])
        parts = [tensor.to_local() for tensor in tensors] if sharded else list(tensors)  # type: ignore[attr-defined]
        norm: Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(parts)))
        return self.total(norm.square()).sqrt() if sharded else norm


def holding_gradients(model: nn.Module) -> AbstractContextManager[None]:
    """Within it, backward passes add to the local gradients and send nothing."""
    return model.no_sync() if isinstance(model, nn.parallel.DistributedDataParallel) else nullcontext()


def settle(model: nn.Module) -> None:
    """After passes with no backward, let go of the whole weights that FSDP gathered for them."""
    if hasattr(model, "reshard"):
        model.reshard()  # type: ignore[operator]
