import itertools
import zlib

import numpy as np
import pytest
from torch import nn

import trainkit
from tests.helpers import newest_run
from trainkit.federated.client.join import joined
from trainkit.federated.protocol.updates import applied, compressed, decoded, encoded
from trainkit.federated.protocol.weights import WeightSpec

NONE = np.empty(0, np.float32)
SPEC = WeightSpec.of(nn.Linear(999, 100), is_mlp=False)


def test_only_the_largest_are_sent_and_error_feedback_loses_nothing():
    base = sent = residual = np.zeros(SPEC.size, np.float32)
    moves = np.random.default_rng(0).standard_normal((5, SPEC.size), np.float32)
    for move in moves:
        largest = np.argsort(-np.abs(move + residual))[:5000]
        update, residual = compressed(move + residual, NONE, 0.05)
        form, [payload] = encoded(update, "sparse")
        received = applied(decoded(SPEC, form, payload, ("sparse",)), base)
        assert set(np.flatnonzero(received)) == set(largest) and len(payload) < 4 * SPEC.size / 60
        sent = sent + received
    np.testing.assert_allclose(sent + residual, moves.sum(0), atol=1e-5)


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
