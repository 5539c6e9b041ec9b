import numpy as np
import pytest
import torch

from trainkit.config.federated import FederatedConfig
from trainkit.federated.rounds.aggregators import combine, shares
from trainkit.federated.rounds.outer_muon import orthogonalised

PLAIN = {"aggregator": "mean", "trim": 0.25, "outer_lr": 1, "outer_momentum": 0, "compress": "none"}


def vector(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("aggregator", "moves", "expected"),
    [
        ("mean", [1, 2, 3, 100], (1 + 2 + 3 + 3 * 100) / 6),
        ("median", [1, 2, 3, 4], 2.5),
        ("median", [1, 2, 4, 100], 2),  # 100 is dropped first: it lies over twice the median distance away
        ("trimmed_mean", [1, 2, 4, -3], 1.5),
        ("trimmed_mean", [1, 2, 6, 100], 3),
        ("clip", [1, 2, 4, -5], (1 + 2 + 3 - 3 * 3) / 6),
        ("clip", [1, 2, 4, 100], (1 + 2 + 3) / 3),
    ],
)
def test_aggregators_give_what_a_hand_calculation_does(aggregator, moves, expected):
    factors = shares(aggregator, [1, 1, 1, 3], [abs(move) for move in moves])
    outcome = combine(
        PLAIN | {"aggregator": aggregator}, vector(10), 1, [vector(10 + move) for move in moves], factors, {}
    )
    assert outcome.weights[0] == pytest.approx(10 + expected)


def test_the_outer_step_is_torchs_nesterov_and_leaves_buffers_to_the_plain_aggregate():
    theirs, ours, outer = torch.tensor([1.0], requires_grad=True), vector(1, 5), {}
    optimizer = torch.optim.SGD([theirs], lr=0.7, momentum=0.6, nesterov=True)
    for move in (0.5, -0.25, 2.0):
        theirs.grad = torch.tensor([-move])
        optimizer.step()
        outcome = combine(PLAIN | {"outer_lr": 0.7, "outer_momentum": 0.6}, ours, 1, [ours + move], [1], outer)
        ours, outer = outcome.weights, outcome.outer
    assert ours.tolist() == pytest.approx([theirs.item(), 7.25])


@pytest.mark.parametrize("shape", [(24, 300), (300, 24)])
def test_the_outer_muon_step_has_the_singular_vectors_and_the_norm_of_the_nesterov_step(shape):
    move = (np.random.default_rng(0).standard_normal(shape) * np.geomspace(1, 20, shape[0])[:, None]).astype(np.float32)
    update, rule = np.r_[vector(3), move.ravel()], PLAIN | {"muon_matrices": [[1, 1 + move.size, shape[0]]]}
    weights = combine(rule, np.zeros_like(update), len(update), [update], [1], {}).weights
    left, _, right = np.linalg.svd(move, full_matrices=False)
    values = left.T @ weights[1:].reshape(shape) @ right.T
    assert values == pytest.approx(np.diag(np.diag(values)), abs=1e-3 * float(values.max()))
    assert np.diag(values).max() < 1.8 * np.diag(values).min()
    assert (weights[0], np.linalg.norm(weights[1:])) == pytest.approx((3, np.linalg.norm(move)))


def test_the_outer_muon_step_does_not_depend_on_the_order_of_its_sums():
    draws = np.random.default_rng(0)
    move, order = draws.standard_normal((200, 900), np.float32), np.ix_(draws.permutation(200), draws.permutation(900))
    plain, shuffled = (orthogonalised(matrix.ravel(), 200).reshape(200, 900) for matrix in (move, move[order]))
    assert plain[order].tobytes() == shuffled.tobytes()
    assert not orthogonalised(np.zeros(6, np.float32), 2).any()


def test_the_momentum_ramps_up_and_down():
    rules = FederatedConfig(rounds=8, outer_momentum=0.8, momentum_schedule="ramp")
    assert [rules.momentum_in(n) for n in range(8)] == pytest.approx([0, 0.2, 0.4, 0.6, 0.8, 0.8, 0.4, 0])
