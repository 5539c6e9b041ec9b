"""Image files' labels from a table, which data.labels names."""

from collections import Counter
from pathlib import Path, PurePosixPath

from trainkit.base import units
from trainkit.base.console import join_names, say, silenced
from trainkit.base.errors import InputError
from trainkit.config.data import DataConfig
from trainkit.data.io.sources import SourceFile
from trainkit.data.table.table import Table, column_key, tidy
from trainkit.data.table.table_files import read_table

FILE_COLUMNS = (
    *("file_name", "filename", "file", "file_path", "path", "image", "image_name", "image_id", "name", "id"),
    *("filepath", "image_path", "img", "img_name", "img_path", "imageid", "image_file", "photo"),
)
LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category", "tags", "target")


def labels_from_table(images: list[SourceFile], table_files: list[SourceFile], data: DataConfig) -> Table:
    """A row for each image, in their order. The label's column is the first, and the file names are left out."""
    table = read_table([file.path for file in table_files], data, FILE_COLUMNS)
    by_name = _images_by_name([file.name for file in images])
    file_key, _ = _file_key(table, by_name)
    label_key = _label_key(table, file_key, data)
    rows: dict[int, int] = {}
    for row, cell in enumerate(table.cells[file_key]):
        image = _image_named(cell, by_name)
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


def labels_images(path: Path, names: list[str], data: DataConfig, has_class_folders: bool) -> bool:
    """Whether a file is a table with a row for most of these images. Beside class folders, it must name its labels."""
    try:
        with silenced():
            table = read_table([path], data, FILE_COLUMNS)
    except InputError:
        if path.name.lower().startswith(("metadata.", "labels.")) and not has_class_folders:
            raise
        return False
    has_labels = len(table.cells) > 1 and (data.label or not has_class_folders or table.cells.keys() & LABEL_COLUMNS)
    return bool(has_labels) and 2 * _file_key(table, _images_by_name(names))[1] > len(names)


def _file_key(table: Table, by_name: dict[str, int]) -> tuple[str, int]:
    """The column that names the most images, and how many."""
    keys = [key for key in FILE_COLUMNS if key in table.cells]
    counts = {key: len({_image_named(cell, by_name) for cell in table.cells[key]} - {None}) for key in keys}
    return max(counts.items(), key=lambda pair: pair[1], default=("", 0))


def _image_named(cell: str, by_name: dict[str, int]) -> int | None:
    parts = PurePosixPath(cell.replace("\\", "/")).parts  # it may start with folders above the images' own
    endings = ["/".join(parts[start:]) for start in range(len(parts))]
    return next((by_name[name] for ending in endings for name in (ending, ending.lower()) if name in by_name), None)


def _label_key(table: Table, file_key: str, data: DataConfig) -> str:
    if data.label:
        return table.key_of(data.label, "data.label")
    others = [key for key in table.cells if key not in (file_key, column_key(data.group or ""))]
    others = [key for key in others if key in LABEL_COLUMNS] or others
    if len(others) != 1:
        columns = join_names(list(table.names.values()), 20)
        raise InputError(f"Name the column of {table.origin} that has the labels, as data.label. It has: {columns}.")
    return others[0]


def _images_by_name(names: list[str]) -> dict[str, int]:
    """By path below their folder; and where it is unique, by that in lower case, or with no extension or folders."""
    paths = [PurePosixPath(tidy(name)) for name in names]
    short_names = [{str(path), str(path.with_suffix("")), path.name, path.stem} for path in paths]
    lower_case = [{name.lower() for name in own} for own in short_names]
    return _unique(lower_case) | _unique(short_names) | {str(path): image for image, path in enumerate(paths)}


def _unique(names: list[set[str]]) -> dict[str, int]:
    uses = Counter(name for own in names for name in own)
    return {name: image for image, own in enumerate(names) for name in own if uses[name] == 1}
