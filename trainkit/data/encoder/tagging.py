"""entities.json, and the way from a text to windows of tokens with their tags, and from scores back to entities."""

import itertools
import json
import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainkit.base.console import Progress, join_names
from trainkit.base.errors import InputError, suggestion
from trainkit.base.files import check_schema, json_bytes
from trainkit.data.encoder.entities import OUTSIDE, AnnotatedText, Entity, chunks, split_tag, without_overlaps
from trainkit.data.order import Indices
from trainkit.data.table.spellings import natural_order
from trainkit.data.transformers_files import TransformersFiles

FILE = "entities.json"
SCHEMA = 1
MAX_LABELS = 1000
FEWEST_TOKENS = 4  # of a text, in one window
TEXTS_AT_ONCE = 1000
INSIDE_WORDS = 0.005  # the share of entities that may start or end inside a word, before predictions may too


class Window(NamedTuple):
    """Positions among a text's tokens. Windows overlap, and a token is tagged in the one that has it most central."""

    tokens: slice
    tagged: slice


@dataclass(frozen=True)
class Tokenized:
    source: AnnotatedText
    ids: Indices  # without special tokens
    offsets: Indices  # (tokens, 2): each token's characters, without any spaces
    windows: list[Window]


@dataclass(frozen=True)
class Tagging:
    """What a model's outputs mean."""

    tags: list[str]
    whole_words: bool = True  # no entity starts or ends inside a word
    is_strict: bool = False  # every entity starts with a B tag

    @staticmethod
    def fit(texts: Sequence[AnnotatedText], pretrained: TransformersFiles) -> "Tagging":
        """With the pretrained model's own tags, if they are those of the same labels."""
        entities = [(text.text, entity) for text in texts for entity in text.entities]
        labels = natural_order({entity.label for _, entity in entities})
        if not 0 < len(labels) <= MAX_LABELS:
            raise InputError(
                f"The texts have {len(labels):,} labels, and a model takes 1 to {MAX_LABELS:,}. "
                f"Check that data.label names the entities of {texts[0].place}."
            )
        tags = [OUTSIDE, *(f"{prefix}-{label}" for label in labels for prefix in "BI")]
        is_same = sorted(tags) == sorted(pretrained.labels)
        inside = sum(_is_inside_word(text, start) or _is_inside_word(text, end) for text, (start, end, _) in entities)
        return Tagging(pretrained.labels if is_same else tags, inside <= INSIDE_WORDS * len(entities), is_strict=True)

    @staticmethod
    def from_assets(assets: Mapping[str, bytes]) -> "Tagging":
        check_schema(record := json.loads(assets[FILE]), SCHEMA, Path(FILE))
        return Tagging(record["tags"], record["whole_words"], record["is_strict"])

    def to_bytes(self) -> bytes:
        return json_bytes({"schema": SCHEMA, **asdict(self)})

    @cached_property
    def labels(self) -> list[str]:
        return natural_order({split_tag(tag)[1] for tag in self.tags} - {""})

    def refuse_other_labels(self, texts: Sequence[AnnotatedText]) -> None:
        known = set(self.labels)
        for text in texts:
            if label := next((entity.label for entity in text.entities if entity.label not in known), None):
                raise InputError(
                    f"{text.place} has the label {label!r}, which the model does not have."
                    f"{suggestion(label, self.labels)} It has: {join_names(self.labels, 20)}."
                )

    def targets(self, text: Tokenized) -> Indices:
        """Each token's tag. Every piece of a word has one, since transformers' pipeline reads them all."""
        numbers = self._numbers
        targets = np.full(len(text.ids), numbers.get(OUTSIDE, 0))
        starts, ends = text.offsets.T
        for start, end, label in without_overlaps(text.source.entities):
            first, last = np.searchsorted(ends, start, "right"), np.searchsorted(starts, end)
            if first < last and (inside := numbers.get(f"I-{label}")) is not None:
                targets[first:last] = inside
                targets[first] = numbers.get(f"B-{label}", inside)
        return targets

    def words(self, text: Tokenized) -> tuple[list[int], list[int], list[int]]:
        """The units that an entity is made of. For each: its first token, and where its characters start and end."""
        source = text.source
        firsts: list[int] = []
        starts: list[int] = []
        ends: list[int] = []
        for token, (start, end) in enumerate(text.offsets.tolist()):
            if start == end:
                continue
            if source.word_starts is not None:
                is_continued = start not in source.word_starts and bool(ends) and ends[-1] == start
            else:
                is_continued = self.whole_words and _is_inside_word(source.text, start)
            if ends and (is_continued or start < ends[-1]):  # the bytes of one character share its offsets
                ends[-1] = end
            else:
                firsts.append(token)
                starts.append(start)
                ends.append(end)
        return firsts, starts, ends

    def misfits(self, text: Tokenized) -> list[Entity]:
        """The entities that no prediction can match."""
        _, starts, ends = map(set, self.words(text)) if text.source.entities else ((), (), ())
        return [entity for entity in text.source.entities if entity.start not in starts or entity.end not in ends]

    def entities(self, text: Tokenized, log_probabilities: NDArray[np.float32]) -> dict[Entity, float]:
        """From each token's scores. An entity's score is the mean probability of its words' tags."""
        firsts, starts, ends = self.words(text)
        scores = log_probabilities[firsts]
        path = _likeliest_path(scores, self._transitions) if self.is_strict else scores.argmax(1)
        probabilities = np.exp(scores[np.arange(len(path)), path])
        return {
            Entity(starts[first], ends[end - 1], label): float(probabilities[first:end].mean())
            for first, end, label in chunks([self.tags[number] for number in path.tolist()])
        }

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {tag: number for number, tag in enumerate(self.tags)}

    @cached_property
    def _transitions(self) -> NDArray[np.float32]:
        """(previous tag, next tag): 0, or -inf where an I would start an entity. The last row is the start."""
        prefixes, labels = (np.array(part) for part in zip(*map(split_tag, self.tags), strict=True))
        is_allowed = (prefixes != "I") | (np.append(labels, "")[:, None] == labels)
        return np.where(is_allowed, 0, -np.inf).astype(np.float32)


