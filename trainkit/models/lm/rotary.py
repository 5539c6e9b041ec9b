"""Rotary position embeddings (RoPE), with linear, Llama 3 and YaRN scaling for longer contexts."""

import math

import torch
from torch import Tensor, nn

from trainkit.config.model import ModelConfig, RopeScaling


class Rotary(nn.Module):
    inv_freq: Tensor  # radians per position, for each pair of a head's dimensions

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        size = config.head_width
        theta = config.rope_theta
        scaling = config.rope_scaling
        with torch.device("cpu"):  # no checkpoint stores these, so a model on the meta device needs them too
            inv_freq = 1.0 / theta ** (torch.arange(0, size, 2).float() / size)
            if scaling:
                inv_freq = torch.lerp(inv_freq / scaling.factor, inv_freq, _unscaled_weight(scaling, inv_freq, theta))
        self.register_buffer("inv_freq", inv_freq, persistent=False)
        self.attention_factor = 1.0
        if scaling and scaling.rope_type == "yarn":
            growth = 0.1 * math.log(max(1, scaling.factor))
            factor = 1 + growth
            if scaling.mscale and scaling.mscale_all_dim:
                factor = (1 + scaling.mscale * growth) / (1 + scaling.mscale_all_dim * growth)
            self.attention_factor = scaling.attention_factor or factor

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The cos and sin that `rotate` takes, each (positions, 1, head size)."""
        angles = positions[:, None, None] * self.inv_freq
        cos = angles.cos() * self.attention_factor
        sin = angles.sin() * self.attention_factor
        return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each pair (i, i + D/2) of a head by its position's angle. `sin` is negated in its first half."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin)


def _unscaled_weight(scaling: RopeScaling, inv_freq: Tensor, theta: float) -> Tensor:
    """For each frequency, from 0 (divided by the full factor) to 1 (unscaled). High frequencies stay unscaled."""
    if scaling.rope_type == "linear":
        return torch.zeros_like(inv_freq)
    rotations = scaling.original_max_position_embeddings / (2 * math.pi)  # over the original context, at inv_freq 1
    if scaling.rope_type == "llama3":
        low = scaling.low_freq_factor
        high = scaling.high_freq_factor
        return ((rotations * inv_freq - low) / (high - low)).nan_to_num(1.0).clamp(0, 1)
    # YaRN's ramp is linear in the pair's index, between the pairs that make beta_fast and beta_slow rotations.
    first = len(inv_freq) * math.log(rotations / (scaling.beta_fast or 32), theta)
    last = len(inv_freq) * math.log(rotations / (scaling.beta_slow or 1), theta)
    if scaling.truncate is not False:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * len(inv_freq) - 1)
    return 1 - ((torch.arange(len(inv_freq)) - first) / (last - first or 1e-3)).clamp(0, 1)
