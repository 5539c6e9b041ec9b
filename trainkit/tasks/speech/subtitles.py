"""Timed words as segments that are short enough to read, and those as SRT or WebVTT."""

import html
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

MAX_CHARACTERS = 84  # two lines of a subtitle
MAX_SECONDS = 7.0
PAUSE = 0.6  # seconds, which end a segment
_SENTENCE_END = re.compile(r"[.!?…。！？؟।][\"'”’)]*$")  # noqa: RUF001 (other scripts' marks)
_CLOSING_MARKS = re.compile(r"[.,!?:;…»”)%]+")

Segment = dict[str, Any]  # start, end and text


class Word(NamedTuple):
    text: str  # with any space before it
    start: float  # seconds
    end: float


def joined(words: Sequence[Word]) -> str:
    return " ".join("".join(word.text for word in words).split())


def segments_of(words: Sequence[Word]) -> list[Segment]:
    groups: list[list[Word]] = []
    for word in words:
        if groups and _CLOSING_MARKS.fullmatch(word.text.strip()):  # French puts a space before some
            groups[-1][-1] = groups[-1][-1]._replace(text=groups[-1][-1].text + word.text)
            continue
        if not groups or word.start - groups[-1][-1].end >= PAUSE or _ends_sentence(groups[-1]):
            groups.append([])
        groups[-1].append(word)
    parts = [part for group in groups for part in _short_enough(group)]
    return [{"start": round(part[0].start, 2), "end": round(part[-1].end, 2), "text": joined(part)} for part in parts]


def subtitles(segments: Sequence[Mapping[str, Any]], form: str) -> str:
    """`form` is srt or vtt."""
    cues = ["WEBVTT\n"] if form == "vtt" else []
    for number, segment in enumerate(segments, start=1):
        times = " --> ".join(_clock(segment[key], "." if form == "vtt" else ",") for key in ("start", "end"))
        if form == "vtt":
            cues.append(f"{times}\n{html.escape(segment['text'], quote=False)}\n")
        else:
            cues.append(f"{number}\n{times}\n{segment['text'].replace('-->', '->')}\n")
    return "".join(f"{cue}\n" for cue in cues)


def _ends_sentence(words: list[Word]) -> bool:
    """A full stop after a short word with a capital, as in Mr., does not."""
    last = words[-1].text.strip()
    return bool(_SENTENCE_END.search(last)) and not (len(last) <= 4 and last.istitle() and last.endswith("."))


def _short_enough(words: list[Word]) -> list[list[Word]]:
    """Halved near the middle, at a pause or a comma if there is one."""
    if len(words) < 2 or (len(joined(words)) <= MAX_CHARACTERS and words[-1].end - words[0].start <= MAX_SECONDS):
        return [words]

    def merit(cut: int) -> float:
        has_comma = not words[cut - 1].text[-1].isalnum()
        return words[cut].start - words[cut - 1].end + 0.3 * has_comma - abs(cut / len(words) - 0.5)

    cut = max(range(1, len(words)), key=merit)
    return _short_enough(words[:cut]) + _short_enough(words[cut:])


def _clock(seconds: float, mark: str) -> str:
    whole, milliseconds = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{milliseconds:03}"
