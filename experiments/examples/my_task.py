"""A task that is neither text nor labels: denoising a wave.

trainkit run experiments/examples/my_task.yaml
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

import trainkit

Batch = tuple[Tensor, ...]


class Task(trainkit.Task):
    train_size, val_size = 2000, 200

    def __init__(self, noise: float = 0.5, length: int = 64) -> None:
        """The arguments come from `args`."""
        frequency, phase = torch.rand(2, self.train_size + self.val_size, 1, 1)
        self.waves = torch.sin((0.1 + 0.3 * frequency) * torch.arange(length) + 6.28 * phase)  # (examples, 1, length)
        self.noise = noise
        self.val_noise = noise * torch.randn(self.val_size, 1, length)

    def build_model(self) -> nn.Module:
        return nn.Sequential(nn.Conv1d(1, 16, 9, padding=4), nn.GELU(), nn.Conv1d(16, 1, 9, padding=4))

    def train_batch(self, indices: Sequence[int], epochs: Sequence[int]) -> Batch:
        clean = self.waves[list(indices)]
        return clean + self.noise * torch.randn_like(clean), clean  # fresh noise each time, and still an exact resume

    def val_batch(self, indices: Sequence[int]) -> Batch:
        clean = self.waves[self.train_size :][list(indices)]
        return clean + self.val_noise[list(indices)], clean

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, int]:
        """A sum and a count, so that the metrics do not depend on how a batch is split."""
        noisy, clean = batch
        return (model(noisy) - clean).square().sum(), clean.numel()

    def measure(self, model: nn.Module, batch: Batch) -> dict[str, Tensor | float]:
        """Optional. Each further sum is divided by the count, and reported as `val_<name>`."""
        noisy, clean = batch
        error = model(noisy) - clean
        return {"loss": error.square().sum(), "mae": error.abs().sum(), "count": clean.numel()}

    def predict_file(self, model: nn.Module, path: Path) -> list[dict[str, list[float]]]:
        """Optional, for `trainkit predict`. Here the file has one noisy wave on each line."""
        device = next(model.parameters()).device
        waves = [torch.tensor([[float(cell) for cell in line.split()]]) for line in path.read_text().splitlines()]
        return [{"clean": model(wave[None].to(device))[0, 0].tolist()} for wave in waves]
