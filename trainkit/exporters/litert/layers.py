"""Each layer's forward and backward pass in LiteRT's builtin ops. Images are NHWC inside."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from trainkit.base.errors import InputError
from trainkit.exporters.litert.flatbuffer import Subgraph, Value

Values = dict[str, Value]  # by the parameter's name
# From the output's gradient to functions that give the gradient of the input ("") and of each parameter.
Backward = Callable[[Value], dict[str, Callable[[], Value]]]
Pass = tuple[Value, Backward]


def layers_of(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """In order. A layer that cannot be exported is refused."""
    if type(module) is nn.Sequential:
        for own, child in module.named_children():
            yield from layers_of(child, f"{name}{own}.")
    elif not isinstance(module, nn.Dropout | nn.Identity):
        if not _is_supported(module):
            raise InputError(
                f"{f'The layer {name[:-1]}' if name else 'The model'} ({type(module).__name__}) cannot be exported to "
                "LiteRT, which takes a Sequential of Linear, Conv2d, MaxPool2d, ReLU and Flatten. Train with "
                "model.kind=mlp or cnn. For inference alone, use --format onnx."
            )
        yield name, module


def forward(graph: Subgraph, model: nn.Module, x: Value, weights: Values) -> tuple[Value, list[tuple[str, Backward]]]:
    x, tape = graph.transpose(x, 0, 2, 3, 1) if len(x.shape) == 4 else x, []
    for name, layer in layers_of(model):
        if isinstance(layer, nn.Linear) and len(x.shape) != 2:
            raise InputError(f"The layer {name[:-1]} (Linear) needs a Flatten before it to be exported to LiteRT.")
        x, backward = _LAYERS[type(layer)](
            graph, layer, x, {key: weights[name + key] for key, _ in layer.named_parameters()}
        )
        tape.append((name, backward))
    return x, tape


def gradients(tape: list[tuple[str, Backward]], grad: Value, wanted: list[str]) -> Values:
    """It stops at the first layer that trains."""
    found: Values = {}
    for name, backward in reversed(tape):
        parts = backward(grad)
        found |= {name + key: part() for key, part in parts.items() if name + key in wanted}
        if len(found) == len(wanted):
            break
        grad = parts[""]()
    return found


def _is_supported(layer: Any) -> bool:
    if type(layer) is nn.Conv2d:
        (side, other), plain = layer.kernel_size, (layer.stride, layer.dilation, layer.groups, layer.padding_mode)
        keeps_size = side == other and side % 2 and layer.padding in ("same", (side // 2, side // 2))
        return bool(keeps_size) and plain == ((1, 1), (1, 1), 1, "zeros")
    if type(layer) is nn.MaxPool2d:
        return {layer.kernel_size, layer.stride} <= {2, (2, 2)} and (layer.padding, layer.dilation) == (0, 1)
    return (layer.start_dim, layer.end_dim) == (1, -1) if type(layer) is nn.Flatten else type(layer) in _LAYERS


def _linear(graph: Subgraph, _: Any, x: Value, own: Mapping[str, Value]) -> Pass:
    return graph.linear(x, own["weight"], own.get("bias")), lambda grad: {
        "": lambda: graph.linear(grad, graph.transpose(own["weight"], 1, 0)),
        "weight": lambda: graph.linear(graph.transpose(grad, 1, 0), graph.transpose(x, 1, 0)),
        "bias": lambda: graph.reduce("SUM", grad, 0),
    }


def _conv(graph: Subgraph, _: Any, x: Value, own: Mapping[str, Value]) -> Pass:
    """A linear layer over patches. The input's gradient is one too, with the kernel turned round."""
    (outputs, inputs, side, _), (_, height, width, _) = own["weight"].shape, x.shape

    def patches(image: Value, shifts: range) -> Value:
        depth, edge = image.shape[3], [side // 2] * 2
        padded = graph.op(
            "PAD", [image, [[0, 0], edge, edge, [0, 0]]], [-1, height + side - 1, width + side - 1, depth]
        )
        moved = [graph.slice(padded, [0, row, column, 0], image.shape) for row in shifts for column in shifts]
        return graph.reshape(graph.concat(moved, 3), -1, side * side * depth)

    def matrix(*order: int) -> Value:
        turned = graph.transpose(own["weight"], *order)
        return graph.reshape(turned, turned.shape[0], math.prod(turned.shape[1:]))

    y, as_linear = _linear(graph, None, patches(x, range(side)), {**own, "weight": matrix(0, 2, 3, 1)})

    def backward(grad: Value) -> dict[str, Callable[[], Value]]:
        flat = as_linear(graph.reshape(grad, -1, outputs))
        return flat | {
            "": lambda: graph.reshape(graph.linear(patches(grad, range(side)[::-1]), matrix(1, 2, 3, 0)), *x.shape),
            "weight": lambda: graph.transpose(graph.reshape(flat["weight"](), outputs, side, side, inputs), 0, 3, 1, 2),
        }

    return graph.reshape(y, -1, height, width, outputs), backward


def _max_pool(graph: Subgraph, layer: Any, x: Value, _: Mapping[str, Value]) -> Pass:
    """Of equal values, the first gets the gradient, as in PyTorch."""
    _batch, height, width, depth = x.shape
    rows, columns = ((side + layer.ceil_mode) // 2 for side in (height, width))

    def fitted(image: Value, sides: tuple[int, int], filling: float) -> Value:
        if image.shape[1:3] == sides:
            return image
        padding, larger = [[0, 0], [0, 1], [0, 1], [0, 0]], [-1, image.shape[1] + 1, image.shape[2] + 1, depth]
        return graph.slice(graph.op("PADV2", [image, padding, filling], larger), [0] * 4, [-1, *sides, depth])

    even = fitted(x, (2 * rows, 2 * columns), -math.inf)
    gathered = graph.op("SPACE_TO_DEPTH", [even], [-1, rows, columns, 4 * depth], "SpaceToDepth", blockSize=2)
    windows = graph.reshape(gathered, -1, 4, depth)

    def backward(grad: Value) -> Value:
        first = graph.op("ARG_MAX", [windows, 1], [-1, depth], "ArgMax", "int32", outputType=2)
        mask = graph.op("ONE_HOT", [first, 4, 1.0, 0.0], windows.shape, "OneHot", axis=1)
        spread = graph.reshape(graph.binary("Mul", mask, graph.reshape(grad, -1, 1, depth)), *gathered.shape)
        return fitted(
            graph.op("DEPTH_TO_SPACE", [spread], even.shape, "DepthToSpace", blockSize=2), (height, width), 0.0
        )

    pooled = graph.reshape(graph.reduce("REDUCE_MAX", windows, 1), -1, rows, columns, depth)
    return pooled, lambda grad: {"": lambda: backward(grad)}


def _relu(graph: Subgraph, _: Any, x: Value, __: Mapping[str, Value]) -> Pass:
    def backward(grad: Value) -> Value:
        return graph.binary("Mul", grad, graph.unary("CAST", graph.op("GREATER", [x, 0.0], x.shape, dtype="bool")))

    return graph.unary("RELU", x), lambda grad: {"": lambda: backward(grad)}


def _flatten(graph: Subgraph, _: Any, x: Value, __: Mapping[str, Value]) -> Pass:
    """In PyTorch's order, with the channels first."""
    if len(x.shape) != 4:
        return graph.reshape(x, -1, math.prod(x.shape[1:])), lambda grad: {"": lambda: graph.reshape(grad, *x.shape)}
    turned = graph.transpose(x, 0, 3, 1, 2)
    return graph.reshape(turned, -1, math.prod(x.shape[1:])), lambda grad: {
        "": lambda: graph.transpose(graph.reshape(grad, *turned.shape), 0, 2, 3, 1)
    }


_LAYERS: dict[type[nn.Module], Callable[[Subgraph, Any, Value, Mapping[str, Value]], Pass]] = {
    nn.Linear: _linear,
    nn.Conv2d: _conv,
    nn.MaxPool2d: _max_pool,
    nn.ReLU: _relu,
    nn.Flatten: _flatten,
}
