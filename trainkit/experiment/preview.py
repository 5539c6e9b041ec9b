"""`prepare --show` for images and clips: some training examples as the model gets them."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from trainkit.base.hashing import sha256_bytes
from trainkit.data.image.preprocessor import PixelPreprocessor
from trainkit.data.io.cache import cached
from trainkit.data.order import Indices
from trainkit.runs.locate import short_path
from trainkit.tasks.speech.transcribe import SpeechTask
from trainkit.tasks.supervised import SupervisedTask
from trainkit.training.task import Task

MOST = 400
SIDE = 224  # pixels, of each image on the sheet
CAPTION = 18


def preview(task: Task, count: int) -> dict[str, Any]:
    """`shown` has a row for each example. They are spread evenly over the training set."""
    indices = np.unique(np.linspace(0, task.train_size - 1, min(count, MOST)).astype(np.int64))
    if isinstance(task, SpeechTask):
        return {"shown": [_clip(task, row) for row in task.train.rows[indices].tolist()]}
    assert isinstance(task, SupervisedTask)
    return _images(task, indices)


def _clip(task: SpeechTask, row: int) -> dict[str, Any]:
    clip = task.clips[row]
    samples = task.processor.samples(clip.path, clip.name).astype(np.float64)
    peak, mean = (round(10 * math.log10(max(power, 1e-12)), 1) for power in (max(samples**2), np.mean(samples**2)))
    return {"file": clip.name, "seconds": round(clip.seconds, 2), "peak_db": peak, "mean_db": mean, "text": clip.text}


def _images(task: SupervisedTask, indices: Indices) -> dict[str, Any]:
    preprocessor = task.head.fitted.preprocessor
    assert isinstance(preprocessor, PixelPreprocessor)
    inputs = task.train.inputs(indices, indices.tolist() if task.config.data.augment else ())
    columns = math.ceil(math.sqrt(len(inputs)))
    sheet = Image.new("RGB", (columns * (SIDE + 4), math.ceil(len(inputs) / columns) * (SIDE + CAPTION)), "white")
    for number, one in enumerate(inputs):
        left, top = number % columns * (SIDE + 4), number // columns * (SIDE + CAPTION)
        sheet.paste(ImageOps.contain(preprocessor.as_seen(one), (SIDE, SIDE), Image.Resampling.NEAREST), (left, top))
        ImageDraw.Draw(sheet).text((left + 2, top + SIDE + 2), str(number + 1), "black")

    def build(folder: Path) -> dict[str, Any]:
        sheet.save(folder / "images.png")
        return {}

    folder, _ = cached("shown", sha256_bytes(sheet.tobytes()), build, is_private=True)
    raw = task.train_raw
    rows = enumerate(task.train.rows[indices].tolist(), start=1)
    shown = [{"number": number, "file": short_path(raw.places[row]), "label": raw.labels[row]} for number, row in rows]
    return {"shown": shown, "images": str(folder / "images.png")}
