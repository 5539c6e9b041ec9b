"""predictions/: fixed validation items, and a model's output on each at some steps.

Images and audio are files under media/, named by their hash. NumPy is imported only to encode them, and torch never.
"""

import io
import os
import re
import wave
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainkit.base import files
from trainkit.base.errors import InputError, explain
from trainkit.base.hashing import sha256_bytes
from trainkit.runs.metrics_log import plain

if TYPE_CHECKING:
    from numpy.typing import NDArray

SCHEMA = 1
FOLDER, ITEMS, UNDONE = "predictions", "items.json", "undone"
BASE = "base.json"
_CHANNELS = (1, 3, 4)  # grey, RGB, RGBA
MEDIA_TYPES = {
    **{f".{kind}": f"image/{kind}" for kind in ("png", "jpeg", "gif", "webp", "bmp")},
    **{f".{kind}": f"audio/{kind}" for kind in ("wav", "flac", "ogg", "aac")},
    **{".jpg": "image/jpeg", ".mp3": "audio/mpeg", ".m4a": "audio/mp4", ".opus": "audio/ogg"},
}


def write_predictions(run_dir: Path, step: int, items: Callable[[], Sequence[Any]], outputs: Sequence[Any]) -> None:
    """`items` is called only the first time, when they are stored."""
    folder = run_dir / FOLDER
    files.make_folder(folder)
    if not (folder / ITEMS).exists():
        files.write_json(folder / ITEMS, {"schema": SCHEMA, "items": [_stored(item, folder) for item in items()]})
    record = {"schema": SCHEMA, "step": step, "outputs": [_stored(output, folder) for output in outputs]}
    files.write_json(folder / f"step_{step}.json", record)


def write_base_answers(run_dir: Path, answers: Mapping[str, str]) -> None:
    files.make_folder(run_dir / FOLDER)
    files.write_json(run_dir / FOLDER / BASE, {"schema": SCHEMA, "answers": answers})


def base_answers(run_dir: Path) -> dict[str, str]:
    """The replies of the model that the run started from, by the SHA-256 of their prompts."""
    return dict(files.read_json(run_dir / FOLDER / BASE).get("answers", {}))


def step_files(folder: Path) -> dict[int, Path]:
    """The files step_<N>.json in a folder, by rising step."""
    named = ((re.fullmatch(r"step_(\d+)\.json", path.name), path) for path in folder.glob("step_*.json"))
    return dict(sorted((int(name[1]), path) for name, path in named if name))


def set_aside_after(run_dir: Path, step: int) -> None:
    """Training has gone back to `step`. Move the later outputs to undone/, so they are not mistaken for new ones."""
    folder = run_dir / FOLDER
    undone = [path for at, path in step_files(folder).items() if at > step]
    for path in undone:
        files.copy(path.read_bytes(), folder / UNDONE / path.name)
        path.unlink()


def check_same_items(run_dir: Path, items: Sequence[Any]) -> None:
    """Outputs are matched to the stored items by position, so the items must be the same at every call."""

    def without_media(item: Any) -> Any:
        return plain({key: item[key] for key in item if key not in _MEDIA} if isinstance(item, Mapping) else item)

    stored = files.read_json(run_dir / FOLDER / ITEMS).get("items")
    if stored is not None and list(map(without_media, stored)) != list(map(without_media, items)):
        raise InputError("These are not the items that this run logged before. Give the same ones, in the same order.")


def _stored(record: Any, folder: Path) -> Any:
    if not isinstance(record, Mapping):
        return plain(record)
    media = {key: _file_for(key, record[key], folder) for key in _MEDIA if record.get(key) is not None}
    return plain({**record, **media})


def _file_for(kind: str, value: Any, folder: Path) -> str:
    if isinstance(value, str) and value.startswith("data:image/"):
        return value
    if isinstance(value, str | os.PathLike):
        suffix, known = (
            Path(value).suffix.lower(),
            [end for end, type_ in MEDIA_TYPES.items() if type_.startswith(kind)],
        )
        if suffix not in known:
            raise InputError(f"{value} is not an {kind} file that a browser can open. Use one of: {', '.join(known)}.")
        try:
            content = Path(value).read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read the {kind} {explain(error)}") from None
    else:
        content, suffix = _MEDIA[kind](value)
    name = f"media/{sha256_bytes(content)[:24]}{suffix}"
    if not (folder / name).exists():
        files.copy(content, folder / name)
    return name


def _png(value: Any) -> tuple[bytes, str]:
    from PIL import Image

    image = value if isinstance(value, Image.Image) else Image.fromarray(_pixels(value))
    (image if image.mode in ("L", "RGB") else image.convert("RGBA")).save(file := io.BytesIO(), "PNG")
    return file.getvalue(), ".png"


def _pixels(value: Any) -> "NDArray[Any]":
    """uint8, (H, W) or (H, W, C). Bytes and floats in 0..1 keep their scale; a wider range is compressed to fit."""
    import numpy as np

    pixels = _array(value)
    if pixels.ndim == 3 and pixels.shape[0] in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNELS)):
        shape = tuple(getattr(value, "shape", pixels.shape))
        raise InputError(f"An image is a path, a PIL image, or an array (H, W), (C, H, W) or (H, W, C), not {shape}.")
    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        low, high = pixels.min(initial=0), pixels.max(initial=1)
        pixels = np.round((pixels - low) * (255 / (high - low))).astype(np.uint8)
    return pixels.squeeze(2) if pixels.shape[2:] == (1,) else pixels


def _wav(value: Any) -> tuple[bytes, str]:
    import numpy as np

    samples, rate = value if isinstance(value, tuple | list) and len(value) == 2 else (None, None)
    samples = _array(samples).squeeze()
    if samples.ndim != 1 or not samples.size or not isinstance(rate, int | np.integer) or not 0 < rate < 10**6:
        raise InputError("Audio is a path, or (samples, rate): one channel, as floats from -1 to 1 or as int16.")
    levels = samples.astype(np.float64) * (32767 if samples.dtype.kind == "f" else 1)
    frames = np.nan_to_num(levels).clip(-32768, 32767).round().astype(np.int16)
    with wave.open(file := io.BytesIO(), "wb") as audio:
        audio.setparams((1, 2, int(rate), len(frames), "NONE", ""))
        audio.writeframes(frames.tobytes())
    return file.getvalue(), ".wav"


def _array(value: Any) -> "NDArray[Any]":
    """The numbers of a tensor, an array or a list. Anything else returns an empty array."""
    import numpy as np

    if hasattr(value, "detach"):  # a torch tensor; NumPy has no bfloat16
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    with suppress(ValueError):  # lists of unequal length
        if (array := np.asarray(value)).dtype.kind in "biuf":
            return array
    return np.empty(0)


_MEDIA: dict[str, Callable[[Any], tuple[bytes, str]]] = {"image": _png, "audio": _wav}
