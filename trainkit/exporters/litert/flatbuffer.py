"""Writing a .tflite file op by op. TensorFlow's converter drops the ops that save, and litert-torch cannot train."""

import itertools
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

Shape = Sequence[int]  # -1 stands for a size that depends on the batch
_TYPES = {"float32": schema.TensorType.FLOAT32, "int32": schema.TensorType.INT32, "bool": schema.TensorType.BOOL}
_TYPES |= {"string": schema.TensorType.STRING, "resource": schema.TensorType.RESOURCE}


@dataclass(frozen=True)
class Value:
    index: int
    shape: tuple[int, ...]


class Model:
    def __init__(self) -> None:
        self.file = schema.ModelT(version=3, description="trainkit", operatorCodes=[], subgraphs=[], signatureDefs=[])
        self.file.buffers = [schema.BufferT()]
        self._buffers: dict[bytes, int] = {}
        self._codes: dict[str, int] = {}

    def buffer(self, content: bytes) -> int:
        """Equal constants are stored once."""
        if content not in self._buffers:
            self._buffers[content] = len(self.file.buffers)
            self.file.buffers.append(schema.BufferT(data=np.frombuffer(content, np.uint8)))
        return self._buffers[content]

    def code(self, name: str) -> int:
        if name not in self._codes:
            self._codes[name], is_flex = len(self._codes), name.startswith("Flex")
            number = getattr(schema.BuiltinOperator, "CUSTOM" if is_flex else name)
            self.file.operatorCodes.append(schema.OperatorCodeT(min(number, 127), name if is_flex else None, 1, number))
        return self._codes[name]

    def to_bytes(self) -> bytes:
        builder = flatbuffers.Builder(1 << 20)
        builder.Finish(self.file.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


class Subgraph:
    """An op's argument that is not a `Value` becomes a constant."""

    def __init__(self, model: Model, name: str) -> None:
        self._model, self._name, self.index = model, name, len(model.file.subgraphs)
        self._graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[], name=name)
        self._inputs: dict[str, Value] = {}
        model.file.subgraphs.append(self._graph)

    def input(self, name: str, shape: Shape, dtype: str = "float32") -> Value:
        self._inputs[name] = value = self._tensor(shape, dtype)
        self._graph.inputs.append(value.index)
        return value

    def finish(self, outputs: Mapping[str, Value]) -> None:
        """Make it a signature."""
        self._graph.outputs = [value.index for value in outputs.values()]
        maps = ([schema.TensorMapT(name, one.index) for name, one in side.items()] for side in (self._inputs, outputs))
        self._model.file.signatureDefs.append(schema.SignatureDefT(*maps, self._name, self.index))

    def op(
        self,
        name: str,
        inputs: Sequence[Any],
        shape: Shape | None,
        options: str = "",
        dtype: str = "float32",
        **fields: Any,
    ) -> Value:
        """With no `shape` it has no output. `options` names the schema's table of its `fields`."""
        indices = [-1 if one is None else self.value(one).index for one in inputs]
        result = Value(-1, ()) if shape is None else self._tensor(shape, dtype)
        operator = schema.OperatorT(self._model.code(name), indices, [] if shape is None else [result.index])
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
        self._graph.operators.append(operator)
        return result

    def flex(self, name: str, inputs: Sequence[Any], shape: Shape | None) -> Value:
        """TensorFlow's SaveV2 or RestoreV2 on one float32 tensor. Its options are its name and a NodeDef."""

        def field(number: int, content: bytes) -> bytes:  # of a protobuf message, under 128 bytes
            return bytes([number << 3 | 2, len(content)]) + content

        dtypes = field(1, b"dtypes") + field(2, field(1, field(6, b"\x01")))  # a list of one DT_FLOAT
        node = field(1, name.encode()) + field(2, name.encode()) + field(3, b"") * len(inputs) + field(5, dtypes)
        result = self.op(f"Flex{name}", inputs, shape)
        self._graph.operators[-1].customOptions = list(flexbuffers.Dumps([name, node.decode()]))
        return result

    def value(self, given: Any) -> Value:
        if isinstance(given, Value):
            return given
        array = np.asarray(given)
        if array.dtype.kind == "U":  # the count, each string's offset and the end, and then the strings
            texts = [one.encode() for one in array.flat]
            offsets = itertools.accumulate(map(len, texts), initial=4 * (len(texts) + 2))
            content = struct.pack(f"<{len(texts) + 2}i", len(texts), *offsets) + b"".join(texts)
            return self._tensor(array.shape, "string", self._model.buffer(content))
        dtype = "float32" if array.dtype.kind == "f" else "int32"
        return self._tensor(array.shape, dtype, self._model.buffer(array.astype(dtype).tobytes()))

    def binary(self, name: str, a: Any, b: Any) -> Value:
        """Add, Sub, Mul, Div or Pow, with broadcasting."""
        a, b = self.value(a), self.value(b)
        pairs = itertools.zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1)
        return self.op(name.upper(), [a, b], [first if first != 1 else second for first, second in pairs][::-1], name)

    def unary(self, name: str, x: Value) -> Value:
        return self.op(name, [x], x.shape)

    def reshape(self, x: Value, *shape: int) -> Value:
        return self.op("RESHAPE", [x, shape], shape)

    def transpose(self, x: Value, *order: int) -> Value:
        return self.op("TRANSPOSE", [x, order], [x.shape[axis] for axis in order])

    def slice(self, x: Value, start: Shape, size: Shape) -> Value:
        return self.op("SLICE", [x, start, size], size)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        shape = [sum(one.shape[axis] for one in parts) if n == axis else size for n, size in enumerate(parts[0].shape)]
        return self.op("CONCATENATION", parts, shape, "Concatenation", axis=axis)

    def reduce(self, name: str, x: Value, axis: int, keep: bool = False) -> Value:
        shape = [1 if n == axis else size for n, size in enumerate(x.shape) if keep or n != axis]
        return self.op(name, [x, [axis]], shape, "Reducer", keepDims=keep)

    def linear(self, x: Value, weight: Value, bias: Value | None = None) -> Value:
        """`x @ weight.T + bias`."""
        return self.op("FULLY_CONNECTED", [x, weight, bias], [x.shape[0], weight.shape[0]], "FullyConnected")

    def _tensor(self, shape: Shape, dtype: str, buffer: int = 0) -> Value:
        name = f"{self._name}/{len(self._graph.tensors)}"
        tensor = schema.TensorT([abs(size) for size in shape], _TYPES[dtype], buffer, name)
        tensor.shapeSignature = list(shape) if -1 in shape else None
        self._graph.tensors.append(tensor)
        return Value(len(self._graph.tensors) - 1, tuple(shape))
