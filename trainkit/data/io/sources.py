"""The files behind a config's data keys, each identified by its hash."""

import glob
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainkit.base import units
from trainkit.base.console import Progress
from trainkit.base.errors import InputError, explain, suggestion
from trainkit.base.hashing import sha256_file, sha256_json
from trainkit.config.data import DataConfig
from trainkit.config.load import is_url
from trainkit.data.io.archives import MAX_FILES, on_disk
from trainkit.data.io.cache import cached
from trainkit.data.io.download import download, from_hub

# The folders of a data set that is already split, and the key under `data` that each stands for.
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "path"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val_path"),
    **dict.fromkeys(["test", "testing"], "test_path"),
}
_IMAGES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
_LATER_IMAGES = {".heic", ".heif", ".hif", ".avif", ".jp2", ".mpo", ".pbm", ".pnm"}  # runs of formats 1 and 2 skip them
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}


@dataclass(frozen=True)
class SourceFile:
    path: Path
    name: str  # relative to the folder that was named; it sets the order, and stays the same when the data moves
    sha256: str
    size: int


# By config key: "path", and perhaps "val_path" and the label files. With an empty "val_path", nothing is held out.
# If data.path lists several sources, each key ends in one's name, as "path/books" does.
Sources = dict[str, list[SourceFile]]


def is_image_file(name: str) -> bool:
    return Path(name).suffix.lower() in _IMAGES or is_later_image_format(name)


def is_later_image_format(name: str) -> bool:
    return Path(name).suffix.lower() in _LATER_IMAGES


def fingerprint(files: list[SourceFile]) -> str:
    """One hash for a list of files. For a single file it is that file's own."""
    return files[0].sha256 if len(files) == 1 else sha256_json([[file.name, file.sha256] for file in files])


def locations(data: DataConfig) -> dict[str, str | None]:
    """Where each key's files are. None is the built-in corpus."""
    if data.sources:
        return {f"{key}/{name}": place for name, own in data.sources.items() for key, place in locations(own).items()}
    others = {key: location for key in ("labels", "val_path", "val_labels") if (location := getattr(data, key))}
    found = {"path": data.location} | others
    if data.kind == "tokens" and data.location and (folder := Path(data.location)).is_dir():  # as nanoGPT lays it out
        found["path"] = str(folder / "train.bin")
        if (folder / "val.bin").exists():
            found.setdefault("val_path", str(folder / "val.bin"))
    return found


def config_key(key: str) -> str:
    """The key under `data` that a key of `Sources` is from."""
    return key.partition("/")[0]


def of_source(sources: Sources, name: str) -> Sources:
    return {config_key(key): files for key, files in sources.items() if key.partition("/")[2] == name}


def split_key(name: str) -> str:
    """The key under `data` that a name such as train, seg_test or val2017 stands for, or ""."""
    return next((SPLIT_NAMES[word] for word in re.split(r"[\W\d_]+", name.lower()) if word in SPLIT_NAMES), "")


def gather(location: str | None, key: str, sha256: str | None = None) -> list[SourceFile]:
    """List and hash the files at one location, downloading it if it is a URL."""
    if location is None:
        return _hashed([_built_in_corpus()], None)
    if location.startswith("hf://"):
        return checked(hashed(from_hub(location, key)), location, sha256)
    if is_url(location):
        return _hashed([download(location, key, sha256)], None)
    return checked(_hashed(*list_files(Path(location), key)), location, sha256)


def checked(files: list[SourceFile], location: str, sha256: str | None) -> list[SourceFile]:
    if sha256 and fingerprint(files) != sha256:
        raise InputError(
            f"{location} has the SHA-256 {fingerprint(files)}, but data.sha256 is {sha256}. Correct one of them."
        )
    return files


def is_present(location: str) -> bool:
    """Whether anything is at a local location."""
    path = on_disk(Path(location))
    return path.exists() or any(_matches(path)[0])


def entries_of(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not _is_clutter(path.name))


def files_at(location: Path) -> Iterator[Path]:
    """A file, or every file in a folder except hidden files and editor or system clutter."""
    return _walk(location) if location.is_dir() else iter([location])


def list_files(location: Path, key: str) -> tuple[list[Path], Path | None]:
    location = on_disk(location)
    if location.is_file():
        return [location], None
    if location.exists() and not location.is_dir():
        raise InputError(f"{location} is a pipe or a device, and data is read more than once. Save it to a file.")
    found, root = (_walk(location), location) if location.is_dir() else _matches(location)
    paths = list(itertools.islice(found, MAX_FILES + 1))
    if len(paths) > MAX_FILES:
        raise InputError(f"{location} holds more than {MAX_FILES:,} files. Name a smaller folder, or join the files.")
    if paths:
        return paths, root
    if location.is_dir():
        raise InputError(f"data.{key}: the folder {location} holds no files (hidden ones are skipped).")
    if key == "path" and "," in location.name and location.with_name(location.name.partition(",")[0] or "_").exists():
        raise InputError(f"There is no file at {location}. Several sources go in brackets: data.path=[a.txt,b.txt]")
    siblings = [str(path.name) for path in location.parent.iterdir()] if location.parent.is_dir() else []
    raise InputError(f"data.{key}: there is no file at {location}.{suggestion(location.name, siblings)}")


def _matches(pattern: Path) -> tuple[Iterator[Path], Path]:
    """A glob's files. The folders that exist are taken literally, so a `[` in their names does no harm."""
    root = next(parent for parent in pattern.parents if parent.is_dir())
    names = glob.iglob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207 (skips hidden files)
    paths = (root / name for name in names if not any(map(_is_clutter, Path(name).parts)))
    return filter(Path.is_file, paths), root


def _walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {explain(error)}")

    visited = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = Path(parent).resolve()
        if real in visited:  # a symlink cycle
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not _is_clutter(name))
        yield from (Path(parent, name) for name in names if not _is_clutter(name))


def _is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.endswith("~") or name.lower() in _CLUTTER


def _hashed(paths: list[Path], root: Path | None) -> list[SourceFile]:
    return hashed({path.relative_to(root).as_posix() if root else path.name: path for path in paths})


def hashed(paths: Mapping[str, Path]) -> list[SourceFile]:
    """`paths` are by name."""
    files = []
    try:
        sizes = [path.stat().st_size for path in paths.values()]
        with Progress("hashing", sum(sizes), unit=units.size) as progress:
            for (name, path), size in zip(paths.items(), sizes, strict=True):
                files.append(SourceFile(path, name, sha256_file(path), size))
                progress.advance(size)
    except OSError as error:
        raise InputError(f"Cannot read {explain(error)}") from None
    return sorted(files, key=lambda file: file.name)


def _built_in_corpus() -> Path:
    """Python's language reference, as `help()` shows it. It differs between Python versions."""
    from pydoc_data.topics import topics

    # Topics repeat whole sections of one another. Left in, the copies would put training text into the validation tail.
    paragraphs = dict.fromkeys(paragraph for name in sorted(topics) for paragraph in topics[name].strip().split("\n\n"))
    text = "\n\n".join(paragraphs) + "\n"

    def build(folder: Path) -> dict[str, Any]:
        (folder / "python-reference.txt").write_bytes(text.encode())
        return {}

    folder, _ = cached("built-in", text, build)
    return folder / "python-reference.txt"
