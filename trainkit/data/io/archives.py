"""A zip or tar file counts as a folder, also in the middle of a path. It is unpacked once, into the data cache."""

import functools
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any

from trainkit.base import units
from trainkit.base.console import Progress
from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_file
from trainkit.data.io.cache import cached, data_root

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_FILES = 2_000_000
MAX_GROWTH = 200  # times the archive's size, beyond SMALL
SMALL = 1_000_000_000  # bytes
_DAMAGED = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError)

Member = tuple[str, int, IO[bytes]]  # its name, its size and its content


def archive_in(location: Path) -> Path | None:
    named = (path for path in (location, *location.parents) if path.name.lower().endswith(SUFFIXES))
    return next(filter(Path.is_file, named), None)


def on_disk(location: Path) -> Path:
    """The location itself, unless it is an archive or lies in one."""
    if not (archive := archive_in(location)):
        return location
    status = archive.stat()
    folder = _unpacked(archive, (status.st_size, status.st_mtime_ns, data_root()))
    if not folder.exists():  # the cache has been emptied since
        _unpacked.cache_clear()
        return on_disk(location)
    return folder / location.relative_to(archive)


@functools.cache
def _unpacked(archive: Path, _version: object) -> Path:
    def build(folder: Path) -> dict[str, Any]:
        (folder / "files").mkdir()
        try:
            _unpack(archive, folder / "files")
        except _DAMAGED as error:
            raise InputError(f"{archive} cannot be unpacked ({error}). Unpack it yourself, or copy it again.") from None
        return {}

    return cached("archives", sha256_file(archive), build, [archive])[0] / "files"


def _unpack(archive: Path, folder: Path) -> None:
    """Only plain files are written, and only below `folder`."""
    room = min(max(SMALL, MAX_GROWTH * archive.stat().st_size), shutil.disk_usage(folder).free)
    total = 0
    with Progress("unpacking", None, unit=units.size) as progress:
        for count, (name, size, content) in enumerate(_members(archive)):
            total += size
            if total > room or count >= MAX_FILES:
                raise InputError(
                    f"{archive} unpacks to more than {units.size(room)} or {MAX_FILES:,} files. "
                    "If you trust it and have the room, unpack it yourself."
                )
            parts = PurePosixPath(name.replace("\\", "/")).parts
            if ".." in parts or any(PureWindowsPath(part).anchor for part in parts):
                raise InputError(f"{archive} has {name!r:.200}, which lies outside it. Pack the files again.")
            target = folder.joinpath(*parts)
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                with content, target.open("xb") as out:
                    shutil.copyfileobj(content, out)
            except (FileExistsError, NotADirectoryError):
                raise InputError(f"{archive} has two files called {name!r:.200}. Pack the files again.") from None
            progress.advance(size)


def _members(archive: Path) -> Iterator[Member]:
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                if not entry.is_dir():
                    yield _name_of(entry), entry.file_size, zipped.open(entry)
        return
    with tarfile.open(archive) as tarred:
        for member in tarred:
            if member.isdir():
                continue
            if not (member.isfile() and (content := tarred.extractfile(member))):
                raise InputError(
                    f"{archive} has {member.name!r:.200}, which is a link or a device. Unpack it yourself."
                )
            yield member.name, member.size, content


def _name_of(entry: zipfile.ZipInfo) -> str:
    """A Mac writes UTF-8 without setting the flag that says so."""
    try:
        return entry.filename if entry.flag_bits & 0x800 else entry.filename.encode("cp437").decode()
    except UnicodeError:
        return entry.filename
