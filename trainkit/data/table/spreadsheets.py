"""A workbook's sheets as tables, with the values that a person sees in them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from trainkit.base.console import join_names, say
from trainkit.base.errors import InputError, suggestion
from trainkit.base.extras import import_extra
from trainkit.config.data import DataConfig
from trainkit.data.io.csv_files import HEADER_WITHIN
from trainkit.data.io.text_files import open_bytes
from trainkit.data.table.table import Table, cell_of, missing_column, names_any, names_for, table_from_rows

Cell = tuple[int, int]  # its row and its column, from 0


@dataclass(frozen=True)
class _Sheet:
    name: str
    cells: list[list[str]]  # from the sheet's first row, and the first column that holds anything
    merged: list[tuple[Cell, Cell]]  # the first and the last cell of each range
    is_visible: bool

    def rows(self, start: int) -> list[tuple[int, list[str]]]:
        """Those from row `start` on that hold anything, each with its number from 1."""
        return [(number, row) for number, row in enumerate(self.cells[start:], start=start + 1) if any(row)]

    def fill_merged_cells(self, start: int) -> None:
        """From row `start` on. A heading that spans the whole table is no value of its columns."""
        for (top, left), (bottom, right) in self.merged:
            if start <= top < len(self.cells) and 0 <= left < len(self.cells[top]):
                last = left if right - left + 1 >= len(self.cells[top]) else min(right, len(self.cells[top]) - 1)
                for row in self.cells[top : bottom + 1]:
                    row[left : last + 1] = [self.cells[top][left]] * (last + 1 - left)


def read_workbook(path: Path, data: DataConfig, wanted: Collection[str]) -> Table:
    """The sheets that have the same columns as the first with a wanted one, joined."""
    first, *others = read_sheets(path, data, wanted)
    alike = [other for other in others if other.names.keys() == first.names.keys()]
    if others:
        left_out = [other.sheet for other in others if other.names.keys() != first.names.keys()]
        but = f", and not {join_names(left_out, 8)}, whose columns differ" if left_out else ""
        read = join_names([table.sheet for table in (first, *alike)], 8)
        say(f"{path.name}: reading the sheets {read}{but}. data.sheet changes that.")
    for table in (first, *alike) if alike else ():
        table.places = [f"{path}[{table.sheet}]{place.removeprefix(str(path))}" for place in table.places]
    return first.joined(*alike)


def read_sheets(
    path: Path, data: DataConfig, wanted: Collection[str], fills_merged_cells: bool = True
) -> Iterator[Table]:
    """Each sheet whose header has a wanted column, and that has rows. There is at least one, or it raises."""
    sheets = _sheets(path)
    if data.sheet:
        names = [sheet.name for sheet in sheets]
        if unknown := next((name for name in data.sheet if name not in names), None):
            raise InputError(
                f"{path} has no sheet {unknown!r}.{suggestion(unknown, names)} It has: {join_names(names, 20)}."
            )
        sheets = [sheet for sheet in sheets if sheet.name in data.sheet]
    starts = {sheet.name: _header_row(sheet, wanted) for sheet in sheets}
    found = [sheet for sheet in sheets if starts[sheet.name]]
    if fills_merged_cells and not data.sheet:
        found = [sheet for sheet in found if sheet.is_visible] or found
    found = [sheet for sheet in found if sheet.rows(starts[sheet.name])] or found[:1]
    if not found and not (data.columns and sheets):
        raise missing_column(path, wanted, [row for _, row in sheets[0].rows(0)[:HEADER_WITHIN]] if sheets else [])
    for sheet in found or sheets[:1]:
        start = starts[sheet.name]
        header = (
            sheet.cells[start - 1] if start else names_for(len(sheet.cells[0]), data.columns or [], data.label, path)
        )
        if start > sheet.rows(0)[0][0] or len(sheets) > len(found) == 1:
            say(f"{path.name}: reading the sheet {sheet.name!r}, from its header in row {start}.")
        if fills_merged_cells:
            sheet.fill_merged_cells(start)
        table = table_from_rows(header, ((f"{path}:{number}", row) for number, row in sheet.rows(start)), "", path)
        table.sheet = sheet.name
        yield table


def _header_row(sheet: _Sheet, wanted: Collection[str]) -> int:
    """Its number from 1, or 0 if there is none. Of several it is the widest, since a title may name a column too."""
    widths = {number: sum(map(bool, row)) for number, row in sheet.rows(0)[:HEADER_WITHIN] if names_any(row, wanted)}
    return max(widths, key=widths.__getitem__, default=0)


def _sheets(path: Path) -> list[_Sheet]:
    """Those that hold anything."""
    calamine = import_extra("python_calamine", "tables", "Reading a spreadsheet")
    sheets = []
    try:
        with open_bytes(path) as file:
            workbook = calamine.CalamineWorkbook.from_filelike(file)
        for about in workbook.sheets_metadata:
            sheet = workbook.get_sheet_by_name(about.name)
            top, left = sheet.start or (0, 0)
            cells = [list(map(cell_of, row)) for row in sheet.to_python()]
            if any(map(any, cells)):
                above = [[""] * len(cells[0]) for _ in range(top)]
                ranges = sheet.merged_cell_ranges or []
                merged = [((first[0], first[1] - left), (last[0], last[1] - left)) for first, last in ranges]
                sheets.append(
                    _Sheet(about.name, above + cells, merged, about.visible == calamine.SheetVisibleEnum.Visible)
                )
    except calamine.CalamineError as error:
        raise InputError(
            f"{path} is an archive, or a spreadsheet that cannot be read ({error}). "
            "Unpack it, or save the sheet as CSV."
        ) from None
    return sheets
