import errno
import os
import stat
from contextlib import nullcontext
from pathlib import Path

import pytest

from trainkit.base import files, units


def test_a_file_is_synced_before_its_rename_and_its_folder_after(tmp_path, monkeypatch):
    events = []
    fsync, replace = os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(os, "replace", lambda a, b: (events.append("rename"), replace(a, b)))
    files.write_bytes(tmp_path / "a", b"x")
    assert events == [(tmp_path / "a").stat().st_ino, "rename", tmp_path.stat().st_ino]


def test_a_failed_write_leaves_the_old_file_and_no_scratch_file(tmp_path):
    files.write_bytes(tmp_path / "a", b"old")
    with pytest.raises(OSError, match="/a'$"), files.replacing(tmp_path / "a") as scratch:
        scratch.write_bytes(b"ne")
        raise OSError(28, "No space left on device")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"old"}


@pytest.mark.parametrize("content", [b"", b'{"a": ', b"[1]", b"\xff\xfe\x00", b"[" * 100_000])
def test_damaged_json_reads_as_empty(content):
    Path("a.json").write_bytes(content)
    assert files.read_json(Path("a.json")) == {}


def test_numbers_read_well():
    assert [units.size(n) for n in (12, 999_600, 1_234_567)] == ["12 B", "1 MB", "1.23 MB"]
    assert [units.duration(n) for n in (59.6, 7, 3725)] == ["1m00s", "7s", "1h02m"]


@pytest.mark.parametrize(("code", "is_tolerated"), [(errno.EINVAL, True), (errno.EIO, False)])
def test_a_file_system_that_cannot_sync_a_folder_still_takes_files(tmp_path, monkeypatch, code, is_tolerated):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    with nullcontext() if is_tolerated else pytest.raises(OSError, match="Input/output"):
        files.write_bytes(tmp_path / "a", b"x")
    assert (tmp_path / "a").read_bytes() == b"x"
