"""DataFrames of pandas, polars and the like, through narwhals."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_json
from trainkit.data.io.cache import cached
from trainkit.data.table.table import Table, cell_of, table_from_rows, tidy

FILE = "dataframe.csv"  # the name by which a run knows that it must keep a copy, however large
ORIGIN = "the DataFrame"


def is_frame(value: object) -> bool:
    if value is None or isinstance(value, str | int | float | Mapping | Sequence | Path):
        return False
    import narwhals

    try:
        return isinstance(narwhals.from_native(value, pass_through=True), narwhals.DataFrame | narwhals.LazyFrame)
    except narwhals.exceptions.DuplicateError:
        raise InputError("The DataFrame has two columns of one name. Rename one.") from None


def frame_as_file(frame: Any) -> str:
    """A CSV file in the cache, from which a run reads it as any other table."""
    header, rows = _cells(frame)
    lines = [header, *rows]

    def build(folder: Path) -> dict[str, Any]:
        with (folder / FILE).open("w", encoding="utf-8", errors="replace", newline="") as file:
            csv.writer(file).writerows(lines)
        return {}

    return str(cached("frames", sha256_json(lines), build, is_private=True)[0] / FILE)


def frame_as_table(frame: Any) -> Table:
    header, rows = _cells(frame)
    placed = ((f"row {number}", row) for number, row in enumerate(rows))
    return table_from_rows(header, placed, "", Path(ORIGIN), skips_headers=False)


def frame_like(given: Any, rows: list[dict[str, Any]]) -> Any:
    """A DataFrame of the same library, and for pandas with the same index."""
    import narwhals

    columns = {name: [row[name] for row in rows] for name in rows[0]}
    frame = narwhals.from_dict(columns, backend=narwhals.get_native_namespace(given)).to_native()
    index = narwhals.maybe_get_index(narwhals.from_native(given))
    return frame if index is None else frame.set_axis(index)


def _cells(given: Any) -> tuple[list[str], Iterator[list[str]]]:
    """A pandas index counts as columns if it has a name or holds dates."""
    import narwhals

    frame = narwhals.from_native(given)
    frame = frame.collect() if isinstance(frame, narwhals.LazyFrame) else frame
    index = narwhals.maybe_get_index(frame)
    if (
        index is not None
        and (index.dtype.kind == "M" or any(index.names))
        and not set(index.names) & set(frame.columns)
    ):
        frame = narwhals.from_native(given.rename_axis(index.names if any(index.names) else "date").reset_index())
    if not len(frame):
        raise InputError("The DataFrame has no rows.")
    columns = []
    for name in frame.columns:
        column = frame.get_column(name)
        values = column.to_list()
        if column.dtype == narwhals.Float32:  # 0.1, and not 0.10000000149
            values = [float(str(value)) for value in column.to_numpy()]
        pairs = zip(values, column.is_null().to_list(), strict=True)
        columns.append(
            [
                "" if is_null else cell_of(value.tolist() if hasattr(value, "tolist") else value)
                for value, is_null in pairs
            ]
        )
    return [tidy(str(name)) for name in frame.columns], map(list, zip(*columns, strict=True))
