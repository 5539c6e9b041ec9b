"""Cutting a recording at its pauses into pieces that a model can take, and leaving out its silences."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from trainkit.data.audio.audio_files import Samples

FRAME = 0.02  # seconds
LONG_PAUSE = 2.0  # seconds. A model invents words in such a silence, or stops at it.
MARGIN = 0.3  # seconds of a long pause that stay with the speech on each side
STEADY = 4.0  # decibels above the background. Speech does not stay within so few for a long pause's time.
INAUDIBLE = -80.0  # decibels of full scale
GAP = 0.24  # seconds, which part one word's sound from another's

Levels = NDArray[np.float64]


@dataclass(frozen=True)
class Piece:
    samples: Samples
    rate: int
    start: float = 0.0  # seconds into its recording

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    @cached_property
    def _powers(self) -> Levels:
        """Of each frame. A sample counts as its change from the last, which takes out offsets and rumble."""
        size = round(FRAME * self.rate)
        changes = np.diff(self.samples.astype(np.float64), prepend=self.samples[:1])
        frames = np.pad(changes, (0, -len(changes) % size), "edge").reshape(-1, size)
        return np.asarray(np.square(frames).mean(1))

    def levels(self, seconds: float) -> Levels:
        """Each frame's decibels, averaged over so many seconds around it."""
        reach = round(seconds / FRAME / 2)
        window = np.full(2 * reach + 1, 1 / (2 * reach + 1))
        return np.asarray(10 * np.log10(np.convolve(np.pad(self._powers, reach, "reflect"), window, "valid") + 1e-12))

    @cached_property
    def is_voiced(self) -> NDArray[np.bool_]:
        """For each frame: whether it stands out clearly. That times words, and decides nothing about silence."""
        levels = self.levels(0.06)
        return np.asarray(levels > max(np.percentile(levels, 10) + 2 * STEADY, levels.max() - 45))

    def between(self, start: float, end: float) -> "Piece":
        first = max(0, round(start * self.rate))
        return Piece(self.samples[first : round(end * self.rate)], self.rate, self.start + first / self.rate)

    def cut(self, earliest: float, latest: float) -> tuple["Piece", "Piece"]:
        """At the quietest moment in that time. A longer pause is preferred, since it often ends a sentence."""
        levels = self.levels(0.1) + self.levels(min(0.5, self.seconds / 8))
        first = max(1, int(earliest / FRAME))
        moment = (first + int(levels[first : max(first + 1, int(latest / FRAME))].argmin())) * FRAME
        return self.between(0, moment), self.between(moment, self.seconds)

    def without_long_pauses(self) -> list["Piece"]:
        levels = self.levels(0.2)
        is_sound = levels > max(np.percentile(levels, 5) + STEADY, INAUDIBLE)
        if self.seconds < LONG_PAUSE:
            return [self] if levels.max() > INAUDIBLE else []
        parts = []
        for start, end in _runs(is_sound, LONG_PAUSE):
            start = start - MARGIN if start >= LONG_PAUSE / 2 else 0
            parts.append(self.between(start, end + MARGIN if end <= self.seconds - LONG_PAUSE / 2 else self.seconds))
        return parts

    def voiced_span(self, start: float, end: float) -> tuple[float, float]:
        """The longest stretch of sound between two moments of this piece; or all of that time, if it has none."""
        first = int(start / FRAME)
        runs = _runs(self.is_voiced[first : int(end / FRAME)], GAP)
        begins, ends = max(runs, key=lambda run: run[1] - run[0], default=(0, end - start))
        return start + begins, min(start + ends, self.seconds)

    def voiced_seconds(self, start: float, end: float) -> float:
        return float(self.is_voiced[int(start / FRAME) : int(end / FRAME)].sum()) * FRAME


def pieces(blocks: Iterable[Samples], rate: int, longest: float) -> Iterator[tuple[list[Piece], float]]:
    """Those that hold sound, a few at a time, and how many seconds are done. A recording that fits stays whole."""
    rest = Piece(np.zeros(0, np.float32), rate)
    for block in blocks:
        rest = Piece(np.concatenate([rest.samples, block]), rate, rest.start)
        while rest.seconds > longest:
            piece, rest = rest.cut(longest / 2, longest)
            yield piece.without_long_pauses(), rest.start
    spoken = rest.without_long_pauses() if len(rest.samples) else []
    yield [rest] if spoken and not rest.start else spoken, rest.start + rest.seconds


def _runs(is_set: NDArray[np.bool_], gap: float) -> list[tuple[float, float]]:
    """The start and the end in seconds of each run of set frames, across gaps that are shorter than `gap`."""
    frames = np.flatnonzero(is_set)
    runs = np.split(frames, np.flatnonzero(np.diff(frames) * FRAME > gap) + 1)
    return [(int(run[0]) * FRAME, int(run[-1] + 1) * FRAME) for run in runs if len(run)]
