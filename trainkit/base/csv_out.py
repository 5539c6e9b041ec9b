"""CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

_FORMULA = re.compile(r"[=@\t\r]|[-+](?![\d.]+$)")


def csv_text(rows: Iterable[Sequence[Any]]) -> str:
    """Text that a spreadsheet would run as a formula is prefixed with a quote."""
    text = io.StringIO()
    rows = list(rows)
    texts = {cell for row in rows for cell in row if isinstance(cell, str)}
    if formulas := set(filter(_FORMULA.match, texts)):
        rows = [[f"'{cell}" if isinstance(cell, str) and cell in formulas else cell for cell in row] for row in rows]
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()
