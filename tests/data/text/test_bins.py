import itertools
from pathlib import Path

import numpy as np
import pytest
import torch

from trainkit import InputError, TokenBin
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
