"""Speech corpora whose transcripts are in no ordinary table."""

import csv
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from trainkit.base.errors import InputError
from trainkit.config.data import DataConfig
from trainkit.data.audio import audio_files
from trainkit.data.io.cache import cached
from trainkit.data.io.text_files import open_text
from trainkit.data.table.table import Table, table_from_rows, tidy
from trainkit.data.table.table_files import ReadFile

_LJ_SPEECH = re.compile(r"[\w./-]*\d[\w.]*\|.+")  # a line with no header above it

Row = tuple[str, str, str]  # a file's name, its transcript and its speaker


def from_transcript_files(paths: list[Path], root: Path, encoding: str | None) -> Path | None:
    """For a text file beside or named like each clip, as in VCTK and LibriTTS, or for LibriSpeech's *.trans.txt."""
    texts: dict[Path | str, str] = {}  # by path or by name, without the extension
    for path in sorted(paths):
        if path.name.endswith(".trans.txt"):
            texts |= {name: text for name, _, text in (line.partition(" ") for line in _lines(path, encoding))}
    clips = sorted(path for path in paths if path.suffix.lower() in audio_files.SUFFIXES)
    stems = {stem for clip in clips for stem in _stems(clip)}
    for path in sorted(paths):
        stem = path.stem.removesuffix(".normalized")
        if path.suffix.lower() in (".txt", ".lab") and stem in stems:
            texts[stem] = texts[path.with_name(stem)] = " ".join(_lines(path, encoding))
    if not texts or not clips:
        return None
    rows = []
    for clip in clips:
        text = next((texts[key] for key in (clip.with_suffix(""), *_stems(clip)) if key in texts), None)
        if text is None:
            raise InputError(
                f"{clip} has no transcript, though other clips have. Add {clip.stem}.txt, or move it away."
            )
        speaker = re.split(r"[-_]", clip.stem)[0]
        rows.append((clip.relative_to(root).as_posix(), text, speaker if speaker in clip.parts[-3:-1] else ""))
    return _written(rows, paths)


def from_lj_speech(table: Path, encoding: str | None) -> Path | None:
    """For lines of ID|TEXT, or ID|TEXT|SPOKEN TEXT. None for any other file."""
    if table.suffix != ".csv" or not _LJ_SPEECH.fullmatch(next(_lines(table, encoding), "")):
        return None
    lines = (line.strip("|").split("|") for line in _lines(table, encoding))
    return _written([(cells[0], cells[-1] if len(cells) > 1 else "", "") for cells in lines], [table])


def common_voice_reader(table: Path) -> ReadFile | None:
    """None for any other table. Its tabs part the cells, and its quotes are part of the text, closed or not."""
    with table.open("rb") as file:
        return _read_unquoted if file.read(50).startswith(b"client_id\tpath\t") else None


def _read_unquoted(path: Path, data: DataConfig, _wanted: Collection[str]) -> Table:
    with open_text(path, data.encoding) as text:
        lines = ((f"{path}:{number}", line.rstrip("\n")) for number, line in enumerate(text, start=1) if line.strip())
        rows = ((place, list(map(tidy, line.split("\t")))) for place, line in lines)
        return table_from_rows(next(rows)[1], rows, "\t", path)


def _stems(clip: Path) -> tuple[str, str]:
    return clip.stem, re.sub(r"_mic\d$", "", clip.stem)


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    with open_text(path, encoding) as text:
        yield from filter(None, map(str.strip, text))


def _written(rows: list[Row], sources: list[Path]) -> Path:
    """As a table in the data cache."""

    def build(folder: Path) -> dict[str, Any]:
        with (folder / "metadata.csv").open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file).writerows([("file_name", "text", "speaker"), *rows])
        return {}

    return cached("transcripts", rows, build, sources)[0] / "metadata.csv"
