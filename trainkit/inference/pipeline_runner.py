"""Runs a built-in transformer whose layers may lie on several nodes. A reply's bits do not depend on which."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from trainkit.base.errors import TrainkitError
from trainkit.inference.prefix_cache import BLOCK, CacheStore, PrefixCache
from trainkit.inference.reply import Reply, sample_next
from trainkit.inference.stage import CacheEvicted, ChunkSpec

PREFILL_TOKENS = 2 * BLOCK  # in one step, so that a long prompt does not hold up the replies that are streaming
MAX_REPLAYS = 8  # in a row, with no token gained

Batch = list[tuple[Reply, ChunkSpec]]


class Pipeline(CacheStore, Protocol):
    """The stages of a model, in order, wherever they are."""

    def forward(self, tokens: list[int], chunks: Sequence[ChunkSpec]) -> Tensor:
        """The last layer's output (tokens, width). Raises `CacheEvicted` if a stage lacks a chunk's KV cache."""

    def logits(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """For each (tokens, width), its (tokens, vocabulary)."""

    def warn(self, text: str) -> None:
        """Tell the operator, who may learn what a client may not."""


class _Replays(NamedTuple):
    tokens: int  # that the reply had at the last replay
    in_a_row: int


class PipelineRunner:
    """If a node loses a KV cache, its tokens are computed again in the same chunks, which gives the same bits."""

    def __init__(self, pipeline: Pipeline, cache_tokens: int, block: int = BLOCK) -> None:
        self.prefixes = PrefixCache(cache_tokens, pipeline, block)
        self._pipeline = pipeline
        self._replays: dict[Reply, _Replays] = {}
        self._turns: list[Reply] = []  # the running replies, with the one that has waited longest for a step first

    def start(self, reply: Reply) -> None:
        self.prefixes.start(reply, self._turns)
        self._turns.append(reply)

    def step(self, replies: Sequence[Reply]) -> None:
        batch = Batch()
        room = PREFILL_TOKENS
        for reply in self._turns:
            is_prefill = reply.computed + 1 < len(reply.window)
            for chunk in _missing_chunks(reply):
                if is_prefill:
                    if chunk.length > room:
                        break
                    room -= chunk.length
                batch.append((reply, chunk))
        in_batch = {reply for reply, _ in batch}
        self._turns.sort(key=lambda reply: reply in in_batch)
        self._run(batch)

    def finish(self, reply: Reply) -> None:
        self._turns.remove(reply)
        self._replays.pop(reply, None)
        self.prefixes.finish(reply)

    def forget_caches(self) -> None:
        """Call this when the layers have moved, since every KV cache is then gone."""
        if self._turns:
            self._pipeline.warn("Running replies are replayed, and then continue.")
        self.prefixes.clear()
        for reply in self._turns:
            reply.computed = 0

    def _run(self, batch: Batch) -> None:
        replies = list(dict.fromkeys(reply for reply, _ in batch))
        try:
            tokens = [token for reply, chunk in batch for token in reply.window[chunk.start : chunk.end]]
            self._deliver(batch, self._pipeline.forward(tokens, [chunk for _, chunk in batch]))
        except CacheEvicted as error:
            self.prefixes.clear()
            for reply in replies:
                self._replay(reply, error)
        except Exception as error:  # such as running out of memory: find out which reply it is due to
            if len(replies) == 1:
                replies[0].fail(error)
                return
            for reply in replies:
                self._run([(reply, chunk) for owner, chunk in batch if owner is reply])

    def _replay(self, reply: Reply, cause: Exception) -> None:
        reply.computed = 0
        earlier = self._replays.get(reply)
        in_a_row = earlier.in_a_row + 1 if earlier and earlier.tokens == len(reply.tokens) else 1
        self._replays[reply] = _Replays(len(reply.tokens), in_a_row)
        if in_a_row >= MAX_REPLAYS:
            text = f"A reply was replayed {MAX_REPLAYS} times without producing a token."
            self._pipeline.warn(f"{text} {cause}")
            reply.fail(TrainkitError(f"{text} The server's own output says why."))  # the cause names a worker

    def _deliver(self, batch: Batch, hidden: Tensor) -> None:
        """Give each reply the logits that it needs."""
        wanted = Batch()
        parts = []
        for (reply, chunk), part in zip(batch, hidden.split([chunk.length for _, chunk in batch]), strict=True):
            is_scored = reply.settings.scores_prompt and not reply.tokens
            if is_scored or chunk.end == len(reply.window):
                wanted.append((reply, chunk))
                parts.append(part if is_scored else part[-1:])
        all_logits = self._pipeline.logits(parts) if parts else []
        for reply, chunk in batch:
            reply.computed = chunk.end
        for (reply, chunk), logits in zip(wanted, all_logits, strict=True):
            try:
                if reply.needs_scores(chunk.start):
                    reply.score_prompt(logits, chunk.start)
                if chunk.end == len(reply.window):
                    sample_next([reply], logits[-1:])
            except Exception as error:  # it ends this reply, and no other in its batch
                reply.fail(error)


def _missing_chunks(reply: Reply) -> Iterator[ChunkSpec]:
    """Its tokens that are not in the KV cache yet."""
    start = reply.computed
    while start < len(reply.window):
        length = min(BLOCK, reply.prefill - start) if start < reply.prefill else 1
        yield ChunkSpec(reply.id, start, length, reply.capacity, reply.settings.adapter)
        start += length
