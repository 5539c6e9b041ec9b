"""A text as separate records: windows that share no token, and that start anew with each document."""

from dataclasses import dataclass

import numpy as np

from trainkit.data.order import Indices
from trainkit.data.text.bins import Tokens

PADDING = -1


@dataclass(frozen=True)
class Windows:
    tokens: Tokens
    spans: Indices  # (windows, 2): where each starts and ends
    length: int  # of a whole window. The last one of a document may be shorter.
    end_of_text: int | None  # the token between documents, if the tokenizer has one

    @staticmethod
    def of(tokens: Tokens, length: int, shortest: int, end_of_text: int | None) -> "Windows":
        """Windows of fewer than `shortest` tokens have no target, and are left out."""
        ends, offset = [], 0
        for ids in tokens.pieces():
            ends += (offset + np.flatnonzero(ids == end_of_text) + 1).tolist()
            offset += len(ids)
        ends.append(len(tokens) + (end_of_text is not None))  # so the last document ends as the others do
        spans = [
            (start, min(start + length, end))
            for first, end in zip([0, *ends], ends, strict=False)
            for start in range(first, end - shortest + 1, length)
        ]
        return Windows(tokens, np.array(spans, np.int64).reshape(-1, 2), length, end_of_text)

    def __len__(self) -> int:
        return len(self.spans)

    def take(self, indices: Indices) -> Indices:
        """(windows, length), padded at the end."""
        positions = self.spans[indices, :1] + np.arange(self.length)
        ids = self.tokens.take(np.minimum(positions, len(self.tokens) - 1))
        ids[positions >= len(self.tokens)] = self.end_of_text or 0
        return np.where(positions < self.spans[indices, 1:], ids, PADDING)
