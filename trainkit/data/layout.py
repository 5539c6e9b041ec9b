"""What the names in a data folder say: which files are the splits, and which table has the images' labels."""

import re
from pathlib import Path

from trainkit.base.console import join_names, say
from trainkit.config.data import DataConfig
from trainkit.config.load import is_url
from trainkit.data.image.label_table import labels_images
from trainkit.data.io.archives import archive_in, on_disk
from trainkit.data.io.sources import SPLIT_NAMES, entries_of, files_at, is_image_file, split_key
from trainkit.data.table.table_files import SUFFIXES as TABLE_SUFFIXES

_TABLES = tuple(suffix for suffix in TABLE_SUFFIXES if suffix not in (".txt", ".gz"))

Keys = dict[str, Path]  # under `data`


def with_layout(data: DataConfig) -> DataConfig:
    """The config that names each part of the folder or the archive at data.path."""
    if isinstance(data.path, list):
        return _with_layout_of_each(data)
    if data.kind == "tokens" or not data.path or data.sha256 or is_url(data.path):
        return data
    given = Path(data.path)
    if data.kind == "images" and _is_table(given) and not data.labels:
        keys = {"path": given.parent, "labels": given}
    elif on_disk(given).is_dir():
        is_media = data.kind in ("images", "audio")
        root = _unwrapped(given, data) if is_media or archive_in(given) else given
        keys = (_split_media(root, data) if is_media else _split_files(root)) or {"path": root}
        keys = {key: path for key, path in keys.items() if key == "path" or getattr(data, key) is None}
        keys = _with_label_tables(keys, root, data) if data.kind == "images" else keys
        if keys != {"path": root}:
            named = (f"data.{key} is {_shown(path, root)}" for key, path in sorted(keys.items()) if path != root)
            say(f"note   {', '.join(named)} in {root}.")
    else:
        return data
    return data.model_copy(update={key: str(path) for key, path in keys.items()})


def _with_layout_of_each(data: DataConfig) -> DataConfig:
    sources = [with_layout(source) for source in data.sources.values()]
    if not data.test_path and any(source.test_path for source in sources):
        say("note   With several sources, their test files are not used. Score one with `trainkit eval --data PATH`.")
    val_paths = [source.val_path for source in sources]
    keys = {"path": [source.path for source in sources], "val_path": val_paths if any(val_paths) else None}
    return data.model_copy(update=keys)


def other_images(location: str, data: DataConfig) -> tuple[str, str | None]:
    """For labelled images that a model is scored on: their folder, and their table of labels if they have one."""
    if is_url(location) or not on_disk(folder := Path(location)).is_dir():
        return location, None
    folder = _unwrapped(folder, data) if archive_in(folder) == folder else folder
    table = _label_table(folder, _tables_in(folder), data)
    return str(folder), str(table) if table else None


def _unwrapped(folder: Path, data: DataConfig) -> Path:
    """Without the folders that only hold another, as an archive has them. A folder of images alone is a class."""
    folders = _folders_in(folder)
    loose = [path for path in _entries(folder) if path not in folders]
    is_data = (_is_table(path) or is_image_file(path.name) or data.kind not in ("images", "audio") for path in loose)
    if len(folders) != 1 or any(is_data):
        return folder
    is_class = data.kind == "images" and not (_folders_in(folders[0]) or _tables_in(folders[0]))
    return folder if is_class and not split_key(folders[0].name) else _unwrapped(folders[0], data)


def _split_files(root: Path) -> Keys:
    """If it holds only folders or files such as train/ and val.csv."""
    entries = _entries(root)
    found = {SPLIT_NAMES.get(path.name.lower().partition(".")[0], ""): path for path in entries}
    return {} if "" in found or "path" not in found or len(found) < len(entries) else found


def _split_media(root: Path, data: DataConfig) -> Keys:
    tables = {path.name.lower().partition(".")[0]: path for path in _tables_in(root)}
    if data.kind == "audio" and "metadata" in tables:
        return {}
    if data.kind == "audio":  # as in Common Voice, whose small releases have only validated.tsv
        filled = {name: path for name, path in tables.items() if _has_rows(path)}
        found = {SPLIT_NAMES[name]: path for name, path in filled.items() if name in SPLIT_NAMES}
        if "path" in found or "validated" in filled:
            return found if "path" in found else {"path": filled["validated"]}
    folders = _folders_in(root)
    splits = [folder for folder in folders if split_key(folder.name)]
    found = {split_key(folder.name): folder for folder in splits}
    if "path" not in found or len(found) < len(splits):
        return {}
    if others := [folder.name for folder in folders if folder not in splits]:
        if len(found) < 2 or not (_folders_in(found["path"]) or tables):  # `train` may be a class
            return {}
        say(f"note   These folders in {root} are no split, and are not used: {join_names(others, 8)}.")
    return {key: _unwrapped(folder, data) for key, folder in found.items()}


def _with_label_tables(keys: Keys, root: Path, data: DataConfig) -> Keys:
    found = dict(keys)
    for key, folder in keys.items():
        labels_key = key.replace("path", "labels")
        if getattr(data, labels_key):
            continue
        beside = [path for path in _tables_in(root) if folder != root and split_key(path.stem) in ("", key)]
        if table := _label_table(folder, _tables_in(folder) + beside, data):
            found[labels_key] = table
        elif (
            key == "test_path"
            and not data.labels
            and len(_folders_in(folder)) < min(2, len(_folders_in(keys["path"])) + 1)
        ):
            say(f"note   The images in {folder} have no labels, so they are not scored.")
            del found[key]
    return found


def _label_table(folder: Path, tables: list[Path], data: DataConfig) -> Path | None:
    tables = [
        path for path in tables if "submission" not in path.name.lower()
    ]  # a contest's example, with made-up labels
    if not tables:
        return None
    root = on_disk(folder)
    names = [path.relative_to(root).as_posix() for path in files_at(root) if is_image_file(path.name)]
    has_classes = len({name.partition("/")[0] for name in names if "/" in name}) > 1
    return next((table for table in tables if labels_images(on_disk(table), names, data, has_classes)), None)


def _entries(folder: Path) -> list[Path]:
    names = (path.name for path in entries_of(on_disk(folder)))
    return [folder / name for name in names if not re.match(r"(?i)readme|licen[cs]e", name)]


def _folders_in(folder: Path) -> list[Path]:
    return [folder / path.name for path in entries_of(on_disk(folder)) if path.is_dir()]


def _tables_in(folder: Path) -> list[Path]:
    return list(filter(_is_table, _entries(folder)))


def _is_table(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(_TABLES) and on_disk(path).is_file()


def _has_rows(table: Path) -> bool:
    with on_disk(table).open("rb") as file:
        return table.suffix != ".tsv" or len(file.read(10_000).splitlines()) > 1


def _shown(path: Path, root: Path) -> str:
    return path.relative_to(root).as_posix() + ("/" if on_disk(path).is_dir() else "")
