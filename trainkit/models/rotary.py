"""Rotary positions, and the ways in which pretrained models stretch them over a longer text."""

import math

import torch
from torch import Tensor, nn

from trainkit.config.model import ModelConfig, RopeScaling


class Rotary(nn.Module):
    inv_freq: Tensor  # radians a position, for each pair of a head's numbers

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size, theta, scaling = config.head_width, config.rope_theta, config.rope_scaling
        with torch.device("cpu"):  # no file holds these, so even a blank model has them
            inv_freq = 1.0 / theta ** (torch.arange(0, size, 2).float() / size)
            if scaling:
                inv_freq = torch.lerp(inv_freq / scaling.factor, inv_freq, _unstretched(scaling, inv_freq, theta))
        self.register_buffer("inv_freq", inv_freq, persistent=False)
        self.gain = 1.0
        if scaling and scaling.rope_type == "yarn":
            self.gain = scaling.attention_factor or 1 + 0.1 * math.log(max(1, scaling.factor))

    def forward(self, start: int, count: int) -> tuple[Tensor, Tensor]:
        """What `rotate` takes, each (count, 1, head size)."""
        angles = torch.arange(start, start + count, device=self.inv_freq.device)[:, None, None] * self.inv_freq
        cos, sin = angles.cos() * self.gain, angles.sin() * self.gain
        return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (i, i + D/2) of a head by its position's angle. `sin` is negated in its first half."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin)


def _unstretched(scaling: RopeScaling, inv_freq: Tensor, theta: float) -> Tensor:
    """For each pair, from 0 (slowed by the whole factor) to 1 (as it was). Pairs that turn often are left alone."""
    if scaling.rope_type == "linear":
        return torch.zeros_like(inv_freq)
    laps = scaling.original_max_position_embeddings / (2 * math.pi)  # in the original context, at speed 1
    if scaling.rope_type == "llama3":
        few, many = scaling.low_freq_factor, scaling.high_freq_factor
        return ((laps * inv_freq - few) / (many - few)).nan_to_num(1.0).clamp(0, 1)
    # YaRN's ramp is straight in the pairs' index, between the pairs that make beta_fast and beta_slow turns.
    first, last = (len(inv_freq) * math.log(laps / n, theta) for n in (scaling.beta_fast or 32, scaling.beta_slow or 1))
    if scaling.truncate is not False:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(inv_freq) - 1)
    return 1 - ((torch.arange(len(inv_freq)) - first) / (last - first or 1e-3)).clamp(0, 1)
