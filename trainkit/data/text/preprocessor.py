"""From a table's text columns to the token ids of a pretrained text encoder."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from trainkit.base import units
from trainkit.base.console import Progress, join_names, say
from trainkit.data.examples import Examples, InputArray
from trainkit.data.order import Indices
from trainkit.data.preprocessor import FitOptions, Warn
from trainkit.data.table.column_kinds import text_and_id_columns
from trainkit.data.table.columns import TextColumn
from trainkit.data.table.numbers import Notation
from trainkit.data.table.rows import RawRows, RowPreprocessor
from trainkit.data.transformers_files import TransformersFiles

ROWS_AT_ONCE = 1000
CHARACTERS_A_TOKEN = 100  # a cell is cut to this many times the context before it is tokenized


@dataclass(frozen=True, kw_only=True)
class TextPreprocessor(RowPreprocessor):
    shape: list[int]  # the context

    @property
    def separator(self) -> str:
        """Between the texts of several columns."""
        assert self.pretrained
        return f" {self.pretrained.tokenizer.sep_token or ''} "

    @classmethod
    def fit(cls, raw: RawRows, options: FitOptions) -> Self:
        table = raw.table
        texts, ids = text_and_id_columns(table, raw.data, raw.guesses)
        say(f"note   Text columns: {join_names([table.names[key] for key in texts], 8)}. data.text changes that.")
        if unused := [name for key, name in table.names.items() if key not in (*texts, *ids, raw.label_key)]:
            say(f"note   The model takes only text, so these columns are left out: {join_names(unused, 8)}.")
        assert options.pretrained
        return cls.of_columns(options.pretrained, options.context, texts, ids, table.delimiter)

    @classmethod
    def of_columns(
        cls, pretrained: TransformersFiles, context: int, texts: list[str], ids: list[str], delimiter: str = ""
    ) -> Self:
        return cls(
            columns=[TextColumn(name=key, kind="text") for key in texts],
            ids=ids,
            encoding="tokens",
            shape=[context],
            notation=Notation(None, delimiter),  # for a numeric target
            pretrained=pretrained,
        )

    def encode(self, raw: RawRows, warn: Warn = say) -> Examples:
        """The ids are (rows, context), padded with -1."""
        assert self.pretrained
        table = raw.table
        (context,) = self.shape
        columns = [table.cells[table.key_of(key, "The model's inputs")] for key in self.keys]
        texts = list(map(self.separator.join, zip(*columns, strict=True)))
        ids = []
        cut = 0
        with Progress("tokenizing", len(texts)) as progress:
            for start in range(0, len(texts), ROWS_AT_ONCE):
                part = [text[: CHARACTERS_A_TOKEN * context] for text in texts[start : start + ROWS_AT_ONCE]]
                encoded = self.pretrained.tokenizer(part, truncation=True, max_length=context)
                ids += [np.array(tokens, np.int32) for tokens in encoded["input_ids"]]
                cut += sum(bool(encoding.overflowing) for encoding in encoded.encodings or [])
                progress.advance(len(part))
        if cut:
            warn(f"{units.plural(cut, 'text')} of {len(texts):,} had to be cut to model.context, {context:,} tokens.")

        def read(rows: Indices) -> InputArray:
            inputs = np.full((len(rows), context), -1, np.float32)
            for line, row in zip(inputs, rows.tolist(), strict=True):
                line[: len(ids[row])] = ids[row]
            return inputs

        return Examples(np.arange(len(texts)), read, lambda row: self.show(table, row))
