"""Assigns layers to nodes by their memory. It does no I/O and loads no tensors."""

from collections.abc import Mapping
from dataclasses import dataclass

from trainkit.base import units
from trainkit.base.errors import TrainkitError

HEAD = ""  # in place of a worker's id


class DoesNotFit(TrainkitError):
    pass


@dataclass(frozen=True)
class Sizes:
    """A model's layer count, and its sizes in bytes."""

    layers: int
    layer: int  # one layer's weights
    cache: int  # one layer's KV cache, for all requests together
    ends: int  # the embedding and the output layer, which stay on the head

    def of(self, span: range) -> int:
        return len(span) * (self.layer + self.cache)


def place(sizes: Sizes, workers: Mapping[str, int], head_memory: int) -> dict[str, range]:
    """Contiguous spans in the workers' order, each in proportion to its memory. The head takes only what is left."""
    per_layer = sizes.layer + sizes.cache
    counts = dict.fromkeys(workers, 0)
    for _ in range(sizes.layers):
        with_room = [name for name in workers if (counts[name] + 1) * per_layer <= workers[name]]
        if not with_room:
            break
        counts[min(with_room, key=lambda name: (counts[name] > 0, (counts[name] + 1) / workers[name]))] += 1
    spans = {}
    start = 0
    for name, count in counts.items():
        spans[name] = range(start, start + count)
        start += count
    spans[HEAD] = range(start, sizes.layers)
    head_room = max(0, head_memory - sizes.ends) // per_layer
    if unplaced := spans[HEAD][head_room:]:
        raise DoesNotFit(
            f"No node has room for {describe_span(unplaced)} ({units.size(sizes.of(unplaced))}). "
            "Add a worker, or raise a node's --memory, or lower the head's --cache-tokens."
        )
    return {name: span for name, span in spans.items() if span}


def describe_span(span: range) -> str:
    if not span:
        return "no layers"
    return f"layers {span[0]} to {span[-1]}" if len(span) > 1 else f"layer {span[0]}"
