"""A language model's plain text, tokenized and split."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trainkit.base import units
from trainkit.config.schema import Config
from trainkit.data.io.sources import Sources
from trainkit.data.text import tokenizer as tokenizers
from trainkit.data.text.bins import require_window
from trainkit.data.text.corpus import Corpus, prepare_corpus
from trainkit.data.text.prompting import Prompting, stored_tokenizer
from trainkit.data.text.tokenizer import Tokenizer

Example = tuple[list[int], list[bool]]  # tokens, and which of them are targets


@dataclass(frozen=True)
class TextData:
    tokenizer: Tokenizer
    prompting: Prompting
    corpus: Corpus

    @property
    def revision(self) -> str:
        return self.corpus.revision

    def sizes(self) -> dict[str, Any]:
        sizes = {"train_tokens": len(self.corpus.train.tokens), "val_tokens": len(self.corpus.val.tokens)}
        return sizes | {"vocab_size": self.tokenizer.vocab_size}

    def describe(self) -> str:
        train, val, vocabulary = self.sizes().values()
        return f"{units.count(train)} training and {units.count(val)} validation tokens, vocabulary of {vocabulary:,}"

    def summary(self) -> dict[str, Any]:
        """What `trainkit prepare` reports."""
        train, val = self.corpus.train.tokens.path, self.corpus.val.tokens.path
        tokenizer = train.with_name(tokenizers.FILE)  # bins made elsewhere may have none beside them
        return (
            self.sizes()
            | {"train_bin": train, "val_bin": val}
            | ({"tokenizer": tokenizer} if tokenizer.exists() else {})
        )

    def examples(self, count: int, context: int) -> list[Example]:
        """The first windows of the training split."""
        tokens, prefix = self.corpus.train.tokens, self.prompting.text_prefix
        starts = range(0, len(tokens) - context, context)[:count]
        windows = (tokens.take(np.arange(start + len(prefix), start + context + 1)).tolist() for start in starts)
        return [(prefix + ids, [n >= max(1, len(prefix)) for n in range(context + 1)]) for ids in windows]


def read_text_data(config: Config, sources: Sources, assets: Mapping[str, bytes], is_new: bool) -> TextData:
    return prepare_text(config, sources, *stored_tokenizer(assets))


def prepare_text(
    config: Config, sources: Sources, tokenizer: Tokenizer | None, prompting: Prompting | None
) -> TextData:
    """A tokenizer and a prompting that the model does not have yet are made from the text."""
    prefix = prompting.text_prefix if prompting else ()
    corpus = prepare_corpus(config.data, sources, tokenizer, prefix, is_private=config.splits_off_sample)
    for split, name, fraction in [(corpus.train, "training", "lower"), (corpus.val, "validation", "raise")]:
        advice = "Use more text" + ("" if "val_path" in sources else f", {fraction} data.val_fraction,")
        require_window(split.tokens, config.model.context, f"The {name} split", f"{advice} or lower model.context.")
    tokenizer, end = corpus.tokenizer, corpus.tokenizer.end_of_text
    public = corpus.val if config.splits_off_sample else corpus.train
    if public.has_breaks and end is not None:
        prompting = prompting or Prompting(end)
        prompting = replace(prompting, stop_tokens=list(dict.fromkeys([*prompting.stop_tokens, end])), never=[])
    elif prompting is None:  # a model that never saw end-of-text can neither start from it nor generate it
        first = next(public.tokens.pieces())[:4096].tolist()
        line_breaks = (token for token in dict.fromkeys(first) if tokenizer.decode([token]) == "\n")
        prompting = Prompting(next(line_breaks, first[0]), never=[] if end is None else [end])
    return TextData(tokenizer, prompting, corpus)
