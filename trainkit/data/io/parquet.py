"""A Parquet file's rows, a few at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainkit.base.errors import InputError
from trainkit.base.extras import import_extra


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" and (path.suffix.lower() in (".parquet", ".pq") or b"\0" in file.read(4096))


def parquet_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    parquet = import_extra("pyarrow.parquet", "tables", "Reading Parquet")
    try:
        with path.open("rb") as file:
            rows = (row for batch in parquet.ParquetFile(file).iter_batches(256) for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                yield f"{path}, row {number}", {name: _without_nulls(value) for name, value in row.items()}
    except (import_extra("pyarrow", "tables", "Reading Parquet").ArrowException, OSError) as error:
        raise InputError(f"{path} is a damaged or incomplete Parquet file ({error}). Fetch it again.") from None


def _without_nulls(value: Any) -> Any:
    """In Parquet every object of a column has every field, with null for those that it was saved without."""
    if isinstance(value, dict):
        return {name: _without_nulls(one) for name, one in value.items() if one is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
