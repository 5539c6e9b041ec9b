"""Making a backbone's preprocessing scale the whole picture to its input, where it would crop the centre."""

import json
from dataclasses import replace

import numpy as np
from PIL import Image

from trainkit.data.examples import InputArray
from trainkit.data.transformers_files import TransformersFiles

CONFIG = "preprocessor_config.json"
MAX_ASPECT = 16  # beyond it, what a centre crop would drop is dropped before the picture is enlarged


def without_crop(files: TransformersFiles) -> TransformersFiles:
    """The change is in the preprocessor's own config, so an export behaves the same in transformers."""
    if files.task != "image" or CONFIG not in files.files or _sees_edges(files):
        return files
    plain = Image.new("RGB", (96, 64), (200, 120, 30))
    expected = preprocessed(files, plain)
    own = json.loads(files.files[CONFIG])
    kept = {key: value for key, value in own.items() if "crop" not in key and not key.endswith("_type")}
    size = {"height": expected.shape[1], "width": expected.shape[2]}
    config = kept | {"image_processor_type": "ViTImageProcessor", "do_resize": True, "size": size}
    config |= {key: getattr(files.image_processor, key, None) for key in ("image_mean", "image_std", "do_normalize")}
    changed = replace(files, files=files.files | {CONFIG: json.dumps(config, indent=2)})
    if np.allclose(preprocessed(changed, plain), expected, atol=1e-4):
        return changed
    config = own | {"do_center_crop": False, "size": size}  # it does more than scale and normalise
    return replace(files, files=files.files | {CONFIG: json.dumps(config, indent=2)})


def preprocessed(files: TransformersFiles, image: Image.Image) -> InputArray:
    processor = files.image_processor
    most = MAX_ASPECT * min(image.size)
    if max(image.size) > most and dict(processor.size).get("shortest_edge"):
        left, top = (max(0, side - most) // 2 for side in image.size)
        image = image.crop((left, top, image.width - left, image.height - top))
    pixels = processor(image, return_tensors="np", input_data_format="channels_last")["pixel_values"][0]
    return np.asarray(pixels, np.float32)


def _sees_edges(files: TransformersFiles) -> bool:
    black = Image.new("RGB", (192, 64))
    marked = black.copy()
    marked.paste("white", (0, 0, 16, 64))
    return not np.array_equal(preprocessed(files, black), preprocessed(files, marked))
