"""speech.yaml on digits and on what the model knew before; and a long recording beside transformers' own decoding.

The sentences are requests from banking.csv, spoken by espeak-ng, which must be installed.
"""

import re
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jiwer
import numpy as np
import soundfile
import transformers
from bench import Setting, train
from tables import every_fifth, read_rows, write_rows

import trainkit
from trainkit.data.audio.audio_files import read_audio, resampled
from trainkit.tasks.speech.error_rates import normalised

BASE = "openai/whisper-tiny"
RATE = 16_000
_SKIPPED = {"skipped": "name the folder of the data sets with --data, and install espeak-ng"}


def digits(setting: Setting) -> dict[str, Any]:
    """Each speaker said each digit five times. One of the five is held out."""
    if not (setting.data and shutil.which("espeak-ng")):
        return _SKIPPED
    shutil.unpack_archive(setting.data / "spoken_digits.zip", setting.scratch)
    folder = setting.scratch / "spoken_digits"
    given, held = every_fifth(read_rows(folder / "metadata.csv"))
    write_rows(folder / "metadata.csv", given)
    (held_folder := setting.scratch / "held").mkdir()
    sets = {
        "digits": {Path(shutil.move(folder / row["file_name"], held_folder)): row["text"] for row in held},
        "sentences": _spoken(setting.data, setting.scratch / "sentences", 30),
    }

    def word_error_rates(model: str | Path) -> dict[str, float]:
        loaded: Any = trainkit.load(model, device="cpu")
        rates = {}
        for name, texts in sets.items():
            heard = loaded.predict(next(iter(texts)).parent, ["data.language=en"])
            rates[name] = _wer([texts[Path(one["input"])] for one in heard], [one["text"] for one in heard])
        return rates

    keys = [
        (setting.scratch / str(seed), "speech", f"data.path={folder}", f"seed={seed}") for seed in range(setting.seeds)
    ]
    after = [{"seconds": seconds, **word_error_rates(run)} for seconds, run in (train(*one) for one in keys)]
    return {"before": word_error_rates(BASE), "after": after}


def long_recording(setting: Setting) -> dict[str, Any]:
    """About five minutes, with faint noise, pauses of up to half a second, and a silence of 20 s."""
    if not (setting.data and shutil.which("espeak-ng")):
        return _SKIPPED
    texts = _spoken(setting.data, setting.scratch / "sentences", 75)
    draws = np.random.default_rng(0)
    parts: list[Any] = []
    for number, path in enumerate(texts):
        pause = np.zeros(int(RATE * (20 if number == 30 else draws.uniform(0, 0.5))))
        parts += [resampled(*read_audio(path, "", 30), RATE), pause]
    samples = np.concatenate(parts)
    samples = (samples + draws.normal(0, 0.002, len(samples))).astype(np.float32)
    soundfile.write(path := setting.scratch / "long.wav", samples, RATE)

    ours: Any = trainkit.load(BASE, device="cpu")
    theirs: Any = transformers.pipeline("automatic-speech-recognition", BASE, device="cpu")
    greedy = {"generate_kwargs": {"language": "en", "num_beams": 1}, "return_timestamps": True}
    decoders: dict[str, Callable[[], str]] = {
        "trainkit": lambda: ours.predict(path, ["data.language=en"])[0]["text"],
        "transformers, sequential": lambda: theirs(samples, **greedy)["text"],
        "transformers, chunked": lambda: theirs(samples, chunk_length_s=30, batch_size=8, **greedy)["text"],
    }
    found: dict[str, Any] = {"recording_seconds": len(samples) / RATE}
    for name, decode in decoders.items():
        start = time.perf_counter()
        text = decode()
        found[name] = {"seconds": time.perf_counter() - start, "wer": _wer([" ".join(texts.values())], [text])}
    return found


def _spoken(data: Path, folder: Path, count: int) -> dict[Path, str]:
    """Sentences with no digits, which could be written in two ways."""
    texts = (row["text"] for row in read_rows(data / "banking.csv")[5::17])
    plain = [text for text in texts if re.fullmatch(r"[A-Za-z][A-Za-z ,.?']{20,90}", text)][:count]
    folder.mkdir()
    clips = {folder / f"{number:03}.wav": text for number, text in enumerate(plain)}
    for path, text in clips.items():
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", str(path), text], check=True)
    return clips


def _wer(references: list[str], heard: list[str]) -> float:
    return float(jiwer.wer(list(map(normalised, references)), list(map(normalised, heard))))