def _likeliest_path(scores: NDArray[np.float32], transitions: NDArray[np.float32]) -> Indices:
    """Viterbi's algorithm."""
    path: Indices = scores.argmax(1)
    if not len(path) or not transitions[np.append(-1, path[:-1]), path].any():
        return path
    best = transitions[-1] + scores[0]
    previous = []
    for row in scores[1:]:
        totals = best[:, None] + transitions[:-1]
        previous.append(totals.argmax(0))
        best = totals.max(0) + row
    path[-1] = best.argmax()
    for position in reversed(range(len(previous))):
        path[position] = previous[position][path[position + 1]]
    return path


def _is_inside_word(text: str, position: int) -> bool:
    """Between two letters or digits, of a script that puts spaces between its words."""
    return 0 < position < len(text) and all(
        unicodedata.category(character)[0] in "LMN" and unicodedata.east_asian_width(character) != "W"
        for character in text[position - 1 : position + 1]
    )


class WindowTokenizer:
    def __init__(self, pretrained: TransformersFiles, context: int) -> None:
        self._tokenizer = pretrained.tokenizer
        probe = self._tokenizer("a", return_special_tokens_mask=True)
        mask = probe["special_tokens_mask"]
        self.before: list[int] = probe["input_ids"][: mask.index(0)]  # the special tokens around a window
        self.after: list[int] = probe["input_ids"][len(mask) - mask[::-1].index(0) :]
        self.size = context - len(self.before) - len(self.after)
        if self.size < FEWEST_TOKENS:
            raise InputError(f"model.context is {context}, which leaves no room for a text. Raise it.")

    def __call__(self, texts: Sequence[AnnotatedText]) -> list[Tokenized]:
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        found = []
        with Progress("tokenizing", len(texts)) as progress:
            for start in range(0, len(texts), TEXTS_AT_ONCE):
                part = texts[start : start + TEXTS_AT_ONCE]
                encoded = self._tokenizer([text.text for text in part], **options)
                for text, ids, offsets in zip(part, encoded["input_ids"], encoded["offset_mapping"], strict=True):
                    trimmed = np.array([_trimmed(text.text, *pair) for pair in offsets], np.int64).reshape(-1, 2)
                    found.append(Tokenized(text, np.array(ids, np.int64), trimmed, windows(len(ids), self.size)))
                progress.advance(len(part))
        return found

    def ids(self, text: Tokenized, window: Window) -> Indices:
        return np.array([*self.before, *text.ids[window.tokens], *self.after], np.int64)

    def tagged(self, window: Window) -> slice:
        """Where the window's own tokens are in its `ids`."""
        shift = len(self.before) - window.tokens.start
        return slice(window.tagged.start + shift, window.tagged.stop + shift)


def windows(count: int, size: int) -> list[Window]:
    """Evenly spaced, with an overlap of a quarter or more."""
    steps = math.ceil(max(0, count - size) / (size - size // 4))
    starts = [(count - size) * step // steps for step in range(steps + 1)] if steps else [0]
    cuts = [0, *((start + size + following) // 2 for start, following in itertools.pairwise(starts)), count]
    return [Window(slice(start, start + size), slice(*cuts[n : n + 2])) for n, start in enumerate(starts)]


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """Some tokenizers count the space before a word to its first token."""
    return end - len(text[start:end].lstrip()), end
