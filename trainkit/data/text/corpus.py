"""A language model's plain text: from source files to a tokenizer and two splits of tokens, through the cache."""

import itertools
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.base import units
from trainkit.base.console import Progress, say
from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_json
from trainkit.config.data import DataConfig
from trainkit.config.schema import Config
from trainkit.data.choose_split import GIVEN, KeptSplit
from trainkit.data.io.cache import cached
from trainkit.data.io.sources import SourceFile, Sources, fingerprint, of_source
from trainkit.data.text import tokenizer as tokenizers
from trainkit.data.text.bins import Tokens, require_window, write_bin
from trainkit.data.text.documents import BREAK, Span, read_text, within
from trainkit.data.text.held_out import choose_held_out, others_than
from trainkit.data.text.prompting import Prompting, stored_tokenizer
from trainkit.data.text.token_stream import bpe_sample, tokenize
from trainkit.data.text.tokenizer import Tokenizer, code_points


@dataclass(frozen=True)
class Split:
    tokens: Tokens
    revision: str  # a hash of the tokens
    text_bytes: int | None  # in UTF-8, with one byte for each document break; None when there is no text
    has_breaks: bool


Example = tuple[list[int], list[bool]]  # tokens, and which of them are targets


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: Split
    val: Split
    held_out: KeptSplit | None = None

    @property
    def revision(self) -> str:
        return sha256_json([self.train.revision, self.val.revision])


@dataclass(frozen=True)
class TextData:
    tokenizer: Tokenizer
    prompting: Prompting
    corpora: dict[str, Corpus]  # by the name of their source. A single source has the name "".

    @property
    def corpus(self) -> Corpus:
        """The first."""
        return next(iter(self.corpora.values()))

    @property
    def revision(self) -> str:
        revisions = [corpus.revision for corpus in self.corpora.values()]
        return revisions[0] if len(revisions) == 1 else sha256_json(revisions)

    @property
    def split(self) -> KeptSplit | None:
        splits = {name: corpus.held_out for name, corpus in self.corpora.items()}
        return self.corpus.held_out if len(splits) == 1 else KeptSplit.of_sources(splits)

    def sizes(self) -> dict[str, Any]:
        train = sum(len(corpus.train.tokens) for corpus in self.corpora.values())
        val = sum(len(corpus.val.tokens) for corpus in self.corpora.values())
        return {"train_tokens": train, "val_tokens": val, "vocab_size": self.tokenizer.vocab_size}

    def describe(self) -> str:
        train, val, vocabulary = self.sizes().values()
        return f"{units.count(train)} training and {units.count(val)} validation tokens, vocabulary of {vocabulary:,}"

    def summary(self) -> dict[str, Any]:
        """What `trainkit prepare` reports."""
        summary = self.sizes()
        for name, corpus in self.corpora.items():
            bins = {"train_bin": corpus.train.tokens.path, "val_bin": corpus.val.tokens.path}
            summary |= {f"{key}/{name}" if name else key: path for key, path in bins.items()}
        tokenizer = self.corpus.train.tokens.path.with_name(tokenizers.FILE)
        if tokenizer.exists():  # bins made elsewhere may have none beside them
            summary["tokenizer"] = tokenizer
        return summary

    def examples(self, count: int, context: int) -> list[Example]:
        """The first windows of the training split."""
        tokens = self.corpus.train.tokens
        prefix = self.prompting.text_prefix
        starts = range(0, len(tokens) - context, context)[:count]
        windows = (tokens.take(np.arange(start + len(prefix), start + context + 1)).tolist() for start in starts)
        is_target = [position >= max(1, len(prefix)) for position in range(context + 1)]
        return [(prefix + ids, is_target) for ids in windows]


def read_text_data(config: Config, sources: Sources, assets: Mapping[str, bytes], is_new: bool) -> TextData:
    tokenizer, prompting = stored_tokenizer(assets)
    return prepare_text(config, sources, tokenizer, prompting, KeptSplit.from_assets(assets))


def prepare_text(
    config: Config,
    sources: Sources,
    tokenizer: Tokenizer | None,
    prompting: Prompting | None,
    kept: KeptSplit | None = None,
) -> TextData:
    """A tokenizer and a prompting that the model does not have yet are made from the text."""
    prefix = prompting.text_prefix if prompting else ()
    corpora = prepare_corpora(config.data, sources, tokenizer, prefix, config.splits_off_sample, kept)
    for name, corpus in corpora.items():
        for split, side, fraction in [(corpus.train, "training", "lower"), (corpus.val, "validation", "raise")]:
            advice = "Use more text" + (
                "" if "val_path" in of_source(sources, name) else f", {fraction} data.val_fraction,"
            )
            what = f"The {side} split{name and ' of '}{name}"
            require_window(split.tokens, config.model.context, what, f"{advice} or lower model.context.")
    tokenizer = next(iter(corpora.values())).tokenizer
    end = tokenizer.end_of_text
    public = [corpus.val if config.splits_off_sample else corpus.train for corpus in corpora.values()]
    if any(split.has_breaks for split in public) and end is not None:
        prompting = prompting or Prompting(end)
        prompting = replace(prompting, stop_tokens=list(dict.fromkeys([*prompting.stop_tokens, end])), never=[])
    elif prompting is None:  # a model that never saw end-of-text can neither start from it nor generate it
        first = next(public[0].tokens.pieces())[:4096].tolist()
        line_breaks = (token for token in dict.fromkeys(first) if tokenizer.decode([token]) == "\n")
        prompting = Prompting(next(line_breaks, first[0]), never=[] if end is None else [end])
    return TextData(tokenizer, prompting, corpora)


