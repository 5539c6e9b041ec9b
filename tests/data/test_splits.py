from hypothesis import given
from hypothesis import strategies as st

from trainkit.data.splits import FractionSplit, Unsplit


@given(st.lists(st.sampled_from("abc"), min_size=4, max_size=80), st.floats(0.05, 0.95))
def test_the_split_loses_no_row_and_takes_its_share_of_each_class(labels, fraction):
    train, val = FractionSplit(fraction).divide(Unsplit(labels, None))
    assert sorted([*train, *val]) == list(range(len(labels)))
    for label in set(labels):
        held = sum(labels[row] == label for row in val)
        assert abs(held - fraction * labels.count(label)) <= 1
        assert held < labels.count(label)
