"""Building ONNX nodes by hand, for what torch cannot export: strings, and resizing as PIL does it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from trainkit.models.to_onnx import OPSET

ML_OPSET = 2
OUTPUTS = ("probabilities", "label", "value", "is_predicted")
Arrays = dict[str, NDArray[Any]]


class Graph:
    """Values are names. An argument that is not a name becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.functions: list[onnx.FunctionProto] = []

    def input(self, name: str, dtype: Any, *shape: int | str) -> str:
        self.inputs.append(value_info(name, dtype, *shape))
        return name

    def op(self, kind: str, *arguments: Any, output: str = "", **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._constant(value) for value in arguments]
        outputs = [output or f"trainkit/{kind}_{len(self.nodes)}"]
        outputs += [f"{outputs[0]}_counts"] if kind == "StringSplit" else []
        self.nodes.append(helper.make_node(kind, names, outputs, **attributes))
        return outputs[0]

    def call(self, model: onnx.ModelProto, name: str, arguments: Sequence[str]) -> list[str]:
        """Add a whole model's nodes, and return its outputs."""
        inner = onnx.compose.add_prefix(model, f"trainkit/{name}/").graph
        for given, wanted in zip(arguments, inner.input, strict=True):
            self.op("Identity", given, output=wanted.name)
        self.nodes += inner.node
        self.constants += inner.initializer
        self.functions += model.functions
        return [output.name for output in inner.output]

    def cast(self, x: str, dtype: Any) -> str:
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def model(self, outputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
        graph = helper.make_graph(self.nodes, "model", self.inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("ai.onnx.ml", ML_OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, functions=self.functions, ir_version=10, producer_name="trainkit"
        )

    def _constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"trainkit/constant_{len(self.constants)}"))
        return self.constants[-1].name


def value_info(name: str, dtype: Any, *shape: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["batch", *shape])


def text(value: str | Sequence[str]) -> NDArray[Any]:
    return np.array(value, object)


@dataclass(frozen=True)
class Front:
    """The part of the graph from a user's inputs to the network's."""

    features: list[str]  # the network's inputs
    values: list[Any]  # made-up inputs, as `predict` takes them
    samples: Arrays  # the same, as the graph takes them
    usage: str  # Python that makes a dict `inputs`
    notes: str
    files: dict[str, bytes] = field(default_factory=dict)  # to lie beside the graph
    resizes: bool = False  # then it differs from PIL by rounding
    wrap: Callable[[Any], Any] | None = None  # from the model to a module that takes `features`, if it does not itself
