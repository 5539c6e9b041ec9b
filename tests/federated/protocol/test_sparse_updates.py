import itertools
import zlib

import numpy as np
import pytest
from safetensors.numpy import load_file
from torch import nn

import trainkit
from tests.helpers import newest_run
from trainkit.federated.client.join import joined
from trainkit.federated.protocol.sparse import densities_of, sparsified
from trainkit.federated.protocol.updates import applied, decoded, encoded
from trainkit.federated.protocol.weights import WeightSpec
from trainkit.runs.folder import RunFolder

NONE = np.empty(0, np.float32)
SPEC = WeightSpec.of(nn.Linear(999, 100), is_mlp=False)


def test_the_largest_values_go_as_far_as_the_whole_difference_in_under_a_bit_each():
    move = np.random.default_rng(0).standard_normal(SPEC.size, np.float32)
    move[51_200:] /= 100
    form, [payload] = encoded(sparsified(move, NONE, [(0, 51_200, 0.125), (51_200, SPEC.size, 0.125)]), "sparse")
    received = applied(decoded(SPEC, form, payload, ("sparse",)), np.zeros_like(move))
    assert len(payload) < 0.8 * SPEC.size / 8
    for whole, sent in zip(np.split(move, [51_200]), np.split(received, [51_200]), strict=True):
        assert set(np.flatnonzero(sent)) == set(np.argsort(-np.abs(whole))[: len(whole) // 8])
        assert sent @ whole == pytest.approx(whole @ whole, rel=1e-4)


@pytest.mark.parametrize("values", [[0, 0, 0], [0, 0, -3], [1e-44, 0, 0], [3e38, -1, 0]])
def test_a_difference_of_nearly_all_zeros_arrives_as_it_is(values):
    move = np.array(values + [0] * 97, np.float32)
    received = applied(sparsified(move, NONE, [(0, 100, 0.2)]), np.zeros_like(move))
    np.testing.assert_allclose(received, move, rtol=1e-5, atol=1e-43 + 1e-5 * abs(move).max())


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_difference_that_is_not_finite_stays_so_for_the_gate_to_refuse(value):
    move = np.array([value] + [1] * 99, np.float32)
    assert not np.isfinite(applied(sparsified(move, NONE, [(0, 100, 0.2)]), np.zeros_like(move))).all()


@pytest.mark.parametrize("density", [0.01, 0.18, 0.9, 1])
@pytest.mark.parametrize("vocab", [10, 5000])
def test_the_spans_cover_the_parameters_and_keep_the_density_between_them(density, vocab):
    model = nn.Sequential(nn.Embedding(vocab, 90), nn.Linear(90, 900), nn.Linear(900, 90), nn.Linear(90, vocab))
    spec = WeightSpec.of(model, is_mlp=False)
    spans = densities_of(model, spec, density)
    kept = np.concatenate([np.full(end - start, fraction) for start, end, fraction in spans])
    assert len(kept) == spec.parameter_count and all(start % 256 == 0 for start, _, _ in spans)
    assert kept.mean() == pytest.approx(density, rel=0.02) and 0 < kept.min() <= kept.max() <= 1
    assert kept[0] == kept[-1] == pytest.approx(kept.max())  # the embedding and the output layer


@pytest.mark.lengthy
def test_a_sparse_round_moves_each_of_a_decoders_matrices_as_far_as_a_whole_one(job_config):
    """A step that falls short, and is made up for in later rounds, makes the outer momentum overshoot."""
    keys = ["federated.rounds=1", "federated.volunteers=2", "federated.local_steps=8", "model.width=64"]
    moves = []
    for form in ("none", "sparse"):
        run = RunFolder(trainkit.train(job_config, [*keys, f"federated.compress={form}"]).run_dir)
        start = load_file(run.path / "rounds/00000/start/model.safetensors")
        end = load_file(run.store.current().path / "model.safetensors")
        moves.append({name: (end[name] - start[name]).ravel() for name in end if end[name].ndim == 2})
    whole, sparse = moves
    reached = {name: float(sparse[name] @ move / (move @ move)) for name, move in whole.items()}
    assert reached == pytest.approx(dict.fromkeys(whole, 1), abs=0.25)


@pytest.mark.parametrize(
    "payload",
    [b"", b"not zlib", zlib.compress(bytes(10**8)), zlib.compress(b"\1" * 14_064), zlib.compress(bytes(100))],
    ids=len,
)
def test_a_damaged_or_oversized_stream_is_refused(payload):
    with pytest.raises(trainkit.InputError):
        decoded(SPEC, "sparse", memoryview(payload), ("sparse",))


def test_a_volunteer_never_downloads_the_whole_model_even_if_it_joins_late(hub, job_config, cli):
    hub.start(job_config, ["federated.compress=sparse", "federated.k=1", "federated.rounds=6", "model.width=64"])
    for _ in range(2):
        with joined(hub.link, None, "ada", [], False) as (volunteer, _):
            assert len(list(itertools.islice(volunteer.receipts(), 3))) == 3
            assert volunteer.bytes_received + volunteer.bytes_sent < newest_run().manifest["parameters"] * 4 / 2
    assert all(cli("aggregate", "--round", number, "--json").json["confirmed"] for number in range(6))
    assert newest_run().metrics()[-1]["val_loss"] < newest_run().metrics()[0]["val_loss"] - 0.1
