"""From a query or a document to the token ids of an embedding model."""

from collections.abc import Sequence

import numpy as np

from trainkit.base import units
from trainkit.base.console import say
from trainkit.data.order import Indices
from trainkit.data.text.preprocessor import CHARACTERS_A_TOKEN, ROWS_AT_ONCE
from trainkit.data.transformers_files import TransformersFiles


class SentenceTokenizer:
    def __init__(self, pretrained: TransformersFiles, context: int) -> None:
        self.settings = pretrained.sentence_settings
        self.context = context
        self._tokenizer = pretrained.tokenizer
        self._cut = 0

    def __call__(self, texts: Sequence[str], input_type: str | None) -> list[Indices]:
        ids, cut = self.with_cuts(texts, input_type)
        self._cut += len(cut)
        return ids

    def with_cuts(self, texts: Sequence[str], input_type: str | None) -> tuple[list[Indices], list[int]]:
        """Each text's ids, with the prefix; and which of the texts were cut to the context."""
        prefix = self.settings.prefix(input_type)
        ids: list[Indices] = []
        cut = []
        for start in range(0, len(texts), ROWS_AT_ONCE):
            part = [
                (prefix + text[: CHARACTERS_A_TOKEN * self.context]) for text in texts[start : start + ROWS_AT_ONCE]
            ]
            part = [text.lower() for text in part] if self.settings.lowers_case else part
            encoded = self._tokenizer(part, truncation=True, max_length=self.context)
            cut += [start + number for number, encoding in enumerate(encoded.encodings) if encoding.overflowing]
            ids += [np.array(tokens, np.int64) for tokens in encoded["input_ids"]]
        return ids, cut

    def say_cut(self) -> None:
        """Of all the texts since it last said so."""
        if self._cut:
            say(f"note   {units.plural(self._cut, 'text')} had to be cut to model.context, {self.context:,} tokens.")
        self._cut = 0

    def describe(self) -> str:
        query, document = map(self.settings.prefix, ("query", "document"))
        prefixes = f"; queries start with {query!r}, and documents with {document!r}" if query or document else ""
        return f"{self.settings.pooling} pooling{prefixes}"
