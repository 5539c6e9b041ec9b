"""A language model's data, plain text or chats, tokenized and split."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from trainkit.base import units
from trainkit.base.hashing import sha256_json
from trainkit.config.schema import Config
from trainkit.data import prompting as promptings
from trainkit.data import tokenizer as tokenizers
from trainkit.data.bins import require_window
from trainkit.data.chat import Chats, prepare_chats, with_template
from trainkit.data.corpus import Corpus, prepare_corpus
from trainkit.data.prompting import Prompting
from trainkit.data.sources import Sources
from trainkit.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class TextData:
    tokenizer: Tokenizer
    prompting: Prompting
    corpus: Corpus

    @property
    def revision(self) -> str:
        return self.corpus.revision

    def facts(self) -> dict[str, Any]:
        sizes = {"train_tokens": len(self.corpus.train.tokens), "val_tokens": len(self.corpus.val.tokens)}
        return sizes | {"vocab_size": self.tokenizer.vocab_size}

    def describe(self) -> str:
        train, val, vocabulary = self.facts().values()
        return f"{units.count(train)} training and {units.count(val)} validation tokens, vocabulary of {vocabulary:,}"

    def summary(self) -> dict[str, Any]:
        """What `trainkit prepare` reports."""
        train, val = self.corpus.train.tokens.path, self.corpus.val.tokens.path
        tokenizer = train.with_name(tokenizers.FILE)  # bins made elsewhere may have none beside them
        return (
            self.facts()
            | {"train_bin": train, "val_bin": val}
            | ({"tokenizer": tokenizer} if tokenizer.exists() else {})
        )


@dataclass(frozen=True)
class ChatData:
    tokenizer: Tokenizer
    prompting: Prompting
    train: Chats
    val: Chats

    @property
    def revision(self) -> str:
        return sha256_json([self.train.revision, self.val.revision])

    def facts(self) -> dict[str, Any]:
        return {
            "train_examples": len(self.train),
            "val_examples": len(self.val),
            "vocab_size": self.tokenizer.vocab_size,
        }

    def describe(self) -> str:
        return f"{len(self.train):,} training and {len(self.val):,} validation conversations"

    def summary(self) -> dict[str, Any]:
        return self.facts()


def _stored(assets: Mapping[str, bytes]) -> tuple[Tokenizer, Prompting] | tuple[None, None]:
    if not assets:
        return None, None
    return Tokenizer(assets[tokenizers.FILE].decode()), Prompting.from_bytes(assets[promptings.FILE])


def read_text_data(config: Config, sources: Sources, assets: Mapping[str, bytes], is_new: bool) -> TextData:
    tokenizer, prompting = _stored(assets)
    corpus = prepare_corpus(config.data, sources, tokenizer)
    for split, name, fraction in [(corpus.train, "training", "lower"), (corpus.val, "validation", "raise")]:
        advice = "Use more text" + ("" if "val_path" in sources else f", {fraction} data.val_fraction,")
        require_window(split.tokens, config.model.context, f"The {name} split", f"{advice} or lower model.context.")
    tokenizer, end = corpus.tokenizer, corpus.tokenizer.end_of_text
    if corpus.train.has_breaks and end is not None:
        prompting = prompting or Prompting(end)
        prompting = replace(prompting, stop_tokens=list(dict.fromkeys([*prompting.stop_tokens, end])), never=[])
    elif prompting is None:  # a model that never saw end-of-text can neither start from it nor generate it
        first = next(corpus.train.tokens.pieces())[:4096].tolist()
        line_breaks = (token for token in dict.fromkeys(first) if tokenizer.decode([token]) == "\n")
        prompting = Prompting(next(line_breaks, first[0]), never=[] if end is None else [end])
    return TextData(tokenizer, prompting, corpus)


def read_chat_data(config: Config, sources: Sources, assets: Mapping[str, bytes], is_new: bool) -> ChatData:
    tokenizer, prompting = _stored(assets)
    tokenizer = tokenizer or Tokenizer(tokenizers.named_definition(config.data.tokenizer))
    prompting = prompting or Prompting(tokenizer.end_of_text or 0)
    if is_new:
        prompting = with_template(prompting, tokenizer, config.data.chat_template)
    return ChatData(
        tokenizer, prompting, *prepare_chats(config.data, sources, tokenizer, prompting, config.model.context)
    )
