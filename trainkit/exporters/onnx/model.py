"""Joining the preprocessing, the network and the outputs, and running the result in onnxruntime."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from trainkit.base.errors import InputError, TrainkitError, first_line
from trainkit.exporters.onnx.graph import Arrays, Front, Graph, text, value_info
from trainkit.exporters.onnx.images import image_front
from trainkit.exporters.onnx.network import export_network
from trainkit.exporters.onnx.table import table_front
from trainkit.exporters.onnx.texts import text_front
from trainkit.exporters.source import Written, check_agreement
from trainkit.tasks.supervised import Predictor

FILE = "model.onnx"
MAX_BYTES = 2_000_000_000  # protobuf's limit
TOLERANCE = 1e-3  # of a probability, or of the target's standard deviation
RESIZING_TOLERANCE = 0.02  # of the standardised pixels, on average
_USAGE = """import numpy as np
import onnxruntime
{inputs}
print(onnxruntime.InferenceSession(f"{{folder}}/{file}").run({outputs}, inputs))"""


def write_onnx(predictor: Predictor, folder: Path) -> Written:
    if sum(parameter.nbytes for parameter in predictor.model.parameters()) > MAX_BYTES:
        raise InputError("One ONNX file holds 2 GB at most, and this model is larger.")
    graph, processor = Graph(), predictor.processor
    front = (image_front if not processor.columns else text_front if processor.pretrained else table_front)(
        graph, processor
    )
    features = torch.from_numpy(_resized(graph, front) if front.resizes else front.expected)
    if front.wrap:
        network = export_network(
            front.wrap(predictor.model).eval(), tuple(map(torch.from_numpy, front.samples.values())), 2
        )
    else:
        network = export_network(predictor.model, (features,), 1)
    inner = onnx.compose.add_prefix(network, "trainkit/network/").graph
    for given, wanted in zip(front.features, inner.input, strict=True):
        graph.op("Identity", given, output=wanted.name)
    graph.nodes += inner.node
    graph.constants += inner.initializer
    model = graph.model(outputs := _outputs(graph, inner.output[0].name, predictor))
    model.functions.extend(network.functions)
    onnx.save(model, folder / FILE)
    for name, content in front.files.items():
        (folder / name).write_bytes(content)

    difference = _difference(str(folder / FILE), front, features, predictor)
    what = "the probabilities" if processor.labels else "the values, in standard deviations of the target,"
    what = f"given the same resized pixels, {what}" if front.resizes else what
    check = check_agreement(f"onnxruntime {onnxruntime.__version__}", what, difference, TOLERANCE)
    gap = "" if front.usage.startswith(("import", "from")) else "\n"
    usage = _USAGE.format(inputs=gap + front.usage, file=FILE, outputs=[one.name for one in outputs])
    order = " `probabilities` is in the order of labels.txt." if processor.labels else ""
    if processor.labels:
        (folder / "labels.txt").write_bytes(
            "".join(f"{' '.join(one.splitlines())}\n" for one in processor.labels).encode()
        )
    return Written(usage, front.notes + order, check, difference)


def _outputs(graph: Graph, logits: str, predictor: Predictor) -> list[onnx.ValueInfoProto]:
    op = graph.op
    if labels := predictor.processor.labels:
        op("Softmax", logits, axis=1, output="probabilities")
        op("Gather", text(labels), op("ArgMax", logits, axis=1, keepdims=0), output="label")
        return [value_info("probabilities", np.float32, len(labels)), value_info("label", object)]
    target, standardised = (
        predictor.processor.preprocessing["target"],
        graph.cast(op("Gather", logits, 0, axis=1), np.float64),
    )
    op("Add", op("Mul", standardised, float(target["std"])), float(target["mean"]), output="value")
    return [value_info("value", np.float64)]


def _resized(graph: Graph, front: Front) -> Any:
    """The graph's own preprocessed images, once they are known to be near trainkit's."""
    found = _run(
        graph.model([value_info(front.features[0], np.float32, "c", "h", "w")]).SerializeToString(), front.samples
    )[0]
    difference = (
        np.abs(found - front.expected).mean() / front.expected.std() if found.shape == front.expected.shape else np.inf
    )
    check_agreement("onnxruntime", "the preprocessed images", float(difference), RESIZING_TOLERANCE)
    return found


@torch.no_grad()
def _difference(path: str, front: Front, features: torch.Tensor, predictor: Predictor) -> float:
    """For the batch that it was exported with, and for one row."""
    outputs, differences = predictor.model(features), []
    for rows in (slice(None), slice(1, 2)):
        found = torch.from_numpy(_run(path, {name: array[rows] for name, array in front.samples.items()})[0])
        if predictor.processor.labels:
            differences.append(found - outputs[rows].softmax(-1))
        else:
            scale = predictor.processor.preprocessing["target"]["std"]
            differences.append((found - predictor.decode_output(outputs[rows])[:, 0]) / scale)
    return float(torch.cat(differences).abs().max())


def _run(model: str | bytes, inputs: Arrays) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, inputs)
    except Exception as error:  # its exceptions have no common class
        raise TrainkitError(
            f"onnxruntime cannot run the graph ({first_line(error)[:400]}). Nothing was exported."
        ) from None
