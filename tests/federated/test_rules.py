import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from trainkit.base.errors import InputError
from trainkit.federated.aggregators import combine, shares
from trainkit.federated.outer_muon import orthogonalised
from trainkit.federated.updates import applied, compressed, decoded, encoded
from trainkit.federated.weights import Layout
from trainkit.federated.wire import sign
from trainkit.web.framing import pack, unpack

PLAIN = {"aggregator": "mean", "trim": 0.25, "outer_lr": 1, "outer_momentum": 0, "compress": "none"}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
HEADERS = st.dictionaries(st.text(), JSON, max_size=4)


def vector(*values):
    return np.array(values, np.float32)


@given(HEADERS, st.binary())
def test_a_packed_message_comes_back_as_it_went(header, payload):
    assert unpack(pack(header, payload)) == (header, payload)


@settings(max_examples=300)
@given(st.binary(max_size=30) | st.builds(lambda n, text: struct.pack("<I", n) + text, st.integers(0, 12), st.binary()))
def test_any_bytes_are_a_header_and_a_payload_or_are_refused(message):
    try:
        header, payload = unpack(message)
    except InputError:
        return
    assert isinstance(header, dict) and payload == message[4 + struct.unpack("<I", message[:4])[0] :]


@given(HEADERS, st.data())
def test_a_message_cut_inside_its_header_is_refused(header, data):
    message = pack(header)
    with pytest.raises(InputError):
        unpack(message[: data.draw(st.integers(0, len(message) - 1))])


@pytest.mark.parametrize(
    "header", [b"[" * 200_000, b"[]", b"\xff{}", b'{"a":' + b"9" * 5000 + b"}", b" " * 2**21 + b"{}"]
)
def test_a_hostile_header_is_refused(header):
    with pytest.raises(InputError):
        unpack(struct.pack("<I", len(header)) + header)


def test_the_signature_is_the_one_that_openssl_gives():
    # printf '%s' '{"a":"\u00e9","b":[1,0.5]}' | openssl dgst -sha256 -hmac key
    assert sign("key", {"b": [1, 0.5], "a": "é"}) == "c5ada3a27c7515b6ad16012b8346d74acf8c8b6a92df7a3b4cb78684c821fa60"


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


@given(st.integers(1, 700), st.floats(0, 1e6), st.integers(0, 99))
def test_with_error_feedback_nothing_is_lost_over_the_rounds(size, scale, seed):
    moves = (scale * np.random.default_rng(seed).standard_normal((6, size))).astype(np.float32)
    total = residual = np.zeros(size, np.float32)
    for move in moves:
        update, residual = compressed(move + residual, vector())
        total = applied(update, total)
    assert np.abs(total - moves.sum(0)).max() <= np.abs(moves).max() / 240 + 1e-36  # half a level, and not six halves


def test_parameters_are_sent_first_then_statistics_and_nothing_else():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    model[2].requires_grad_(False)
    model.register_buffer("mask", torch.tensor([-torch.inf]))
    layout = Layout.of(model, is_mlp=False)
    names = ["0.weight", "0.bias", "1.weight", "1.bias", "1.running_mean", "1.running_var"]
    assert ([part.name for part in layout.parts], layout.trained, layout.size) == (names, 15, 21)
    update, _ = compressed(np.ones(15, np.float32), np.arange(6, dtype=np.float32))
    parsed = decoded(layout, "int8", memoryview(b"".join(encoded(update, "int8")[1])), ("int8",))
    assert applied(parsed, np.ones(21, np.float32)).tolist() == [2] * 15 + list(range(6))
