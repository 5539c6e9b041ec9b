"""Runs a whole model by calling it, so that its adapters, its FSDP hooks and its user's own code all take part."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainkit.base.errors import InputError
from trainkit.inference.kv_cache import Chunk, Chunks, KVCache
from trainkit.inference.reply import Reply, sample_next
from trainkit.models.lm.transformer import Transformer

Batch = tuple[Reply, ...]


class ModuleRunner:
    """For any model from tokens (batch, time) to logits. One with `takes_cache` is also given a `KVCache`.

    Replies that have the same sampler and length are the rows of one batch. All others take turns.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._device = next(model.parameters()).device
        self._takes_cache = getattr(model, "takes_cache", False)
        self._cache_valid_until: int | None = getattr(model, "cache_valid_until", None)
        self._caches: dict[Batch, KVCache] = {}

    def start(self, reply: Reply) -> None:
        pass

    def step(self, replies: Sequence[Reply]) -> None:
        batches: dict[object, list[Reply]] = {}
        for reply in replies:
            batches.setdefault((reply.sampler, len(reply.window)), []).append(reply)
        for batch in batches.values():
            try:
                sample_next(batch, self._last_logits(tuple(batch)))
            except Exception as error:  # a user's model can raise anything
                for reply in batch:
                    reply.fail(error)

    def finish(self, reply: Reply) -> None:
        self._caches = {batch: cache for batch, cache in self._caches.items() if reply not in batch}

    @torch.no_grad()  # FSDP fails in inference mode
    def _last_logits(self, batch: Batch) -> Tensor:
        """(replies, vocabulary)."""
        first = batch[0]
        needs_scores = first.needs_scores(0)
        if self._takes_cache and not needs_scores:
            cache = self._cache_of(batch)
            logits = self._model(self._tokens_from(cache.length, batch), cache)
        else:
            logits = self._model(self._tokens_from(0, batch))
        if needs_scores:
            if logits.shape[1] < len(first.window):
                raise InputError("This model predicts only the token after its window, so it cannot score a prompt.")
            first.score_prompt(logits[0], 0)
        for reply in batch:
            reply.computed = len(reply.window)
        return logits[:, -1]

    def _cache_of(self, batch: Batch) -> KVCache:
        if batch not in self._caches:
            self._caches[batch] = KVCache(max(reply.capacity for reply in batch))
        cache = self._caches[batch]
        cache.length = min(cache.length, *(reply.computed for reply in batch))  # 0 once a window has slid
        if self._cache_valid_until and cache.length <= self._cache_valid_until < len(batch[0].window):
            cache.length = 0
        return cache

    def _tokens_from(self, start: int, batch: Batch) -> Tensor:
        return torch.tensor([reply.window[start:] for reply in batch], device=self._device)


class RaggedRunner:
    """For a built-in transformer: replies of any lengths lie end to end in one pass.

    Those that start together with the same prompt compute it once.
    """

    def __init__(self, model: Transformer) -> None:
        self._model = model
        self._device = next(model.parameters()).device
        self._caches: dict[Reply, KVCache] = {}

    def start(self, reply: Reply) -> None:
        self._caches[reply] = KVCache(reply.capacity)

    @torch.no_grad()
    def step(self, replies: Sequence[Reply]) -> None:
        firsts: dict[object, Reply] = {}
        sources = [firsts.setdefault(reply if reply.computed else tuple(reply.window), reply) for reply in replies]
        computed = list(firsts.values())
        logits = self._last_logits(computed)[list(map(computed.index, sources))]
        for reply, source in zip(replies, sources, strict=True):
            reply.computed = len(reply.window)
            if reply is not source:
                self._caches[reply] = self._caches[source].prefix(reply.computed, reply.capacity, move=False)
        if all(reply.sampler is replies[0].sampler for reply in replies):
            sample_next(replies, logits)
        else:
            for reply, row in zip(replies, logits.split(1), strict=True):
                sample_next([reply], row)

    def finish(self, reply: Reply) -> None:
        del self._caches[reply]

    def _last_logits(self, replies: Sequence[Reply]) -> Tensor:
        chunks = [Chunk(self._caches[reply], reply.computed, len(reply.window) - reply.computed) for reply in replies]
        tokens = [token for reply in replies for token in reply.window[reply.computed :]]
        last = [end - 1 for end in itertools.accumulate(chunk.length for chunk in chunks)]
        row = torch.tensor([tokens], device=self._device)
        return self._model(row, Chunks(chunks, self._device), torch.tensor(last))
