"""Audio files, and the sound of videos, as mono samples. FFmpeg decodes them, through PyAV."""

import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from trainkit.base.errors import InputError
from trainkit.base.extras import import_extra

SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aiff", ".aif", ".m4a", ".m4b", ".aac", ".wma", ".amr"),
    *(".caf", ".sph", ".au", ".webm", ".weba", ".mp4", ".mov", ".mkv", ".mka", ".3gp", ".mpga"),
)
# FFmpeg also reads playlists, which would let a file name other files and addresses.
_CONTAINERS = "wav,w64,flac,mp3,ogg,aiff,mov,aac,asf,amr,caf,nistsphere,au,matroska"
MAX_RATE = 768_000
MAX_DAMAGED = 2  # packets. Tags at the end of an mp3 count as one.

Samples = NDArray[np.float32]
AudioFile = Path | IO[bytes]


def read_audio(file: AudioFile, name: str, longest: float) -> tuple[Samples, int]:
    """A whole clip, and its sampling rate. `longest` is in seconds."""
    found: list[Samples] = []
    rates = set()
    for samples, rate in _blocks(file, name):
        found.append(samples)
        rates.add(rate)
        if sum(map(len, found)) > longest * rate:
            raise InputError(f"{name} lasts over {longest:g} s, the most that the model trains on. Split it.")
    if len(rates) > 1:
        raise InputError(f"{name} changes its sampling rate midway. Save it again with one.")
    return np.concatenate(found), rates.pop()


def problem_with(path: Path) -> str | None:
    """Only its start is read."""
    try:
        next(_blocks(path, str(path)))
    except InputError as problem:
        return str(problem)
    return None


def resampled(samples: Samples, rate: int, wanted: int) -> Samples:
    soxr = import_extra("soxr", "speech", "Reading audio")
    return samples if rate == wanted else np.asarray(soxr.resample(samples, rate, wanted), np.float32)


def stream_audio(file: AudioFile, name: str, wanted: int) -> Iterator[Samples]:
    """A recording of any length at the rate `wanted`, about a second at a time."""
    soxr = import_extra("soxr", "speech", "Reading audio")
    for rate, blocks in itertools.groupby(_blocks(file, name), lambda block: block[1]):
        if rate == wanted:
            yield from (samples for samples, _ in blocks)
        else:
            resampler = soxr.ResampleStream(rate, wanted, 1)
            yield from (resampler.resample_chunk(samples) for samples, _ in blocks)
            yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def _blocks(file: AudioFile, name: str) -> Iterator[tuple[Samples, int]]:
    """Each with its rate. There is at least one, or it raises."""
    is_empty = True
    for (rate, _), frames in itertools.groupby(_frames(file, name), lambda one: (one.rate, one.layout.nb_channels)):
        if not 1000 <= rate <= MAX_RATE:
            raise InputError(f"{name} has a sampling rate of {rate:,} Hz. Resample it to 16,000 Hz.")
        while part := list(itertools.islice(frames, 32)):
            channels = np.concatenate(list(map(_as_floats, part)))
            if not np.isfinite(channels).all():
                raise InputError(f"{name} has samples that are not finite. Replace or remove it.")
            is_empty = False
            yield _mono(channels), rate
    if is_empty:
        raise InputError(f"{name} is empty: it has no samples. Replace or remove it.")


def _frames(file: AudioFile, name: str) -> Iterator[Any]:
    av = import_extra("av", "speech", "Reading audio")
    damaged = 0
    options = {"container_options": {"format_whitelist": _CONTAINERS}, "metadata_errors": "ignore"}
    try:
        with (
            file.open("rb") if isinstance(file, Path) else nullcontext(file) as raw,
            av.open(raw, "r", **options) as media,
        ):
            if not media.streams.audio:
                raise InputError(f"{name} has no sound track. Replace or remove it.")
            for packet in media.demux(media.streams.best("audio")):
                try:
                    yield from packet.decode()
                except av.InvalidDataError:
                    if (damaged := damaged + 1) > MAX_DAMAGED:
                        raise
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"{name} cannot be read as audio ({error.strerror}). Convert or replace it.") from None


def _as_floats(frame: Any) -> Samples:
    """(samples, channels), from -1 to 1."""
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(-1, frame.layout.nb_channels)
    if values.dtype.kind == "f":
        return np.asarray(values, np.float32)
    half = np.float32(2 ** (8 * values.itemsize - 1))
    return np.asarray((values.astype(np.float32) - (half if values.dtype.kind == "u" else 0)) / half, np.float32)


def _mono(channels: Samples) -> Samples:
    """Their mean; or the loudest, if they would cancel each other, as with a microphone that is wired in reverse."""
    mean: Samples = channels.mean(axis=1)
    powers = np.square(channels, dtype=np.float64).mean(axis=0)
    if np.square(mean, dtype=np.float64).mean() < 0.1 * powers.mean():
        return np.ascontiguousarray(channels[:, powers.argmax()])
    return mean
