"""Which prompts' KV caches the nodes keep, and which of them a new prompt can start from. It holds no tensors.

A prompt starts only from its own client's, since a hit would tell a client what another has sent.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from trainkit.serving.reply import Reply

# Tokens. A prompt is always fed in chunks that start at its multiples, so a whole chunk's keys and values have the same
# bits whether they were cached or computed again. Generated tokens are computed one by one, so they are not kept.
BLOCK = 64


class _Prompt(NamedTuple):
    client: object
    tokens: list[int]


class PrefixCache:
    def __init__(self, tokens: int, tell: Callable[..., Any]) -> None:
        """`tell` calls a method of every node's `Stage`."""
        self._tokens, self._tell = tokens, tell
        self._kept: dict[str, _Prompt] = {}  # the prompts of finished replies, the least recently used first

    @property
    def kept_tokens(self) -> int:
        return sum(len(prompt.tokens) for prompt in self._kept.values())

    def start(self, reply: Reply, running: Sequence[Reply]) -> None:
        """Make room for `reply` beside those that are running, and give it the longest prefix that is cached."""
        wanted = [] if reply.settings.scores_prompt else reply.window[:-1]  # the last token gives the first logits
        sources = self._kept_for(reply.client) | {
            other.id: _reusable(other) for other in running if other.client == reply.client
        }
        length, source = max(((_shared(wanted, tokens), name) for name, tokens in sources.items()), default=(0, ""))
        used = self._kept.pop(source).tokens if length and source in self._kept else []
        room = self._tokens - reply.capacity - sum(other.capacity for other in running)
        move = bool(used) and (length == len(used) or len(used) > room)
        while self.kept_tokens > room - (0 if move else len(used)):
            self._tell("drop", oldest := next(iter(self._kept)))
            del self._kept[oldest]
        if length:
            self._tell("copy", source, reply.id, length, reply.capacity, move)
        if used and not move:
            self._kept[source] = _Prompt(reply.client, used)
        reply.fed = reply.cached = length

    def finish(self, reply: Reply) -> None:
        tokens = _reusable(reply)
        if tokens and not any(_shared(tokens, kept) == len(tokens) for kept in self._kept_for(reply.client).values()):
            self._tell("copy", reply.id, reply.id, len(tokens), len(tokens), True)
            self._kept[reply.id] = _Prompt(reply.client, tokens)
        else:
            self._tell("drop", reply.id)

    def clear(self) -> None:
        for name in self._kept:
            self._tell("drop", name)
        self._kept = {}

    def _kept_for(self, client: object) -> dict[str, list[int]]:
        return {name: prompt.tokens for name, prompt in self._kept.items() if prompt.client == client}


def _reusable(reply: Reply) -> list[int]:
    return reply.window[: min(reply.fed, reply.prefill) // BLOCK * BLOCK]


def _shared(first: list[int], second: list[int]) -> int:
    """How many tokens they have in common at their start, in whole blocks."""
    end = min(len(first), len(second)) // BLOCK * BLOCK
    return next((at for at in range(0, end, BLOCK) if first[at : at + BLOCK] != second[at : at + BLOCK]), end)
