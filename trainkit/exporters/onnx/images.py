"""An image's uint8 pixels as a graph's input, with the resizing, crop and normalisation that training used."""

import io
from typing import Any

import numpy as np
from PIL import Image

from trainkit.data.image.preprocessor import BackbonePreprocessor, ImagePreprocessor
from trainkit.exporters.onnx.graph import Front, Graph

_USAGE = """from PIL import Image

image = Image.new("RGB", (64, 48))  # or ImageOps.exif_transpose(Image.open("photo.jpg"))
inputs = {{"pixels": np.asarray(image.convert("{mode}")).reshape(1, image.height, image.width, {channels})}}"""


def image_front(graph: Graph, preprocessor: ImagePreprocessor | BackbonePreprocessor) -> Front:
    op = graph.op
    channels, height, width = preprocessor.shape
    pixels = graph.input("pixels", np.uint8, "height", "width", channels)
    x = graph.cast(op("Transpose", pixels, perm=[0, 3, 1, 2]), np.float32)
    if isinstance(preprocessor, ImagePreprocessor):
        x = _resized(graph, x, [height, width], Image.Resampling.BILINEAR)
        scale = 1 / 255
        statistics: Any = (preprocessor.mean, preprocessor.std)
    else:
        assert preprocessor.pretrained
        own = preprocessor.pretrained.image_processor
        x = _as_the_backbone(graph, x, own, height, width)
        scale = own.rescale_factor if own.do_rescale else 1
        statistics = (own.image_mean, own.image_std) if own.do_normalize else (0, 1)
    mean, std = (np.array(values, np.float32).reshape(-1, 1, 1) for values in statistics)
    features = op("Div", op("Sub", op("Mul", x, np.float32(scale)), mean), std)

    mode = "RGB" if channels == 3 else "L"
    size = (width * 2 + 3, height * 3 // 2 + 1)
    patterns = np.random.default_rng(0).integers(256, size=(3, 6, 6, 3), dtype=np.uint8)
    images = [Image.fromarray(pattern).resize(size).convert(mode) for pattern in patterns]
    samples = {"pixels": np.stack([np.asarray(image).reshape(*size[::-1], channels) for image in images])}
    colours = "RGB" if channels == 3 else "greyscale"
    notes = (
        f"The input `pixels` is uint8, (batch, height, width, {channels}), in {colours}, "
        "of any size. The graph resizes and normalises it. Its resizing may differ from PIL's by one level of 255."
    )
    usage = _USAGE.format(mode=mode, channels=channels)
    return Front([features], list(map(_as_file, images)), samples, usage, notes, resizes=True)


def _as_file(image: Image.Image) -> io.BytesIO:
    image.save(file := io.BytesIO(), "PNG")
    return io.BytesIO(file.getvalue())


def _as_the_backbone(graph: Graph, x: str, own: Any, height: int, width: int) -> str:
    """Stretched to a size; or scaled to a shortest edge, and then cropped in the centre."""
    op = graph.op
    size = dict(own.size)
    if edge := size.get("shortest_edge"):
        if share := getattr(own, "crop_pct", None):  # ConvNeXt's and ResNet's
            if edge >= 384:
                return _resized(graph, x, [edge, edge], own.resample)
            edge = int(edge / share)
        sides = op("Shape", x, start=2)
        x = _resized(graph, x, op("Div", op("Mul", sides, edge), op("ReduceMin", sides)), own.resample)
    else:
        x = _resized(graph, x, [size.get("height") or height, size.get("width") or width], own.resample)
    corner = op("Div", op("Sub", op("Shape", x, start=2), [height, width]), 2)
    return op("Slice", x, corner, op("Add", corner, [height, width]), [2, 3])


def _resized(graph: Graph, x: str, sides: Any, resample: int) -> str:
    op = graph.op
    mode = "linear" if resample == Image.Resampling.BILINEAR else "cubic"
    sizes = op("Concat", op("Shape", x, end=2), sides, axis=0)
    x = op("Resize", x, "", "", sizes, mode=mode, antialias=1, cubic_coeff_a=-0.5, exclude_outside=1)
    return op("Clip", op("Round", x), np.float32(0), np.float32(255))
