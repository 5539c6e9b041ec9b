"""A mixture of experts, in place of the built-in decoder's MLP: model.mlp=my_mlp.py:Experts"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Experts(nn.Module):
    """Each token takes the output of one expert. For brevity, every expert is computed."""

    def __init__(self, width: int, mlp_width: int, experts: int = 4, balance: float = 0.01) -> None:
        """trainkit passes `width` and `mlp_width`. The others come from `model.mlp_args`."""
        super().__init__()
        self.balance = balance
        self.router = nn.Linear(width, experts)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, mlp_width), nn.GELU(), nn.Linear(mlp_width, width)) for _ in range(experts)
        )

    def forward(self, x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        shares = self.router(x).softmax(-1)  # (batch, time, experts)
        is_chosen = F.one_hot(shares.argmax(-1), len(self.experts)).to(shares.dtype)
        outputs = torch.stack([expert(x) for expert in self.experts], dim=-1)
        load = is_chosen.mean((0, 1))
        aux_loss = self.balance * len(self.experts) * (load * shares.mean((0, 1))).sum()
        return (outputs * (shares * is_chosen)[:, :, None]).sum(-1), {"aux_loss": aux_loss, "busiest": load.max()}
