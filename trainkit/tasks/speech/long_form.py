"""Transcribing recordings of any length, with a time for each word.

A recording is cut in its pauses, so no word is heard twice or cut in two, and the pieces are decoded in batches.
"""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainkit.base.extras import quiet_transformers
from trainkit.data.audio.audio_files import AudioFile, stream_audio
from trainkit.data.audio.pauses import Piece, pieces
from trainkit.data.audio.preprocessor import SpeechProcessor
from trainkit.data.examples import padded
from trainkit.models.hf.speech import SpeechModel, Whisper
from trainkit.tasks.speech.subtitles import Word, joined, segments_of

LONGEST_PIECE = 30.0  # seconds
SHORTEST_TO_HALVE = 4.0  # seconds
LONGEST_WORD = 2.0  # seconds of sound. In more, the model has skipped words.
MAX_COMPRESSION = 2.4  # of a text by zlib. With more, the model repeats itself (Radford et al., 2022).


@dataclass
class Transcript:
    name: str
    language: str | None
    seconds: float = 0.0
    words: list[Word] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        words = [
            {"word": text.strip(), "start": round(start, 2), "end": round(end, 2)} for text, start, end in self.words
        ]
        heard = {"text": joined(self.words), "language": self.language, "duration": round(self.seconds, 3)}
        return heard | {"segments": segments_of(self.words), "words": words}


@dataclass(frozen=True)
class Listener:
    model: SpeechModel
    processor: SpeechProcessor
    batch: int
    lock: AbstractContextManager[Any] = field(default_factory=nullcontext)  # held while a batch is decoded

    def transcripts(
        self, files: Iterable[tuple[AudioFile, str]], advance: Callable[[int], None] = lambda _: None
    ) -> Iterator[Transcript]:
        """Each file comes with its name. `advance` is told of the seconds that have been read."""
        waiting: list[tuple[Transcript, Piece]] = []
        read: list[Transcript] = []  # those whose last pieces may still wait
        rate = self.processor.rate
        for file, name in files:
            transcript = Transcript(name, self.processor.language)
            blocks = stream_audio(file, name, rate)
            for found, seconds in pieces(blocks, rate, min(LONGEST_PIECE, self.processor.longest)):
                advance(round(seconds) - round(transcript.seconds))
                transcript.seconds = seconds
                waiting += [(transcript, piece) for piece in found]
                if len(waiting) >= self.batch:
                    self._add_words(waiting)
                    yield from read
                    waiting, read = [], []
            read.append(transcript)
        if waiting:
            self._add_words(waiting)
        yield from read

    def _add_words(self, waiting: list[tuple[Transcript, Piece]]) -> None:
        with self.lock, torch.no_grad(), quiet_transformers():
            for (transcript, _), words in zip(waiting, self._words(waiting), strict=True):
                transcript.words += words
        for transcript, _ in waiting:
            if not transcript.words:  # what was detected in music or noise means nothing
                transcript.language = self.processor.language

    def _words(self, waiting: list[tuple[Transcript, Piece]]) -> list[list[Word]]:
        """A piece in which the model has skipped words or has repeated itself is heard again, in halves."""
        inputs = torch.from_numpy(padded([self.processor.features(piece.samples) for _, piece in waiting]))
        encoded = self.model.encode(inputs.to(next(self.model.parameters()).device))
        self._detect_languages(waiting, encoded)
        languages = [transcript.language for transcript, _ in waiting]
        heard = self.model.listen(encoded, languages, [piece.seconds for _, piece in waiting])
        found = []
        halves: dict[int, list[tuple[Transcript, Piece]]] = {}
        for number, ((transcript, piece), (ids, times)) in enumerate(zip(waiting, heard, strict=True)):
            words = list(itertools.starmap(Word, self.processor.words(ids, times)))
            if piece.seconds >= SHORTEST_TO_HALVE and _is_doubtful(words, piece):
                halves[number] = [(transcript, half) for half in piece.cut(piece.seconds / 3, 2 * piece.seconds / 3)]
            found.append([_placed(word, piece) for word in words])
        for number, pair in halves.items():
            found[number] = list(itertools.chain.from_iterable(self._words(pair)))
        return found

    def _detect_languages(self, waiting: list[tuple[Transcript, Piece]], encoded: list[Tensor]) -> None:
        """Of the recordings that have none yet, from their first pieces."""
        if not self.processor.is_multilingual or all(transcript.language for transcript, _ in waiting):
            return
        assert isinstance(self.model, Whisper)
        scores = self.model.language_scores(encoded).exp().cpu() * torch.tensor([[one.seconds] for _, one in waiting])
        for transcript, _ in waiting:
            is_own = torch.tensor([other is transcript for other, _ in waiting])
            transcript.language = transcript.language or self.model.languages[int(scores[is_own].sum(0).argmax())]


def _is_doubtful(words: list[Word], piece: Piece) -> bool:
    text = joined(words).encode()
    moments = [0, *(word.start for word in words), words[-1].end, piece.seconds] if words else []
    has_gap = any(piece.voiced_seconds(*span) > LONGEST_WORD for span in itertools.pairwise(moments))
    return has_gap or len(text) > MAX_COMPRESSION * len(zlib.compress(text))


def _placed(word: Word, piece: Piece) -> Word:
    """In the recording's time, and without the pause that its tokens may span."""
    start, end = piece.voiced_span(word.start, word.end)
    return Word(word.text, piece.start + start, piece.start + max(start, end))
