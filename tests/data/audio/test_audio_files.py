"""Recordings and corpora as people have them."""

import io
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.encoders import tone, write_with_ffmpeg
from trainkit import InputError
from trainkit.config.data import DataConfig
from trainkit.data.audio.audio_files import read_audio, stream_audio
from trainkit.data.audio.clips import gather_clips, read_clips
from trainkit.data.layout import with_layout


@pytest.mark.parametrize(("name", "codec"), [("a.m4a", "aac"), ("a.webm", "libopus"), ("a.caf", "alac")])
def test_a_phones_and_a_browsers_formats_give_the_sound(name, codec):
    content = write_with_ffmpeg(name, tone(1, 2, 48_000), codec).read_bytes()
    samples = np.concatenate(list(stream_audio(io.BytesIO(content), "a", 16_000)))
    assert len(samples) == pytest.approx(32_000, abs=500) and samples.std() == pytest.approx(0.5 / 2**0.5, rel=0.05)
    assert np.abs(np.fft.rfft(samples[:16_000])).argmax() == 1000


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "FLOAT", "ULAW"])
def test_the_samples_are_libsndfiles(subtype):
    soundfile.write("a.wav", np.stack([tone(0), tone(1)], axis=1), 16_000, subtype)
    assert np.array_equal(read_audio(Path("a.wav"), "a", 1)[0], soundfile.read("a.wav", dtype="float32")[0].mean(1))


def test_channels_do_not_cancel_each_other():
    soundfile.write("a.wav", np.stack([tone(0), -tone(0)], axis=1), 16_000)
    assert read_audio(Path("a.wav"), "a", 1)[0].std() > 0.3


def test_a_playlist_cannot_name_another_file():
    soundfile.write("secret.wav", tone(0), 16_000)
    Path("list.wav").write_text("ffconcat version 1.0\nfile secret.wav\n")
    with pytest.raises(InputError, match="cannot be read as audio"):
        read_audio(Path("list.wav"), "a", 1)


def corpus(clips, files):
    """The config that a folder gives, and its clips' texts and speakers."""
    for name in [*clips, *files]:
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
    for name in clips:
        soundfile.write(Path("set", name), tone(0), 16_000)
    for name, text in files.items():
        Path("set", name).write_text(text, "utf-8")
    data = with_layout(DataConfig(kind="audio", path=str(Path("set").absolute()), split="auto"))
    return data, [(clip.text, clip.group) for clip in read_clips(gather_clips(data, data.path, "path", None), data, 1)]


VOICE = "client_id\tpath\tsentence\tlocale\n"
ROWS = 'c0\t0.mp3\t"An open quote\ten\nc1\t1.mp3\t"Hi," she said\ten\n'


@pytest.mark.parametrize(
    ("files", "has_splits"),
    [
        ({"train.tsv": VOICE + ROWS, "dev.tsv": VOICE + ROWS, "test.tsv": VOICE + ROWS, "validated.tsv": VOICE}, True),
        ({"train.tsv": VOICE, "validated.tsv": VOICE + ROWS, "invalidated.tsv": VOICE + ROWS[:9]}, False),
    ],
)
def test_common_voice_is_read_as_it_is_downloaded(files, has_splits):
    data, clips = corpus(["cv/en/clips/0.mp3", "cv/en/clips/1.mp3"], {f"cv/en/{k}": text for k, text in files.items()})
    assert clips == [('"An open quote', "c0"), ('"Hi," she said', "c1")]
    assert [bool(data.val_path), bool(data.test_path)] == [has_splits] * 2


@pytest.mark.parametrize(
    ("clips", "files", "speakers"),
    [
        (
            ["wavs/LJ1-1.wav", "wavs/LJ1-2.wav"],
            {"metadata.csv": 'LJ1-1|"1|"one\nLJ1-2|two|two\n', "README": ""},
            ["", ""],
        ),
        (
            ["dev/19/7/19-7-0.flac", "dev/26/8/26-8-0.flac"],
            {"dev/19/7/19-7.trans.txt": '19-7-0 "one', "dev/26/8/26-8.trans.txt": "26-8-0 two", "BOOKS.TXT": "x"},
            ["19", "26"],
        ),
        (
            ["wav48/p1/p1_1_mic1.flac", "wav48/p2/p2_1_mic1.flac"],
            {"txt/p1/p1_1.txt": '"one\n', "txt/p2/p2_1.txt": "two\n", "speaker-info.txt": "x"},
            ["p1", "p2"],
        ),
        (["a/1.wav", "b/1.wav"], {"a/1.txt": '"one', "b/1.txt": "two"}, ["", ""]),
    ],
    ids=["LJ Speech", "LibriSpeech", "VCTK", "a text beside each"],
)
def test_other_corpora_are_read(clips, files, speakers):
    assert corpus(clips, files)[1] == list(zip(['"one', "two"], speakers, strict=True))


def test_parts_of_a_file_are_not_taken_for_the_whole():
    with pytest.raises(InputError, match="names parts of files"):
        corpus(["a.wav"], {"metadata.csv": "path,offset,text\na.wav,0,one\na.wav,0.2,two\n"})
