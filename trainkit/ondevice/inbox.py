"""The items to review: a folder of images, or rows of CSV files. It may grow while it is open."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainkit.base.errors import InputError, TrainkitError, explain
from trainkit.base.files import Stamp, stamp_of
from trainkit.config.data import DataConfig
from trainkit.data.io.sources import files_at, is_image_file
from trainkit.data.table.rows import RowPreprocessor
from trainkit.ondevice.inbox_rows import read_rows
from trainkit.ondevice.samples import Inputs, encoded, key_of
from trainkit.tasks.predictor import Predictor

MAX_ITEMS = 100_000
_TABLES = (".csv", ".tsv", ".txt", ".gz")


@dataclass(frozen=True)
class Item:
    key: str
    name: str
    inputs: Inputs
    source: Path | dict[str, str]  # the image, or the row
    stamp: Stamp  # of its file, when it was read

    def image_bytes(self) -> bytes | None:
        """The image file's bytes. None for a row, or if the file is no longer the one that the model scored."""
        with suppress(FileNotFoundError):
            if isinstance(self.source, Path) and (content := self.source.read_bytes()):
                return content if stamp_of(self.source) == self.stamp else None
        return None


@dataclass(frozen=True)
class _File:
    stamp: Stamp
    items: list[Item]
    problems: list[str]


class Inbox:
    def __init__(self, path: Path, predictor: Predictor, data: DataConfig) -> None:
        """`data` gives the encoding and the decimal mark of the CSV files."""
        self.path = path
        self._predictor = predictor
        self._data = data
        self._rows = predictor.preprocessor if isinstance(predictor.preprocessor, RowPreprocessor) else None
        self._files: dict[Path, _File] = {}
        self._ends_lines: set[Path] = set()  # tables that have been seen to end with a line break
        if not path.exists():
            raise InputError(f"--inbox: there is nothing at {path}. Make the folder; it may be empty.")
        if path.is_file():
            if not self._is_supported(path):
                raise InputError(f"--inbox takes {'a CSV file' if self._rows else 'an image'}, or a folder of them.")
            items, problems = self.scan()
            if problems and not items:
                raise InputError(problems[0])

    def scan(self) -> tuple[dict[str, Item], list[str]]:
        """The items by key, and what is wrong with each file or row that is left out. Only changed files are read."""
        known = self._files
        self._files = {}
        if not self.path.exists():
            return {}, [f"The inbox {self.path} is no longer there."]
        all_files = list(files_at(self.path))
        paths = sorted(filter(self._is_supported, all_files))
        if all_files and not paths:
            return {}, [f"This model reads {'CSV files' if self._rows else 'images'}, and the inbox holds none."]
        items: dict[str, Item] = {}
        problems: list[str] = []
        for path in paths:
            if (stamp := stamp_of(path)) is None:  # it has just been moved away
                continue
            is_known = path in known and known[path].stamp == stamp
            file = known[path] if is_known else self._read(path, stamp)
            self._files[path] = file
            room = MAX_ITEMS - len(items)
            items |= {item.key: item for item in file.items[:room]}
            problems += file.problems
            if len(file.items) > room:
                return items, [f"Only the first {MAX_ITEMS:,} items are shown. Move some away.", *problems]
        return items, problems

    def _is_supported(self, path: Path) -> bool:
        return path.suffix.lower() in _TABLES if self._rows else is_image_file(path.name)

    def _read(self, path: Path, stamp: Stamp) -> _File:
        name = path.relative_to(self.path).as_posix() if path != self.path else path.name
        sources: Mapping[str, Path | dict[str, str]] = {name: path}
        items: list[Item] = []
        problems: list[str] = []
        try:
            if self._rows:
                rows, problems = read_rows(path, self._rows, self._data, self._unfinished_line(path))
                sources = {place.replace(str(path), name): row for place, row in rows.items()}
            if sources:
                inputs = encoded(self._predictor, list(sources.values()), list(sources), path.parent)
                for example, (place, source) in zip(inputs, sources.items(), strict=True):
                    items.append(Item(key_of(example), place, np.array(example), source, stamp))
        except (TrainkitError, OSError) as error:
            problems = [explain(error), *problems]
        return _File(stamp, items, [problem.replace(str(path), name) for problem in problems])

    def _unfinished_line(self, path: Path) -> int | None:
        """The last line's number, if it lacks the line break that this file used to end with. Some files never do."""
        if path.suffix.lower() == ".gz":
            return None
        if (content := path.read_bytes()).endswith(b"\n"):
            self._ends_lines.add(path)
            return None
        return content.count(b"\n") + 1 if path in self._ends_lines else None
