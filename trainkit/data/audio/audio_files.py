"""Audio files as mono samples at a model's rate."""

import math
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from trainkit.base.errors import InputError
from trainkit.base.extras import import_extra

SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aiff", ".aif")
OTHER_SUFFIXES = (".m4a", ".aac", ".webm", ".mp4", ".wma", ".amr")  # audio that libsndfile cannot decode
MAX_RATE = 768_000

Samples = NDArray[np.float32]


def read_audio(file: Path | IO[bytes], name: str, longest: float) -> tuple[Samples, int]:
    """The mean of its channels, and its sampling rate. `longest` is in seconds."""
    soundfile = import_extra("soundfile", "speech", "Reading audio")
    try:
        with soundfile.SoundFile(file) as audio:
            rate = audio.samplerate
            stated_frames = audio.frames
            if not 1000 <= rate <= MAX_RATE:
                raise InputError(f"{name} has a sampling rate of {rate:,} Hz. Resample it to 16,000 Hz.")
            blocks = audio.blocks(rate, frames=math.ceil(longest * rate) + 1, dtype="float32", always_2d=True)
            samples = np.concatenate([np.zeros(0, np.float32), *(block.mean(axis=1) for block in blocks)])
    except soundfile.SoundFileError as error:
        cause = str(getattr(error, "error_string", error)).rstrip(". ")
        raise InputError(f"{name} cannot be read as wav, flac, mp3 or ogg ({cause}). Convert or replace it.") from None
    if len(samples) > longest * rate:
        seconds = stated_frames / rate
        raise InputError(f"{name} lasts {seconds:.1f} s, and the model takes {longest:g} s at most. Split it.")
    if not len(samples):
        raise InputError(f"{name} is empty: it has no samples. Replace or remove it.")
    if not np.isfinite(samples).all():
        raise InputError(f"{name} has samples that are not finite. Replace or remove it.")
    return samples, rate


def resampled(samples: Samples, rate: int, wanted: int) -> Samples:
    soxr = import_extra("soxr", "speech", "Reading audio")
    return samples if rate == wanted else np.asarray(soxr.resample(samples, rate, wanted), np.float32)
