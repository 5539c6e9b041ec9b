"""Speech data: a table that names audio files and gives their transcripts."""

import os
import posixpath
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from trainkit.base import units
from trainkit.base.console import Progress, join_names
from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_bytes
from trainkit.config.data import DataConfig
from trainkit.config.load import is_url
from trainkit.config.schema import Config
from trainkit.data.audio import audio_files, corpora
from trainkit.data.choose_split import KeptSplit
from trainkit.data.io.cache import cached
from trainkit.data.io.sources import SourceFile, Sources, checked, fingerprint, hashed, list_files
from trainkit.data.relations import Relations, names_person, repeating
from trainkit.data.splits import Hashes, content_hashes, split_revision
from trainkit.data.table import table_files
from trainkit.data.table.relations import group_numbers
from trainkit.data.table.table import Table, column_key
from trainkit.data.transformers_files import TransformersFiles

FILE_COLUMNS = ("file_name", "path", "audio_filepath", "audio", "audio.path", "file", "filename", "file_path", "wav")
TEXT_COLUMNS = ("text", "transcription", "transcript", "sentence")
LANGUAGE_COLUMNS = ("language", "locale", "lang")
_CLIP_FOLDERS = ("clips", "wavs", "audio")  # beside the table, which may leave them out of its names
_PARTS = ("offset", "start", "start_time", "begin_time")  # columns that name a part of a file
MAX_LISTED = 10  # bad clips in one message


@dataclass(frozen=True)
class Clip:
    path: Path
    name: str  # as the table writes it
    text: str
    group: str
    place: str  # its line in the table
    seconds: float = 0.0
    peak: float = 0.0  # of its samples, from 0 to 1
    language: str = ""  # if the table says


@dataclass(frozen=True)
class SpeechData:
    config: DataConfig
    sources: Sources
    pretrained: TransformersFiles
    split: KeptSplit | None  # its run's
    is_new: bool  # whether its run is

    @property
    def revision(self) -> str:
        return split_revision(self.sources, self.config)


def read_speech_data(config: Config, sources: Sources, assets: Mapping[str, bytes], is_new: bool) -> SpeechData:
    pretrained = TransformersFiles.from_assets(assets)
    assert pretrained, "audio needs a pretrained model"
    return SpeechData(config.data, sources, pretrained, KeptSplit.from_assets(assets), is_new)


def gather_clips(data: DataConfig, location: str, key: str, sha256: str | None) -> list[SourceFile]:
    """The table at a location, and each clip that it names."""
    if is_url(location):
        raise InputError(f"data.{key}: audio cannot come from a URL. Download the clips with their table.")
    path, folder = _table_at(location, key, data)
    table = _read(path, data)
    cells = table.cells[_column(table, None, FILE_COLUMNS, "names the audio files")]
    found = {_source_name(cell): _find(cell, folder) for cell in cells}
    refuse_clips(
        [
            f"{place}: there is no file at {found[_source_name(cell)]}." if cell else f"{place} names no file."
            for cell, place in zip(cells, table.places, strict=True)
            if not (cell and os.path.isfile(found[_source_name(cell)]))  # noqa: PTH113 (never raises)
        ]
    )
    return checked(hashed(found | {path.name: path}), location, sha256)


def read_clips(files: list[SourceFile], data: DataConfig, longest: float) -> list[Clip]:
    """Every clip is decoded once, so that all the bad ones are named before a run starts."""
    by_name = {file.name: file.path for file in files}
    table = _read(_metadata([file.path for file in files if "/" not in file.name])[0], data)
    names = table.cells[_column(table, None, FILE_COLUMNS, "names the audio files")]
    texts = table.cells[_column(table, data.label, TEXT_COLUMNS, "holds the transcripts; data.label names another")]
    speakers = [key for key, name in table.names.items() if data.split == "auto" and names_person(name, ())]
    group = table.key_of(data.group, "data.group") if data.group else [*speakers, "speaker"][0]
    groups = table.cells.get(group, [""] * len(names))
    refuse_clips(
        [
            f"{place} has no transcript. Fill it in, or remove the row."
            for text, place in zip(texts, table.places, strict=True)
            if not text
        ]
    )
    if len(set(names)) < len(names) and (part := next(filter(table.cells.__contains__, _PARTS), None)):
        raise InputError(f"{table.origin} names parts of files, by its column {part}. Save each part as a clip.")
    paths = [by_name[_source_name(name)] for name in names]
    _, found = cached("clip-levels", [fingerprint(files), names, longest], lambda _: _measured(paths, longest))
    languages = next((table.cells[key] for key in LANGUAGE_COLUMNS if key in table.cells), [""] * len(names))
    columns = (paths, names, texts, groups, table.places, found["seconds"], found["peaks"], languages)
    return [Clip(*fields) for fields in zip(*columns, strict=True)]


