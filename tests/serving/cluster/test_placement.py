import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainkit.serving.cluster.placement import HEAD, DoesNotFit, Sizes, place


@given(st.integers(1, 40), st.lists(st.integers(1, 300), max_size=6), st.integers(5, 300))
def test_spans_cover_the_layers_in_order_and_fit(layers, memories, head_memory):
    sizes, workers = Sizes(layers, 7, 3, 5), {f"w{n}": memory for n, memory in enumerate(memories)}
    room = sum(memory // 10 for memory in memories)
    if room + (head_memory - 5) // 10 < layers:
        with pytest.raises(DoesNotFit, match=f"{layers - 1} \\("):
            place(sizes, workers, head_memory)
        return
    spans = place(sizes, workers, head_memory)
    assert [layer for span in spans.values() for layer in span] == list(range(layers))
    assert all(10 * len(span) <= workers.get(name, head_memory - 5) for name, span in spans.items())
    assert len(spans.get(HEAD, ())) == max(0, layers - room)


def test_spans_follow_the_memory():
    assert place(Sizes(12, 1, 0, 0), {"a": 100, "b": 200}, 0) == {"a": range(4), "b": range(4, 12)}
