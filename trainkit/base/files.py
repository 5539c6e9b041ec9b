"""Atomic, durable writes: write to a scratch path, fsync it, rename it, then fsync the folder."""

import errno
import json
import os
import platform
import re
import secrets
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from trainkit.base.errors import InputError, TrainkitError

T = TypeVar("T")
Stamp = tuple[int, int]
UNFINISHED = ".tmp-"  # the name prefix of anything that is still being written, or is being deleted
# Some network and FUSE file systems cannot sync a folder. A rename there is as durable as they make it.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF)
# A store's scheme counts even without its slashes, as in hf:me/model.
# `Path` turns s3://bucket into s3:/bucket, and s3:// into s3:. A single letter is a Windows drive, and no scheme.
_URL = r"([A-Za-z][A-Za-z0-9+.-]+(?=:([/\\]|$))|hf|s3|gs):"


def refuse_url(path: str | os.PathLike[str], what: str, fix: str) -> None:
    """For a place to write to. A URL would make a local folder that is named after its scheme."""
    if url := re.match(_URL, os.fspath(path)):  # only the scheme is shown, since the rest may hold a password
        raise InputError(f"{what} is a URL ({url[1]}://...), and should be a path on this machine. {fix}")


def scratch_path(path: Path) -> Path:
    """An unused name beside `path` that readers ignore. It holds the process id and host, for `remove_abandoned`."""
    return path.with_name(f"{UNFINISHED}{secrets.token_hex(4)}-{os.getpid()}@{_host_id()}-{path.name[:80]}")


def _host_id() -> str:
    return f"{zlib.crc32(platform.node().encode()):08x}"


def fsync(path: Path) -> None:
    """Flush a file's bytes, or a folder's entries, to disk."""
    if sys.platform == "win32" and path.is_dir():
        return  # Windows cannot open a folder, and journals its renames
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        if sys.platform == "darwin":  # on macOS, fsync leaves the bytes in the drive's own cache
            import fcntl

            with suppress(OSError):  # not every file system supports it
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
        os.fsync(descriptor)
    except OSError as error:
        if not (error.errno in _CANNOT_SYNC and path.is_dir()):
            raise
    finally:
        os.close(descriptor)


def _retry_on_windows(action: Callable[[], T]) -> T:
    """Windows refuses a rename while a reader has the file open, and a reader while a rename is under way."""
    for _ in range(40 if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            return action()
        time.sleep(0.05)
    return action()


def read_bytes(path: Path) -> bytes:
    """Read a file that another process may be replacing."""
    return _retry_on_windows(path.read_bytes)


def rename(source: Path, target: Path, durable: bool = True) -> None:
    """Rename atomically."""
    _retry_on_windows(lambda: source.replace(target))
    if durable:
        fsync(target.parent)


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path. The file or folder that the block writes there becomes `path` atomically."""
    scratch = scratch_path(path)
    try:
        yield scratch
        if durable:
            for written in [*(scratch.rglob("*") if scratch.is_dir() else []), scratch]:
                fsync(written)
        rename(scratch, path, durable)
    except BaseException as error:
        with suppress(OSError):
            remove(scratch)
        if isinstance(error, OSError) and (not error.filename or UNFINISHED in str(error.filename)):
            error.filename = str(path)
        raise


def write_bytes(path: Path, content: bytes, durable: bool = True) -> None:
    with replacing(path, durable) as scratch:
        scratch.write_bytes(content)


def copy(content: Path | bytes, target: Path) -> None:
    """Write bytes, or another file's, creating the folder if needed."""
    make_folder(target.parent)
    with replacing(target) as scratch:
        shutil.copyfile(content, scratch) if isinstance(content, Path) else scratch.write_bytes(content)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Hard-link a file that never changes, or copy it if that fails. The caller does the fsync."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2, allow_nan=False) + "\n").encode()


def write_json(path: Path, value: Any, durable: bool = True) -> None:
    write_bytes(path, json_bytes(value), durable)


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or {} if the file is missing or damaged."""
    try:
        value = json.loads(read_bytes(path))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def check_schema(record: Mapping[str, Any], newest: int, path: Path) -> None:
    """Refuse a stored format that a later release wrote."""
    schema = record.get("schema", newest)
    if not isinstance(schema, int) or schema > newest:
        raise TrainkitError(f"{path} has format version {schema}; this trainkit reads up to {newest}. Upgrade it.")


def make_folder(path: Path) -> None:
    """Create a folder and its parents so that they survive a power cut."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        fsync(path.parent)


def remove(path: Path) -> None:
    """Delete a file or a folder. A folder is renamed first, so no reader sees it half deleted."""
    if path.is_dir() and not path.is_symlink():
        hidden = (
            path if path.name.startswith(UNFINISHED) else _retry_on_windows(lambda: path.replace(scratch_path(path)))
        )
        shutil.rmtree(hidden)
    else:
        path.unlink(missing_ok=True)


def remove_unfinished(folder: Path) -> None:
    """Delete all scratch files in a folder. Only the holder of the folder's lock may call this."""
    for path in folder.glob(UNFINISHED + "*"):
        remove(path)


def remove_abandoned(folder: Path) -> None:
    """Delete the scratch files of this machine's dead processes. It is safe while others write to the folder."""
    for path in folder.glob(f"{UNFINISHED}*@{_host_id()}-*"):
        if (owner := re.match(rf"{re.escape(UNFINISHED)}[0-9a-f]{{8}}-(\d+)@", path.name)) and _has_exited(
            int(owner[1])
        ):
            with suppress(OSError):  # another process is clearing it too, or it is another user's
                remove(path)


def _has_exited(pid: int) -> bool:
    import psutil

    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def stamp_of(path: str | Path) -> Stamp | None:
    """The modification time in nanoseconds, and the size. None if the path does not exist."""
    try:
        stat = os.stat(path)  # noqa: PTH116 (the dashboard looks at a thousand runs every second)
    except OSError:
        return None
    return stat.st_mtime_ns, stat.st_size


def disk_use(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):  # a live run deletes files and folders while we count
        for name in names:
            with suppress(OSError):
                total += Path(parent, name).stat().st_size
    return total


def json_object(text: str | bytes | bytearray, what: str) -> dict[str, Any]:
    value, cause = None, ""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        cause = f" (line {error.lineno}, column {error.colno}: {error.msg.removesuffix(' at')})"
    except (ValueError, RecursionError):
        pass
    if not isinstance(value, dict):
        raise InputError(f"{what} is not a JSON object{cause}.")
    return value