def clip_hashes(clips: list[Clip], files: list[SourceFile]) -> Hashes:
    by_path = {file.path: file.sha256 for file in files}
    return content_hashes(by_path[clip.path] + clip.text for clip in clips)


def clip_relations(clips: list[Clip], files: list[SourceFile], data: DataConfig) -> Relations:
    by_path = {file.path: file.sha256 for file in files}
    groups = group_numbers([clip.group for clip in clips]) if len({clip.group for clip in clips}) > 1 else None
    return Relations(data.group or "speaker", groups, repeating(by_path[clip.path] for clip in clips))


def _measured(paths: Sequence[Path], longest: float) -> dict[str, Any]:
    seconds = []
    peaks = []
    problems = []
    with Progress("checking clips", len(paths)) as progress:
        for path in progress.over(paths):
            try:
                samples, rate = audio_files.read_audio(path, str(path), longest)
                seconds.append(len(samples) / rate)
                peaks.append(float(abs(samples).max()))
            except InputError as problem:
                problems.append(str(problem))
    refuse_clips(problems)
    return {"seconds": seconds, "peaks": peaks}


def refuse_clips(problems: list[str]) -> None:
    if len(problems) > 1:
        lines = [*problems[:MAX_LISTED], *(["..."] if len(problems) > MAX_LISTED else [])]
        raise InputError(f"{units.plural(len(problems), 'clip')} cannot be used:\n  " + "\n  ".join(lines))
    if problems:
        raise InputError(problems[0])


def _table_at(location: str, key: str, data: DataConfig) -> tuple[Path, Path]:
    """The table, and the folder that its names start from."""
    paths, root = list_files(Path(location), key)
    tables = _metadata([path for path in paths if root in (None, path.parent)])
    are_texts = all(table.suffix.lower() == ".txt" for table in tables)
    if root and are_texts and (written := corpora.from_transcript_files(paths, root, data.encoding)):
        return written, root
    if len(tables) != 1:
        has = f"several tables: {join_names([path.name for path in tables], 5)}" if tables else "no metadata.csv"
        raise InputError(
            f"data.{key}: {location} has {has}. Give a folder with a metadata.csv, or the table itself. "
            "It needs the columns file_name and text."
        )
    return (None if data.columns else corpora.from_lj_speech(tables[0], data.encoding)) or tables[0], tables[0].parent


def _metadata(paths: list[Path]) -> list[Path]:
    """The file called metadata, or else all that may be tables."""
    tables = [path for path in paths if path.name.lower().endswith(table_files.SUFFIXES)]
    return [path for path in tables if path.name.lower().startswith("metadata.")] or tables


def _read(path: Path, data: DataConfig) -> Table:
    return table_files.read_table([path], data, FILE_COLUMNS, corpora.common_voice_reader(path))


def _column(table: Table, named: str | None, usual: Sequence[str], role: str) -> str:
    if named:
        return table.key_of(named, "data.label")
    if key := next((column_key(name) for name in usual if column_key(name) in table.cells), None):
        return key
    raise InputError(
        f"{table.origin} has no column {usual[0]}, which {role}. It has: {join_names(list(table.names.values()), 20)}."
    )


def _source_name(cell: str) -> str:
    """A clip's name among a run's data. It depends only on the table, and never leaves the table's folder."""
    name = posixpath.normpath(cell.replace("\\", "/"))
    if PureWindowsPath(name).anchor or name.split("/")[0] == "..":
        return f"elsewhere/{sha256_bytes(name.encode())[:16]}-{PurePosixPath(name).name}"
    return name


def _find(cell: str, folder: Path) -> Path:
    """It may have been written on Windows, or saved on a Mac, which stores accents decomposed."""
    written = cell.replace("\\", "/").replace("\0", "")
    candidates = [folder / _source_name(cell), folder / written, folder / unicodedata.normalize("NFD", written)]
    candidates += [folder / below / f"{written}{suffix}" for below in (*_CLIP_FOLDERS, "") for suffix in ("", ".wav")]
    return next((path for path in candidates if os.path.isfile(path)), folder / written)  # noqa: PTH113 (never raises)
