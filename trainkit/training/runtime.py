"""Where and how a process computes: device, threads and precision. They follow from the config and the hardware."""

import os
import random
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainkit.base.devices import device_name, has_fast_bfloat16, pick_device
from trainkit.base.errors import InputError
from trainkit.config.schema import Config
from trainkit.training.ranks import Ranks

COMPUTE = threading.RLock()  # torch's RNG and settings are global, so only one thread trains at a time
BFLOAT16_FROM_WIDTH = 256  # on a CPU; in a narrower model the casts cost more than the faster matmuls save


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    threads: int
    precision: str
    ranks: Ranks
    deterministic: bool

    @staticmethod
    def choose(config: Config, ranks: Ranks) -> "Runtime":
        device = _device(config, ranks)
        threads = config.train.threads or max(1, torch.get_num_threads() // _ranks_sharing_threads(ranks))
        # Eager CPU kernels are deterministic already, and mps cannot be.
        needs_flag = device.type == "cuda" or config.train.compile
        return Runtime(device, threads, _precision(config, device), ranks, config.train.deterministic and needs_flag)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.precision)
        return dtype

    def describe(self) -> dict[str, Any]:
        """All that a run's exact result depends on, beside its config and its data."""
        return {
            "device": self.device.type,
            "hardware": device_name(self.device),
            "threads": self.threads,
            "ranks": self.ranks.size,
            "precision": self.precision,
            "torch": str(torch.__version__),
        }

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Apply torch's global settings, and restore them afterwards, since the caller may be a notebook."""
        with ExitStack() as undo:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.threads)
            if self.deterministic and not torch.are_deterministic_algorithms_enabled():
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                undo.callback(torch.use_deterministic_algorithms, False)
                torch.use_deterministic_algorithms(True)
                settings: Any = torch.utils.deterministic  # by default it fills every new tensor with NaN
                undo.callback(setattr, settings, "fill_uninitialized_memory", settings.fill_uninitialized_memory)
                settings.fill_uninitialized_memory = False
            if self.device.type == "cuda":  # cuDNN's attention makes a new plan for every length
                undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
                torch.backends.cuda.enable_cudnn_sdp(False)
            if self.device.type == "cuda" and self.device.index is not None:
                undo.enter_context(torch.cuda.device(self.device))
            yield

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "float32":
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype)

    def seed_all(self, seed: int) -> None:
        """Seed torch, and also Python's and NumPy's generators, which a user's task may use."""
        random.seed(seed)
        np.random.seed(seed % 2**32)
        self.seed(seed)

    def seed(self, seed: int) -> None:
        """Seed the generators that dropout uses. `torch.manual_seed` would visit every backend, which is slow."""
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        elif self.device.type == "mps":
            torch.mps.manual_seed(seed)


def _ranks_sharing_threads(ranks: Ranks) -> int:
    """How many ranks share torch's default thread count. OMP_NUM_THREADS, if set, is already per rank."""
    return 1 if "OMP_NUM_THREADS" in os.environ else ranks.local_size


def _device(config: Config, ranks: Ranks) -> torch.device:
    device = pick_device(config.device)
    if ranks.size == 1 or device.type == "cpu":
        return device
    if device.type == "mps" or device.index is not None:
        raise InputError(
            f"Several ranks cannot share the device {device}. Set device=cpu, or device=cuda for one GPU per rank."
        )
    if not torch.distributed.is_nccl_available():
        raise InputError("Several GPUs need NCCL, which this torch build lacks, as on Windows. Use one GPU, or WSL.")
    if ranks.local_size > torch.cuda.device_count():
        raise InputError(
            f"{ranks.local_size} ranks need a GPU each, and this machine has {torch.cuda.device_count()}. "
            "Start fewer ranks, or set device=cpu."
        )
    return torch.device("cuda", ranks.local_rank)


def _precision(config: Config, device: torch.device) -> str:
    if config.train.precision != "auto":
        return config.train.precision
    if device.type == "cuda":
        return "bfloat16" if has_fast_bfloat16(device) else "float16"
    is_wide = config.model.to_dict().get("width", 0) >= BFLOAT16_FROM_WIDTH
    return "bfloat16" if is_wide and has_fast_bfloat16(device) else "float32"
