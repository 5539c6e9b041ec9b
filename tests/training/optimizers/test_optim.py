import copy
import math

import pytest
import torch
from torch import nn

from trainkit import cosine_lr, make_adamw
from trainkit.config.optim import OptimConfig
from trainkit.training.optimizers import muon
from trainkit.training.optimizers.optim import Optimizer
from trainkit.training.optimizers.schedules import lr_factor


def test_the_cosine_schedule_is_as_worked_out_by_hand():
    rates = [cosine_lr(step, 10, 110, 2.0) for step in (0, 9, 10, 60, 110, 500)]
    assert rates == pytest.approx([0.2, 2.0, 2.0, 1.1, 0.2, 0.2])


def test_a_constant_learning_rate_then_linear_decay():
    config = OptimConfig(schedule="linear", warmup=2, decay_fraction=0.5, min_ratio=0)
    assert [lr_factor(config, step, 8) for step in range(8)] == [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("schedule", ["cosine", "linear", "constant"])
@pytest.mark.parametrize("warmup", [0, 10, 20])
def test_learning_rates_stay_finite_whatever_the_warm_up(schedule, warmup):
    config = OptimConfig(schedule=schedule, warmup=warmup)
    assert all(0 < lr_factor(config, step, 10) <= 1 and 0 < cosine_lr(step, warmup, 10, 1) <= 1 for step in range(25))


def side_by_side(config, make_oracles):
    """The weights after five updates on the same gradients: ours, and those of torch's optimizers."""
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 24), nn.Linear(24, 8), nn.Linear(8, 8), nn.Linear(8, 9))
    theirs = copy.deepcopy(ours)
    optimizer, oracles = Optimizer(ours, config), make_oracles(theirs)
    for _ in range(5):
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        optimizer.update(1.0)
        for oracle in oracles:
            oracle.step()
    return ours.state_dict(), theirs.state_dict()


def test_adamw_is_bit_for_bit_the_public_make_adamw():
    weights = side_by_side(
        OptimConfig(lr=0.1, weight_decay=0.5), lambda model: [make_adamw(model.parameters(), 0.1, 0.5)]
    )
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_head_lr_is_the_rate_of_the_last_linear_layer_alone():
    def oracles(model):
        return [make_adamw(model[:-1].parameters(), 0.1, 0.5), make_adamw(model[-1].parameters(), 0.7, 0.5)]

    weights = side_by_side(OptimConfig(lr=0.1, head_lr=0.7, weight_decay=0.5), oracles)
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_make_adamw_decays_matrices_alone():
    layer = nn.Linear(2, 2)
    before = copy.deepcopy(layer)
    layer.weight.grad, layer.bias.grad = torch.zeros(2, 2), torch.zeros(2)
    make_adamw(layer.parameters(), lr=0.1, weight_decay=0.5).step()
    torch.testing.assert_close((layer.weight, layer.bias), (before.weight * 0.95, before.bias))


def test_sgd_is_torchs():
    config = OptimConfig(kind="sgd", lr=0.1, momentum=0.9)
    torch.testing.assert_close(
        *side_by_side(config, lambda model: [torch.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True)])
    )


@pytest.mark.parametrize("bfloat16", [False, True])
def test_muon_is_torchs_on_hidden_matrices_with_adamw_on_the_rest(monkeypatch, bfloat16):
    def oracles(model):
        rest = [model[4].weight, *(layer.bias for layer in model[1:])]
        groups = [{"params": [model[0].weight], "lr": 0.3}, {"params": rest, "lr": 0.05}]
        return [
            torch.optim.Muon([layer.weight for layer in model[1:4]], lr=0.1, weight_decay=0.2, momentum=0.9),
            torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0),
        ]

    monkeypatch.setattr(muon, "has_fast_bfloat16", lambda _: bfloat16)
    config = OptimConfig(kind="muon", lr=0.1, weight_decay=0.2, embedding_lr=0.3)
    torch.testing.assert_close(*side_by_side(config, oracles), atol=0.01, rtol=0)  # torch's works in bfloat16


def test_orthogonalising_keeps_the_directions_and_equalises_the_singular_values():
    torch.manual_seed(0)
    stack = torch.randn(3, 16, 48) * torch.tensor([1e-4, 1, 1e4])[:, None, None]
    left, _, right = torch.linalg.svd(stack, full_matrices=False)
    sizes = left.mT @ muon.orthogonalise(stack, 5) @ right.mT
    diagonal = sizes.diagonal(dim1=1, dim2=2)
    assert 0.6 < diagonal.min() < diagonal.max() < 1.25
    assert (sizes - torch.diag_embed(diagonal)).abs().max() < 0.05
    assert math.isfinite(muon.orthogonalise(torch.zeros(1, 2, 2), 5).sum())