def prepare_corpora(
    data: DataConfig,
    sources: Sources,
    tokenizer: Tokenizer | None = None,
    prefix: Sequence[int] = (),
    is_private: bool = False,
    kept: KeptSplit | None = None,
) -> dict[str, Corpus]:
    """`tokenizer` is a run's own; without it, the config's is made. `prefix` starts each document.

    If the training text `is_private`, the tokenizer is made from the validation text alone.
    """
    configs = data.sources or {"": data}
    if data.kind == "tokens":
        tokenizer = tokenizer or _tokenizer_of_bins(data, sources)
        return {name: _from_bins(own, of_source(sources, name), tokenizer) for name, own in configs.items()}
    texts = {
        name: _divided(own, of_source(sources, name), kept.of_source(name) if kept and name else kept)
        for name, own in configs.items()
    }
    trains, vals, _ = zip(*texts.values(), strict=True)
    tokenizer = tokenizer or (_public_tokenizer(data, vals[0]) if is_private else _make_tokenizer(data, trains, vals))
    return {
        name: Corpus(tokenizer, train.split(tokenizer, prefix), val.split(tokenizer, prefix), held_out)
        for name, (train, val, held_out) in texts.items()
    }


def _divided(data: DataConfig, sources: Sources, kept: KeptSplit | None) -> tuple["_Text", "_Text", KeptSplit]:
    """Before training the tokenizer or cutting windows, so no validation text is ever trained on."""
    whole = _Text(sources["path"], data.encoding)
    if "val_path" in sources:
        return whole, _Text(sources["val_path"] or sources["path"], data.encoding), GIVEN
    kept = kept or choose_held_out(data, sources["path"])
    spans: list[Span] = [(start, stop) for start, stop in kept.validation]
    spans = spans or [(data.training_part(whole.survey()["characters"], "characters"), None)]
    return replace(whole, spans=others_than(spans)), replace(whole, spans=spans), kept


def prepare_other(data: DataConfig, files: list[SourceFile], tokenizer: Tokenizer, prefix: Sequence[int]) -> Split:
    """Other data, whole, for a model that is already trained. A .bin is taken as tokens, and all else as text."""
    if files[0].name.endswith(".bin"):
        return _bin_split(files, tokenizer, has_text=data.tokenizer is not None)
    return _Text(files, data.encoding).split(tokenizer, prefix)


@dataclass(frozen=True)
class _Text:
    """Some spans of the characters of some files."""

    files: list[SourceFile]
    encoding: str | None
    spans: Sequence[Span] = ((0, None),)

    def __str__(self) -> str:
        first = self.files[0]
        return str(first.path) if len(self.files) == 1 else str(first.path).removesuffix(first.name)

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self.files]

    @property
    def content(self) -> list[Any]:
        return [fingerprint(self.files), Path(self.files[0].name).suffixes, self.encoding]

    @property
    def length(self) -> int:
        return sum((self.survey()["characters"] if stop is None else stop) - start for start, stop in self.spans)

    def read(self, label: str, length: int | None) -> Iterator[str]:
        with Progress(label, length, unit=units.count) as progress:
            for piece in within(read_text(self.paths, self.encoding), self.spans):
                yield piece
                progress.advance(len(piece))

    def survey(self) -> dict[str, Any]:
        """The character count and the alphabet of the whole files, ignoring `spans`."""

        def build(_: Path) -> dict[str, Any]:
            seen = np.zeros(0x110000, dtype=bool)
            count = 0
            for piece in _Text(self.files, self.encoding).read("reading", None):
                seen[code_points(piece)] = True
                count += len(piece)
            if not count:
                raise InputError(f"{self} holds no text.")
            return {"characters": count, "alphabet": "".join(map(chr, np.flatnonzero(seen))).replace(BREAK, "")}

        return cached("surveys", self.content, build, self.paths)[1]

    def split(self, tokenizer: Tokenizer, prefix: Sequence[int]) -> Split:
        def build(folder: Path) -> dict[str, Any]:
            metadata = {"text_bytes": 0, "has_breaks": False}

            def measured(pieces: Iterable[str]) -> Iterator[str]:
                for piece in pieces:
                    metadata["text_bytes"] += len(piece.encode(errors="replace"))  # a break becomes one byte
                    metadata["has_breaks"] |= BREAK in piece
                    yield piece

            ids = tokenize(measured(self.read("tokenizing", self.length)), tokenizer, str(self), prefix)
            write_bin(folder / "tokens.bin", ids, tokenizer.vocab_size)
            (folder / tokenizers.FILE).write_bytes(tokenizer.definition.encode())
            return metadata

        identity = [self.content, *itertools.chain(*self.spans), tokenizer.sha256, *prefix]
        folder, metadata = cached("bins", identity, build, self.paths)
        revision = metadata["files"]["tokens.bin"]
        return Split(Tokens(folder / "tokens.bin"), revision, metadata["text_bytes"], metadata["has_breaks"])


