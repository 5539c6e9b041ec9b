"""Which prompts' KV caches the nodes keep, and which of them a new prompt can start from. It holds no tensors.

A prompt starts only from its own client's, since a hit would tell a client what another has sent.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from trainkit.inference.reply import Reply

# Tokens. A prompt is always computed in chunks that start at its multiples, so a whole chunk's keys and values have the
# same bits whether they were cached or computed again. Generated tokens are computed one by one, so they are not kept.
BLOCK = 64


class CacheStore(Protocol):
    """What holds the tensors: a `Stage`, or all the stages of a model."""

    def copy_cache(self, source: str, sequence: str, length: int, capacity: int, move: bool) -> None: ...

    def drop_cache(self, sequence: str) -> None: ...


class _Prompt(NamedTuple):
    scope: object
    tokens: list[int]


class PrefixCache:
    def __init__(self, cache_tokens: int, store: CacheStore, block: int = BLOCK) -> None:
        """Prefixes are shared in multiples of `block` tokens. The CPU kernels give the same bits with any."""
        self._block = block
        self._cache_tokens = cache_tokens
        self._store = store
        self._kept: dict[str, _Prompt] = {}  # the prompts of finished replies, the least recently used first

    @property
    def kept_tokens(self) -> int:
        """Any thread may read this."""
        return sum(len(prompt.tokens) for prompt in list(self._kept.values()))

    def start(self, reply: Reply, running: Sequence[Reply]) -> None:
        """Make room for `reply` beside those that are running, and give it the longest prefix that is cached."""
        length, source = self._longest_prefix(reply, running)
        source_tokens = self._kept.pop(source).tokens if length and source in self._kept else []
        room = self._cache_tokens - reply.capacity - sum(other.capacity for other in running)
        move = bool(source_tokens) and (length == len(source_tokens) or len(source_tokens) > room)
        if not move:
            room -= len(source_tokens)
        while self.kept_tokens > room:
            oldest = next(iter(self._kept))
            self._store.drop_cache(oldest)
            del self._kept[oldest]
        if length:
            self._store.copy_cache(source, reply.id, length, reply.capacity, move)
        if source_tokens and not move:
            self._kept[source] = _Prompt(reply.cache_scope, source_tokens)
        reply.computed = reply.cached = length

    def finish(self, reply: Reply) -> None:
        tokens = self._reusable(reply)
        is_kept = any(self._shared(tokens, kept) == len(tokens) for kept in self._kept_for(reply.cache_scope).values())
        if tokens and not is_kept:
            self._store.copy_cache(reply.id, reply.id, len(tokens), len(tokens), move=True)
            self._kept[reply.id] = _Prompt(reply.cache_scope, tokens)
        else:
            self._store.drop_cache(reply.id)

    def clear(self) -> None:
        for sequence in self._kept:
            self._store.drop_cache(sequence)
        self._kept = {}

    def _longest_prefix(self, reply: Reply, running: Sequence[Reply]) -> tuple[int, str]:
        """Its length, and the sequence that has it."""
        wanted = [] if reply.settings.scores_prompt else reply.window[:-1]  # the last token gives the first logits
        sources = self._kept_for(reply.cache_scope)
        sources |= {other.id: self._reusable(other) for other in running if other.cache_scope == reply.cache_scope}
        return max(((self._shared(wanted, tokens), sequence) for sequence, tokens in sources.items()), default=(0, ""))

    def _kept_for(self, scope: object) -> dict[str, list[int]]:
        return {sequence: prompt.tokens for sequence, prompt in self._kept.items() if prompt.scope == scope}

    def _reusable(self, reply: Reply) -> list[int]:
        return reply.window[: min(reply.computed, reply.prefill) // self._block * self._block]

    def _shared(self, first: list[int], second: list[int]) -> int:
        return len(common_start([first, second])) // self._block * self._block


def common_start(sequences: Sequence[list[int]]) -> list[int]:
    return list(os.path.commonprefix(sequences))  # noqa: RUF071 (tokens, not paths)
