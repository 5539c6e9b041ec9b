"""Tokenizing a stream of any length in bounded memory, with the ids that the whole text would get at once."""

import random
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from trainkit.base.errors import InputError
from trainkit.data.text.documents import BREAK
from trainkit.data.text.tokenizer import Ids, Tokenizer

SPAN = 8192  # roughly how many characters go to `tokenizers` as one text
LOOK_BACK = 64  # characters of the span before, tokenized again so that a span does not look like the start of a text
BATCH = 1 << 17  # characters tokenized in one parallel call

# BPE training keeps every distinct word in memory, at about a hundred times its size.
SAMPLE_CHARACTERS = 16_000_000
SAMPLE_DISTINCT_BYTES = 1_200_000

_WORD_EDGE = re.compile(r"(?<=\S)(?= \w)|(?<=\S\n)(?=\S)")  # where pre-tokenizers split anyway


def tokenize(pieces: Iterable[str], tokenizer: Tokenizer, what: str, prefix: Sequence[int] = ()) -> Iterator[Ids]:
    """Ids for a stream of text, in which BREAK becomes end-of-text. Each document starts with `prefix`."""
    if tokenizer.look_up("", what) is not None and not prefix:
        yield from (ids for piece in pieces if (ids := tokenizer.look_up(piece, what)) is not None)
        return
    batch: list[tuple[str, str]] = []
    size = 0
    before = ""
    for span in spans(pieces):
        batch.append((before, span))
        size += len(span)
        before = "" if span.endswith(BREAK) else span[-LOOK_BACK:]
        if size >= BATCH:
            yield _encode_spans(batch, tokenizer, what, prefix)
            batch = []
            size = 0
    yield _encode_spans(batch, tokenizer, what, prefix)


def spans(pieces: Iterable[str]) -> Iterator[str]:
    """The stream cut after every BREAK, and between words. The cuts do not depend on the sizes of the pieces."""
    text = ""
    for piece in pieces:
        text += piece
        start = 0
        while len(text) - start > 4 * SPAN:
            end = _cut(text, start)
            yield text[start:end]
            start = end
        text = text[start:]
    start = 0
    while start < len(text):
        end = _cut(text, start)
        yield text[start:end]
        start = end


def _cut(text: str, start: int) -> int:
    limit = min(start + 4 * SPAN, len(text))
    edge = _WORD_EDGE.search(text, start + SPAN, limit)
    end = edge.start() if edge else limit
    return text.find(BREAK, start, end) + 1 or end


def _encode_spans(batch: list[tuple[str, str]], tokenizer: Tokenizer, what: str, prefix: Sequence[int]) -> Ids:
    texts = [text for before, span in batch for text in (before, before + span.removesuffix(BREAK))]
    try:
        encoded = [encoding.ids for encoding in tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)]
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{what} cannot be tokenized with this tokenizer: {error}") from None
    ids: list[int] = []
    for (before, span), known, joined in zip(batch, encoded[::2], encoded[1::2], strict=True):
        if not before and joined[: len(prefix)] != list(prefix):  # the text may spell it out already
            ids += prefix
        if joined[: len(known)] == known:
            ids += joined[len(known) :]
        else:  # the cut fell inside a word that is longer than any span
            ids += tokenizer.encode(span.removesuffix(BREAK), what)
        if span.endswith(BREAK) and tokenizer.end_of_text is not None:
            ids.append(tokenizer.end_of_text)
    return np.array(ids, dtype=np.int64)


def bpe_sample(pieces: Iterable[str], characters: int) -> list[str]:
    """What BPE learns from: the whole stream or, if its `characters` are too many, spans from all over it."""
    rng = random.Random(0)
    sample = [span.removesuffix(BREAK) for span in spans(pieces) if rng.random() * characters < SAMPLE_CHARACTERS]
    sample.sort(key=lambda _: rng.random())
    seen: set[str] = set()
    distinct_bytes = 0
    for number, span in enumerate(sample):
        new = set(re.findall(r"[^\W\d]+|\d+|[^\w\s]+", span)) - seen
        seen |= new
        distinct_bytes += len("".join(new).encode())
        if distinct_bytes > SAMPLE_DISTINCT_BYTES:
            return sample[:number]
    return sample
