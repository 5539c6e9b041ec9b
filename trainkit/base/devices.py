"""Choosing a torch device, and querying its memory and features."""

import functools
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import torch

from trainkit.base import machine
from trainkit.base.console import say
from trainkit.base.errors import InputError

DTYPES = ("float32", "bfloat16", "float16")


def pick_device(pref: str | torch.device = "auto") -> torch.device:
    """The requested device; "auto" tries cuda, mps, then cpu. An unavailable device is an error, with no fallback."""
    has_cuda = pref != "cpu" and torch.cuda.is_available()  # device_count includes GPUs whose driver is too old
    found = {"cuda": has_cuda and torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if pref == "auto":
        if not any(found[kind] for kind in ("cuda", "mps")):
            _say_why_no_gpu()
        return torch.device(next(kind for kind, number in found.items() if number))
    kind, _, index = str(pref).partition(":")
    if kind not in found or (index and not index.isdecimal()):
        raise InputError(f"There is no device called {str(pref)!r}. Use auto, cpu, mps, cuda or cuda:N.")
    if int(index or 0) >= found[kind]:
        reason = _why_no_gpu() if kind == "cuda" and not has_cuda else None
        raise InputError(
            f"The device {pref} is not available: torch {torch.__version__} finds {found[kind] or 'none'} of that "
            f"kind here. {reason or 'Use auto to take the best device of this machine.'}"
        )
    return torch.device(pref)


@functools.cache
def _say_why_no_gpu() -> None:
    if reason := _why_no_gpu():
        say(f"note   Using the CPU. {reason}")


def _why_no_gpu() -> str | None:
    """None if the driver lists no GPU either."""
    try:
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        listed = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout
        name, driver = listed.splitlines()[0].rsplit(", ", 1)
    except (OSError, subprocess.SubprocessError, IndexError, ValueError):
        return None
    visible, install = os.environ.get("CUDA_VISIBLE_DEVICES"), "Install another build from https://pytorch.org"
    if torch.version.cuda is None:
        reason = f"torch {torch.__version__} was built without CUDA. {install}"
    elif visible is not None and not re.match(r"\d|GPU-|MIG-", visible):
        reason = f"CUDA_VISIBLE_DEVICES is {visible!r}, which hides it. Unset that."
    else:
        reason = (
            f"torch's CUDA {torch.version.cuda} does not start on the driver {driver}, which may be too old. {install}"
        )
    return f"nvidia-smi lists {name}, but {reason}"


def sync(device: str | torch.device) -> None:
    """Wait for the work queued on the device, as one must before reading a clock."""
    device = torch.device(device)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def peak_memory_bytes(device: str | torch.device) -> int:
    """Peak memory: of tensors on cuda, of the process on cpu. mps tracks no peak, so it returns the current use."""
    device = torch.device(device)
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    return machine.peak_process_memory()


def total_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    import psutil

    return psutil.virtual_memory().total


def free_memory_bytes(device: torch.device) -> int:
    """On the CPU, this is capped at the container's memory limit."""
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0])
    import psutil

    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no cgroup, or "max"
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{cpu_features().get('cpu_name', 'CPU')} ({torch.backends.cpu.get_cpu_capability()})"


@functools.cache
def cpu_features() -> dict[str, object]:
    if hasattr(torch.cpu, "get_capabilities"):
        return dict(torch.cpu.get_capabilities())
    # Older versions of torch do not name the CPU, and have only private tests for its features.
    info, tests = Path("/proc/cpuinfo"), torch._C._cpu
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    names = {"avx2": "avx2", "avx512_f": "avx512", "avx512_bf16": "avx512_bf16", "amx_bf16": "amx_tile"}
    features = {key: getattr(tests, f"_is_{test}_supported")() for key, test in names.items()}
    return features | ({"cpu_name": name[1]} if name else {})


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has native bfloat16 matmuls. Emulated ones are many times slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(cpu_features().get("avx512_bf16") or cpu_features().get("amx_bf16"))


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a batch to the device. From pinned memory the copy overlaps the GPU's work."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
