"""A Parquet file's rows, a few at a time."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trainkit.base.errors import InputError
from trainkit.base.extras import import_extra
from trainkit.data.io.text_files import open_bytes

ROWS_AT_ONCE = 256  # few, since a row may hold a whole document


def parquet_rows(
    path: Path, shortest_floats: bool = False, check_cells: Callable[[int], None] | None = None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with its number, from 1. `check_cells` gets the file's count of cells before any is read.

    With `shortest_floats`, a float32 of 0.1 is read as 0.1, and not as 0.10000000149.
    """
    parquet = import_extra("pyarrow.parquet", "tables", "Reading Parquet")
    arrow = import_extra("pyarrow", "tables", "Reading Parquet")
    try:
        with open_bytes(path) as file:
            stored = parquet.ParquetFile(file)
            if check_cells:
                check_cells(stored.metadata.num_rows * stored.metadata.num_columns)
            batches = (_in_microseconds(batch, arrow) for batch in stored.iter_batches(ROWS_AT_ONCE))
            if shortest_floats:
                batches = (_with_shortest_floats(batch) for batch in batches)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), start=1)
    except (arrow.ArrowException, OSError, OverflowError) as error:
        raise InputError(f"{path} is a damaged or incomplete Parquet file ({error}). Fetch it again.") from None


def class_names(path: Path, column: str) -> list[str]:
    """For a column of lists of numbers, the names that Hugging Face's `datasets` has stored for them, if any."""
    with open_bytes(path) as file:
        metadata = import_extra("pyarrow.parquet", "tables", "Reading Parquet").read_schema(file).metadata or {}
    try:
        feature = json.loads(metadata[b"huggingface"])["info"]["features"][column]
        return list(map(str, (feature[0] if isinstance(feature, list) else feature["feature"])["names"]))
    except (LookupError, TypeError, ValueError):
        return []


def _in_microseconds(batch: Any, arrow: Any) -> Any:
    """Python's times have no nanoseconds, which are what pandas writes."""

    def coarser(kind: Any) -> Any:
        if arrow.types.is_struct(kind):
            return arrow.struct([field.with_type(coarser(field.type)) for field in kind])
        if arrow.types.is_list(kind) or arrow.types.is_large_list(kind):
            return kind if (inner := coarser(kind.value_type)) == kind.value_type else arrow.large_list(inner)
        if getattr(kind, "unit", None) != "ns":
            return kind
        if arrow.types.is_timestamp(kind):
            return arrow.timestamp("us", kind.tz)
        return arrow.duration("us") if arrow.types.is_duration(kind) else arrow.time64("us")

    schema = arrow.schema([field.with_type(coarser(field.type)) for field in batch.schema])
    return batch if schema == batch.schema else batch.cast(schema, safe=False)


def _with_shortest_floats(batch: Any) -> Any:
    for number, column in enumerate(batch.columns):
        if column.type == "float32":
            batch = batch.set_column(number, batch.schema.names[number], column.cast("string").cast("float64"))
    return batch
