"""Joining the preprocessing, the network and its head, and comparing the result with `predict` in onnxruntime."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from trainkit.base.errors import InputError, TrainkitError, first_line
from trainkit.data.image.preprocessor import PixelPreprocessor
from trainkit.data.table.preprocessor import TablePreprocessor
from trainkit.data.text.preprocessor import TextPreprocessor
from trainkit.exporters.onnx.graph import Arrays, Front, Graph, text, value_info
from trainkit.exporters.onnx.images import image_front
from trainkit.exporters.onnx.network import export_network
from trainkit.exporters.onnx.table import table_front
from trainkit.exporters.onnx.texts import text_front
from trainkit.exporters.source import Written, check_agreement
from trainkit.tasks.heads.base import Head
from trainkit.tasks.predictor import Predictor

FILE = "model.onnx"
MAX_BYTES = 2_000_000_000  # protobuf's limit
TOLERANCE = 1e-3  # of a probability, or of the target's standard deviation
RESIZING_TOLERANCE = 0.02  # of the standardised pixels, on average
FRONTS: dict[type, Callable[[Graph, Any], Front]] = {
    TablePreprocessor: table_front,
    TextPreprocessor: text_front,
    PixelPreprocessor: image_front,
}
USAGE = """import numpy as np
import onnxruntime
{inputs}
print(onnxruntime.InferenceSession(f"{{folder}}/{file}").run({outputs}, inputs))"""


def write_onnx(predictor: Predictor, folder: Path) -> Written:
    refuse_large(predictor.model)
    head = predictor.head
    graph = Graph()
    front = _front(graph, predictor)
    places = ["a sample"] * len(front.values)
    features = predictor.preprocessor.encode_values(front.values, places, warn=lambda _: None)
    if front.resizes:
        features = _resized_by_graph(graph, front, features)
        with torch.no_grad():
            expected = head.activation()(predictor.model(torch.from_numpy(features)))
    else:
        expected = predictor.scores_of(front.values, places, warn=lambda _: None)

    if front.wrap:
        network = export_network(front.wrap(predictor.model).eval(), _tensors(front.samples), free_axes=2)
    else:
        network = export_network(predictor.model, (torch.from_numpy(features),), free_axes=1)
    (logits,) = graph.call(network, "network", front.features)
    example_logits = torch.zeros(2, len(head.labels) or 1)
    (scores,) = graph.call(export_network(_Activation(head), (example_logits,), free_axes=1), "head", [logits])
    outputs = _outputs(graph, scores, expected, head)
    onnx.save(graph.model(outputs), folder / FILE)
    for name, content in front.files.items():
        (folder / name).write_bytes(content)

    what = "the probabilities" if head.labels else "the values, in standard deviations of the target,"
    what = f"given the same resized pixels, {what}" if front.resizes else what
    difference = difference_from(str(folder / FILE), front.samples, expected) / head.score_scale
    check = check_agreement(f"onnxruntime {onnxruntime.__version__}", what, difference, TOLERANCE)
    gap = "" if front.usage.startswith(("import", "from")) else "\n"
    usage = USAGE.format(inputs=gap + front.usage, file=FILE, outputs=[output.name for output in outputs])
    if not head.labels:
        return Written(usage, front.notes, check, difference)
    write_labels(head.labels, folder)
    return Written(usage, f"{front.notes} `{head.score_name}` is in the order of labels.txt.", check, difference)


def refuse_large(model: nn.Module) -> None:
    if sum(parameter.nbytes for parameter in model.parameters()) > MAX_BYTES:
        raise InputError("One ONNX file holds 2 GB at most, and this model is larger.")


def write_labels(labels: list[str], folder: Path) -> None:
    (folder / "labels.txt").write_bytes("".join(f"{' '.join(label.splitlines())}\n" for label in labels).encode())


class _Activation(nn.Module):
    def __init__(self, head: Head) -> None:
        super().__init__()
        self.activation = head.activation()

    def forward(self, logits: Tensor) -> Any:
        return self.activation(logits)


def _front(graph: Graph, predictor: Predictor) -> Front:
    for kind, make_front in FRONTS.items():
        if isinstance(predictor.preprocessor, kind):
            return make_front(graph, predictor.preprocessor)
    raise InputError(f"An ONNX export cannot take {predictor.preprocessor.describe()}. Leave out --format.")


def _tensors(arrays: Arrays) -> tuple[Tensor, ...]:
    return tuple(map(torch.from_numpy, arrays.values()))


def _outputs(graph: Graph, scores: str, expected: Tensor, head: Head) -> list[onnx.ValueInfoProto]:
    graph.op("Identity", scores, output=head.score_name)
    outputs = [value_info(head.score_name, expected.numpy().dtype, *expected.shape[1:])]
    if head.picks_one_label:
        if weights := head.calibration.get("decision_weights"):
            scores = graph.op("Mul", graph.cast(scores, np.float64), weights)
        graph.op("Gather", text(head.labels), graph.op("ArgMax", scores, axis=1, keepdims=0), output="label")
        outputs.append(value_info("label", object))
    elif thresholds := head.calibration.get("thresholds"):
        graph.op("Greater", scores, np.array(thresholds, np.float32), output="is_predicted")
        outputs.append(value_info("is_predicted", bool, len(thresholds)))
    return outputs


def _resized_by_graph(graph: Graph, front: Front, expected: Any) -> Any:
    """The graph's own preprocessed images, once they are known to be near trainkit's."""
    model = graph.model([value_info(front.features[0], np.float32, "c", "h", "w")])
    found = _run(_session(model.SerializeToString()), front.samples)
    difference = np.abs(found - expected).mean() / expected.std() if found.shape == expected.shape else np.inf
    check_agreement("onnxruntime", "the preprocessed images", float(difference), RESIZING_TOLERANCE)
    return found


def difference_from(path: str, samples: Arrays, expected: Tensor) -> float:
    """For the whole batch, and for one row. Outputs for padding do not count."""
    session = _session(path)
    differences = []
    for rows in (slice(None), slice(1, 2)):
        found = _run(session, {name: array[rows] for name, array in samples.items()})
        gaps = np.abs(found - expected[rows].numpy())
        differences.append((gaps[samples["attention_mask"][rows] > 0] if gaps.ndim == 3 else gaps).max())
    return float(np.max(differences))


def _session(model: str | bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:  # its exceptions have no common class
        raise _failure(error) from None


def _run(session: Any, inputs: Arrays) -> Any:
    """The first output."""
    try:
        return session.run(None, inputs)[0]
    except Exception as error:
        raise _failure(error) from None


def _failure(error: Exception) -> TrainkitError:
    return TrainkitError(f"onnxruntime cannot run the graph ({first_line(error)[:400]}). Nothing was exported.")