def _public_tokenizer(data: DataConfig, sample: _Text) -> Tokenizer:
    """A `char` vocabulary also gets all of ASCII, since a sample seldom has every character."""
    if data.tokenizer != "char":
        return _make_tokenizer(data, [sample], [sample])
    alphabet = set(string.printable).union(*sample.read("reading", sample.length))
    return Tokenizer(tokenizers.char_definition(alphabet - {BREAK}))


def _make_tokenizer(data: DataConfig, trains: Sequence[_Text], vals: Sequence[_Text]) -> Tokenizer:
    """Each source's training and validation text. The weights play no part, so runs that differ in them compare."""
    if data.tokenizer == "char":
        alphabets = (text.survey()["alphabet"] for text in (*trains, *vals))
        return Tokenizer(tokenizers.char_definition(set("".join(alphabets))))
    if data.tokenizer != "bpe":
        return Tokenizer(tokenizers.named_definition(data.tokenizer))
    vocab_size = data.vocab_size

    def build(folder: Path) -> dict[str, Any]:
        pieces = (piece for train in trains for piece in train.read("sampling", train.length))
        sample = bpe_sample(pieces, sum(train.length for train in trains))
        say(f"Learning BPE merges from {units.count(sum(map(len, sample)))} characters of the training split.")
        (folder / tokenizers.FILE).write_bytes(tokenizers.bpe_definition(sample, vocab_size).encode())
        return {}

    texts = [part for train in trains for part in (train.content, *itertools.chain(*train.spans))]
    paths = [path for train in trains for path in train.paths]
    folder, _ = cached("tokenizers", [*texts, vocab_size, tokenizers.WORDS], build, paths)
    tokenizer = Tokenizer.from_file(folder / tokenizers.FILE)
    if tokenizer.vocab_size < vocab_size:
        say(f"The merges give a vocabulary of only {tokenizer.vocab_size:,}, not the {vocab_size:,} asked for.")
    return tokenizer


def _tokenizer_of_bins(data: DataConfig, sources: Sources) -> Tokenizer:
    if data.tokenizer:
        return Tokenizer(tokenizers.named_definition(data.tokenizer))
    pieces = (ids for files in sources.values() for ids in _one_bin(files).pieces())
    vocab_size = data.vocab_size or 1 + max(int(ids.max()) for ids in pieces)
    say(f"With no data.tokenizer, the vocabulary is the ids 0 to {vocab_size - 1}.")
    return Tokenizer(tokenizers.numbers_definition(vocab_size))


def _from_bins(data: DataConfig, sources: Sources, tokenizer: Tokenizer) -> Corpus:
    has_text = data.tokenizer is not None
    if "val_path" in sources:
        train = _bin_split(sources["path"], tokenizer, has_text=False)
        return Corpus(tokenizer, train, _bin_split(sources["val_path"] or sources["path"], tokenizer, has_text))
    cut = data.training_part(len(_one_bin(sources["path"])), "tokens")
    train = _bin_split(sources["path"], tokenizer, has_text=False, stop=cut)
    return Corpus(tokenizer, train, _bin_split(sources["path"], tokenizer, has_text, start=cut))


def _one_bin(files: list[SourceFile]) -> Tokens:
    if len(files) > 1:
        raise InputError(f"data.kind tokens takes one bin, not {len(files)} files. Join them with cat.")
    tokens = Tokens(files[0].path)
    if not len(tokens):
        raise InputError(f"{tokens.path} is empty.")
    return tokens


def _bin_split(
    files: list[SourceFile], tokenizer: Tokenizer, has_text: bool, start: int = 0, stop: int | None = None
) -> Split:
    tokens = Tokens(_one_bin(files).path, start, stop)

    def check(_: Path) -> dict[str, Any]:
        position = start
        text_bytes = 0
        breaks = 0
        for ids in tokens.pieces():
            if ids.max() >= tokenizer.vocab_size:
                first = int(np.argmax(ids >= tokenizer.vocab_size))
                raise InputError(
                    f"{tokens.path}: token {position + first:,} has the id {ids[first]}, outside the vocabulary of "
                    f"{tokenizer.vocab_size:,}. Set data.tokenizer or data.vocab_size to what made the bin, "
                    "and check that it is headerless uint16."
                )
            is_break = ids == tokenizer.end_of_text
            position += len(ids)
            breaks += int(is_break.sum())
            text_bytes += len(tokenizer.decode(ids[~is_break].tolist()).encode()) if has_text else 0
        return {"text_bytes": text_bytes + breaks if has_text else None, "has_breaks": breaks > 0}

    revision = sha256_json([fingerprint(files), start, len(tokens)])
    _, metadata = cached("checks", [revision, tokenizer.sha256, has_text], check)
    return Split(tokens, revision, metadata["text_bytes"], metadata["has_breaks"])
