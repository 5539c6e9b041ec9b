"""An archive counts as a folder, and nothing in it can write elsewhere or fill the disk."""

import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

import trainkit
from tests.encoders import write_photos
from trainkit import InputError
from trainkit.data.io import archives
from trainkit.data.io.sources import gather

CONFIG = {"data": {"kind": "images"}, "train": {"steps": 4}, "device": "cpu"}


@pytest.mark.parametrize("form", ["zip", "gztar"])
def test_it_trains_as_its_folder_does_and_resumes_with_an_empty_cache(form):
    archive = shutil.make_archive("set", form, ".", write_photos())
    unpacked = trainkit.train(CONFIG, data="photos")
    shutil.rmtree("photos")
    paused = trainkit.train(CONFIG, data=archive, stop_at=2)
    shutil.rmtree("experiments/data")
    assert trainkit.resume(paused).weights_sha256 == unpacked.weights_sha256
    assert len(trainkit.load(paused).predict(archive)) == 20


def zipped(*names):
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, bytes(100_000))
    return str(Path("a.zip").absolute())


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["../../../out.png"], "lies outside"),
        (["/out.png"], "lies outside"),
        (["a\\..\\..\\out.png"], "lies outside"),
        (["C:/out.png"], "lies outside"),
        (["a.png", "a.png"], "two files called"),
        (["a", "a/b.png"], "two files called"),
        (list("abc"), "unpacks to more than"),
    ],
)
def test_a_bad_one_is_refused_and_leaves_nothing(names, words, monkeypatch):
    monkeypatch.setattr(archives, "SMALL", 250_000)
    with pytest.raises(InputError, match=words):
        gather(zipped(*names), "path")
    assert not list(Path().rglob("*.png"))


def test_a_link_and_a_cut_file_are_refused():
    with tarfile.open("a.tar", "w") as archive:
        link = tarfile.TarInfo("a.png")
        link.type, link.linkname = tarfile.SYMTYPE, "../secret"
        archive.addfile(link, io.BytesIO())
    with pytest.raises(InputError, match="a link or a device"):
        gather(str(Path("a.tar").absolute()), "path")
    path = Path(zipped("a.png"))
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match="cannot be unpacked"):
        gather(str(path), "path")


def test_a_macs_names_and_clutter():
    path = Path(zipped("kXXse/1.png", "__MACOSX/._1.png", ".DS_Store"))
    path.write_bytes(path.read_bytes().replace(b"kXXse", "käse".encode()))
    assert [file.name for file in gather(str(path), "path")] == ["käse/1.png"]
