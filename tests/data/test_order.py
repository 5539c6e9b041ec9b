import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trainkit.data import order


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
