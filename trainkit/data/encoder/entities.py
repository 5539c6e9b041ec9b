"""Texts with entities, and their two notations: spans of characters, and a tag for each word."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

OUTSIDE = "O"
_TAG = re.compile(r"([BIESLU])(?:[-_](.+))?")


class Entity(NamedTuple):
    start: int
    end: int  # exclusive
    label: str


@dataclass(frozen=True)
class AnnotatedText:
    place: str
    text: str
    entities: tuple[Entity, ...] = ()  # in order
    word_starts: frozenset[int] | None = None  # if its file gives its words
    group: str = ""

    @staticmethod
    def of_words(place: str, words: Sequence[str], tags: Sequence[str] = (), group: str = "") -> "AnnotatedText":
        starts = [0, *itertools.accumulate(len(word) + 1 for word in words)]
        entities = tuple(Entity(starts[first], starts[end] - 1, label) for first, end, label in chunks(tags))
        return AnnotatedText(place, " ".join(words), entities, frozenset(starts), group)

    def quote(self, entity: Entity) -> str:
        return f"{self.text[entity.start : entity.end][:60]!r} ({entity.label})"


def has_prefix(tag: str) -> bool:
    return bool(_TAG.fullmatch(tag))


def split_tag(tag: str) -> tuple[str, str]:
    """Its prefix and its label. A bare label continues an entity, as in the IO scheme."""
    if tag == OUTSIDE:
        return OUTSIDE, ""
    found = _TAG.fullmatch(tag)
    return (found[1], found[2] or "entity") if found else ("I", tag)


def chunks(tags: Sequence[str]) -> list[Entity]:
    """The entities, as ranges of positions, in BIO, IOB1, BIOES, BILOU or IO. As in conlleval, an I may start one."""
    found: list[Entity] = []
    is_open = False
    for position, (prefix, label) in enumerate(map(split_tag, tags)):
        if is_open and prefix in "IEL" and label == found[-1].label:
            found[-1] = found[-1]._replace(end=position + 1)
        elif label:
            found.append(Entity(position, position + 1, label))
        is_open = prefix in "BI"
    return found


def without_overlaps(entities: Sequence[Entity]) -> list[Entity]:
    """Of those that overlap, the longest."""
    if all(first.end <= second.start for first, second in itertools.pairwise(entities)):
        return list(entities)
    taken = bytearray(max(entity.end for entity in entities))
    kept = []
    for entity in sorted(entities, key=lambda entity: entity.start - entity.end):
        if not any(taken[entity.start : entity.end]):
            taken[entity.start : entity.end] = b"\1" * (entity.end - entity.start)
            kept.append(entity)
    return sorted(kept)
