"""Image files' labels from a table, which data.labels names."""

from collections import Counter
from pathlib import PurePosixPath

from trainkit.base import units
from trainkit.base.console import join_names, say
from trainkit.base.errors import InputError
from trainkit.config.data import DataConfig
from trainkit.data.io.sources import SourceFile
from trainkit.data.table.table import Table, column_key, tidy
from trainkit.data.table.table_files import read_table

FILE_COLUMNS = ("file_name", "filename", "file", "file_path", "path", "image", "image_name", "image_id", "name", "id")


def labels_from_table(images: list[SourceFile], table_files: list[SourceFile], data: DataConfig) -> Table:
    """A row for each image, in their order. The label's column is the first, and the file names are left out."""
    table = read_table([file.path for file in table_files], data, FILE_COLUMNS)
    file_key = next(key for key in FILE_COLUMNS if key in table.cells)
    label_key = _label_key(table, file_key, data)
    by_name = _images_by_name(images)
    rows: dict[int, int] = {}
    for row, cell in enumerate(table.cells[file_key]):
        parts = PurePosixPath(cell.replace("\\", "/")).parts  # it may start with folders above the images' own
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        image = next((by_name[ending] for ending in endings if ending in by_name), None)
        if image is not None and rows.setdefault(image, row) != row:
            raise InputError(
                f"{table.places[rows[image]]} and {table.places[row]} both name {images[image].name}. "
                "Give each image one row, with all its tags in one cell."
            )
    if unlisted := [file.name for image, file in enumerate(images) if image not in rows]:
        raise InputError(
            f"{table.origin} has no row for {units.plural(len(unlisted), 'image')}: {join_names(unlisted, 5)}. "
            f"Add each to its column {table.names[file_key]}, or move it away."
        )
    if unused := len(table.places) - len(rows):
        say(f"note   {table.origin} also has {units.plural(unused, 'row')} for images that are not in this folder.")
    chosen = table.select([rows[image] for image in range(len(images))])
    keys = [label_key, *(key for key in table.cells if key not in (label_key, file_key))]
    names = {key: table.names[key] for key in keys}
    return Table(table.origin, table.delimiter, names, {key: chosen.cells[key] for key in keys}, chosen.places)


def _label_key(table: Table, file_key: str, data: DataConfig) -> str:
    if data.label:
        return table.key_of(data.label, "data.label")
    others = [key for key in table.cells if key not in (file_key, column_key(data.group or ""))]
    if len(others) != 1:
        columns = join_names(list(table.names.values()), 20)
        raise InputError(f"Name the column of {table.origin} that has the labels, as data.label. It has: {columns}.")
    return others[0]


def _images_by_name(images: list[SourceFile]) -> dict[str, int]:
    """By path below their folder; and where it is unique, by that without its extension or its folders."""
    paths = [PurePosixPath(tidy(file.name)) for file in images]
    short_names = [{str(path.with_suffix("")), path.name, path.stem} for path in paths]
    uses = Counter(name for names in short_names for name in names)
    unique = {name: image for image, names in enumerate(short_names) for name in names if uses[name] == 1}
    return unique | {str(path): image for image, path in enumerate(paths)}
