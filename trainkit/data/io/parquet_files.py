"""A Parquet file's rows, a few at a time."""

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
            batches = stored.iter_batches(ROWS_AT_ONCE)
            if shortest_floats:
                batches = map(_with_shortest_floats, batches)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), start=1)
    except (arrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is a damaged or incomplete Parquet file ({error}). Fetch it again.") from None


def _with_shortest_floats(batch: Any) -> Any:
    for number, column in enumerate(batch.columns):
        if column.type == "float32":
            batch = batch.set_column(number, batch.schema.names[number], column.cast("string").cast("float64"))
    return batch
