"""Causal language models outside the built-in families."""

from typing import Any, Protocol

from torch import Tensor

from trainkit.models.hf.base import TransformersModel


class NetworkCache(Protocol):
    length: int  # the positions that it holds
    state: Any  # the network's own cache object


class CausalModel(TransformersModel):
    auto_class = "AutoModelForCausalLM"
    takes_cache = True

    @property
    def cache_valid_until(self) -> int | None:
        """LongRoPE changes its frequencies for all positions once a text is longer than this."""
        rope = getattr(self.network.config, "rope_parameters", None) or {}
        return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None

    def forward(self, ids: Tensor, cache: NetworkCache | None = None) -> Tensor:
        """Logits (batch, time, vocabulary). With a cache, only those of the last position."""
        if cache is None:
            return self.network(input_ids=ids, use_cache=False).logits
        state = cache.state if cache.length else None
        output = self.network(input_ids=ids, use_cache=True, cache=state, logits_to_keep=1)
        cache.state = output.get("cache")
        if cache.state is not None:  # a network that returns none is given the whole text again
            cache.length += ids.shape[1]
        return output.logits[:, -1:]
