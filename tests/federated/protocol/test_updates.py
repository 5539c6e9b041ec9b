import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from trainkit.federated.protocol.updates import applied, compressed, decoded, encoded
from trainkit.federated.protocol.weights import WeightSpec


@given(st.integers(1, 700), st.floats(0, 1e6), st.integers(0, 99))
def test_with_error_feedback_nothing_is_lost_over_the_rounds(size, scale, seed):
    moves = (scale * np.random.default_rng(seed).standard_normal((6, size))).astype(np.float32)
    total = residual = np.zeros(size, np.float32)
    for move in moves:
        update, residual = compressed(move + residual, np.empty(0, np.float32))
        total = applied(update, total)
    assert np.abs(total - moves.sum(0)).max() <= np.abs(moves).max() / 240 + 1e-36  # half a level, and not six halves


def test_parameters_are_sent_first_then_statistics_and_nothing_else():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    model[2].requires_grad_(False)
    model.register_buffer("mask", torch.tensor([-torch.inf]))
    spec = WeightSpec.of(model, is_mlp=False)
    names = ["0.weight", "0.bias", "1.weight", "1.bias", "1.running_mean", "1.running_var"]
    assert ([part.name for part in spec.tensors], spec.parameter_count, spec.size) == (names, 15, 21)
    update, _ = compressed(np.ones(15, np.float32), np.arange(6, dtype=np.float32))
    parsed = decoded(spec, "int8", memoryview(b"".join(encoded(update, "int8")[1])), ("int8",))
    assert applied(parsed, np.ones(21, np.float32)).tolist() == [2] * 15 + list(range(6))
