"""From a table's text columns to the token ids of a pretrained text encoder."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from trainkit.base import units
from trainkit.base.console import Progress, join_names, say
from trainkit.config.data import DataConfig
from trainkit.data.examples import InputArray
from trainkit.data.order import Indices
from trainkit.data.table.column_kinds import text_and_id_columns
from trainkit.data.table.numbers import Notation
from trainkit.data.table.table import Table, column_key
from trainkit.data.transformers_files import TransformersFiles

ROWS_AT_ONCE = 1000
CHARACTERS_A_TOKEN = 100  # a cell is cut to this many times the context before it is tokenized


def text_preprocessing(texts: list[str], ids: list[str], context: int, delimiter: str = "") -> dict[str, Any]:
    return {
        "columns": [{"name": key, "kind": "text"} for key in texts],
        "ids": ids,
        "encoding": "tokens",
        "shape": [context],
        "notation": asdict(Notation(None, delimiter)),  # for a numeric target
    }


def fit_text(table: Table, data: DataConfig, context: int) -> dict[str, Any]:
    texts, ids = text_and_id_columns(table, data)
    say(f"note   Text columns: {join_names([table.names[key] for key in texts], 8)}. data.text changes that.")
    if unused := [name for key, name in table.names.items() if key not in (*texts, *ids, column_key(data.label))]:
        say(f"note   The model takes only text, so these columns are left out: {join_names(unused, 8)}.")
    return text_preprocessing(texts, ids, context, table.delimiter)


def encode_text(
    table: Table, how: Mapping[str, Any], files: TransformersFiles, warn: Callable[[str], None]
) -> Callable[[Indices], InputArray]:
    """From rows to ids (rows, context), padded with -1. Several columns are joined by the separator token."""
    tokenizer, (context,) = files.tokenizer, how["shape"]
    columns = [table.cells[table.key_of(column["name"], "The model's inputs")] for column in how["columns"]]
    texts = [f" {tokenizer.sep_token or ''} ".join(cells) for cells in zip(*columns, strict=True)]
    ids, too_long = [], 0
    with Progress("tokenizing", len(texts)) as progress:
        for start in range(0, len(texts), ROWS_AT_ONCE):
            part = [text[: CHARACTERS_A_TOKEN * context] for text in texts[start : start + ROWS_AT_ONCE]]
            encoded = tokenizer(part, truncation=True, max_length=context)
            ids += [np.array(one, np.int32) for one in encoded["input_ids"]]
            too_long += sum(bool(one.overflowing) for one in encoded.encodings or [])
            progress.advance(len(part))
    if too_long:
        warn(f"{units.plural(too_long, 'text')} of {len(texts):,} had to be cut to model.context, {context:,} tokens.")

    def read(rows: Indices) -> InputArray:
        inputs = np.full((len(rows), context), -1, np.float32)
        for line, row in zip(inputs, rows.tolist(), strict=True):
            line[: len(ids[row])] = ids[row]
        return inputs

    return read
