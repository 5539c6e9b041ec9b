import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainkit import InputError, TokenBin
from trainkit.data import order
from trainkit.data.text.bins import write_bin


@pytest.mark.parametrize(("ids", "width"), [([0, 65535, 1], 2), ([65535, 65536, 69999], 4)])
def test_ids_come_back_exactly_in_the_width_that_they_need(ids, width):
    write_bin(Path("a.bin"), [np.array(ids)], vocab_size=max(ids) + 1)
    [(inputs, targets)] = TokenBin("a.bin", 2).sequential_batches(4, "cpu")
    assert (inputs.tolist(), targets.tolist(), inputs.dtype) == ([ids[:2]], [ids[1:]], torch.int64)
    assert Path("a.bin").stat().st_size == 3 * width


def test_sequential_windows_do_not_overlap_and_leave_no_whole_one_out():
    np.arange(21, dtype="<u2").tofile("a.bin")
    tokens = TokenBin("a.bin", 4)
    batches = list(tokens.sequential_batches(2, "cpu"))
    assert (len(tokens), [len(inputs) for inputs, _ in batches]) == (21, [2, 2, 1])
    assert torch.cat([targets for _, targets in batches]).flatten().tolist() == list(range(1, 21))
    assert len(list(tokens.sequential_batches(2, "cpu", max_batches=1))) == 1


def test_random_windows_reach_both_ends_and_follow_from_seed_and_step():
    np.arange(10, dtype="<u2").tofile("a.bin")
    tokens = TokenBin("a.bin", 4)
    first, second = itertools.islice(tokens.batches(100, 1, "cpu"), 2)
    assert set(first[0][:, 0].tolist()) == set(range(6))
    assert torch.equal(first[1], first[0] + 1)
    assert torch.equal(next(tokens.batches(100, 1, "cpu", start_step=1))[0], second[0])
    assert not torch.equal(next(tokens.batches(100, 2, "cpu"))[0], first[0])


def test_a_bin_that_is_short_or_cut_is_refused():
    write_bin(Path("a.bin"), [np.arange(64)], vocab_size=64)
    with pytest.raises(InputError, match="1 too few"):
        TokenBin("a.bin", 64)
    Path("a.bin").write_bytes(bytes(100))
    with pytest.raises(InputError, match="cut short"):
        TokenBin("a.bin", 4)


@given(examples=st.integers(1, 5000), batch=st.integers(20, 5000), seed=st.integers(0, 99))
def test_every_example_is_used_once_in_each_epoch(examples, batch, seed):
    draws = [order.batch_indices(seed, step, batch, examples) for step in range(2 * examples // batch + 1)]
    indices, epochs = (np.concatenate(parts) for parts in zip(*draws, strict=True))
    assert sorted(indices[epochs == 0]) == sorted(indices[epochs == 1]) == list(range(examples))


def test_the_order_is_shuffled_anew_for_each_epoch_and_seed():
    orders = [
        np.arange(1000),
        *(order.batch_indices(seed, epoch, 1000, 1000)[0] for seed in (0, 1) for epoch in (0, 1)),
    ]
    assert np.abs(np.corrcoef(orders) - np.eye(5)).max() < 0.12
