"""The operations of a transformer, as kernels that numba compiles.

Each token has one row of activations, and an operation reads and writes columns of it. No kernel's result for a token
depends on the other rows, or on how the work is split.
"""

import math
from typing import Any, NamedTuple

import numba
import numpy as np

from trainkit.inference.cpu.intrinsics import (
    Pointer,
    dot,
    exp,
    floats,
    highest,
    integers,
    kernel,
    total,
)
from trainkit.inference.cpu.matmul import GROUP_WORDS, multiply, round_group
from trainkit.inference.cpu.matrix import FLOAT32, PANEL
from trainkit.models.lm.quantize import GROUP

RMS_NORM, LAYER_NORM, LOW_RANK, LINEAR, ANGLES, ROTATE, STORE, ATTEND, ROUND, SWIGLU, GELU_TANH, GELU_ERF = range(12)
NONE = -1  # in place of a column


class Op(NamedTuple):
    """Each kernel says which fields it reads."""

    code: int
    waits: bool = True  # for all earlier operations. Otherwise it runs beside the one before it.
    source: int = NONE  # columns
    second: int = NONE
    target: int = NONE
    residual: int = NONE
    inputs: int = 0  # sizes
    outputs: int = 0
    heads: int = 1
    kv_heads: int = 0
    layer: int = 0  # in the KV cache
    kind: int = 0
    panel_bytes: int = 0
    weights: int = 0  # addresses, which are 0 if there is none
    scales: int = 0
    bias: int = 0
    adapters: int = 0  # of three integers for each adapter: its rank, and the addresses of A and of B transposed
    constant: float = 0.0


class Row(NamedTuple):
    """A token. The addresses are those of its sequence's `PanelCache`."""

    adapter: int
    position: int = 0
    keys: int = 0
    values: int = 0
    capacity: int = 0


OP = np.dtype([(name, np.float32 if name == "constant" else np.int64) for name in Op._fields], align=True)
ROW = np.dtype([(name, np.int64) for name in Row._fields], align=True)

_ZERO, _HALF, _ONE = map(np.float32, [0, 0.5, 1])
_GELU_LINEAR, _GELU_CUBIC = map(np.float32, [math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)])
# Abramowitz and Stegun's formula 7.1.26 for erfc, which is within 1.5e-7.
_ERFC_SCALE = np.float32(0.3275911 / math.sqrt(2))
_E1, _E2, _E3, _E4, _E5 = map(np.float32, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])


@kernel
def _normalise(op: Any, x: Pointer) -> None:
    """Each of `heads` runs of `inputs` values. `constant` is epsilon."""
    size = op.inputs
    weights = floats(op.weights)
    bias = floats(op.bias)
    for head in range(op.heads):
        source = x + (op.source + head * size)
        target = x + (op.target + head * size)
        mean = total(source, size) / np.float32(size) if op.code == LAYER_NORM else _ZERO
        for i in range(size):
            target[i] = source[i] - mean
        scale = _ONE / math.sqrt(dot(target, target, size) / np.float32(size) + op.constant)
        for i in range(size):
            target[i] = target[i] * scale * weights[i]
        for i in range(size if op.bias else 0):
            target[i] += bias[i]


@kernel
def _angles(op: Any, x: Pointer, position: int) -> None:
    """RoPE's cosines and then its sines, from the `inputs` frequencies in `weights`, times `constant`."""
    for i in range(op.inputs):
        angle = np.float64(np.float32(position) * floats(op.weights)[i])
        x[op.target + i] = np.float32(math.cos(angle)) * op.constant
        x[op.target + op.inputs + i] = np.float32(math.sin(angle)) * op.constant


@kernel
def _rotate(op: Any, x: Pointer) -> None:
    """In place, each of `heads` heads of size `inputs`, by the angles at `second`."""
    half = op.inputs // 2
    angles = x + op.second
    for head in range(op.heads):
        pairs = x + (op.target + head * op.inputs)
        for i in range(half):
            first = pairs[i]
            second = pairs[half + i]
            pairs[i] = first * angles[i] - second * angles[half + i]
            pairs[half + i] = second * angles[i] + first * angles[half + i]


@kernel
def _activate(op: Any, x: Pointer) -> None:
    """In place. SwiGLU multiplies by `second`."""
    values = x + op.target
    if op.code == SWIGLU:
        up = x + op.second
        for i in range(op.inputs):
            values[i] = values[i] / (_ONE + exp(-values[i])) * up[i]
    elif op.code == GELU_TANH:
        for i in range(op.inputs):
            value = values[i]
            values[i] = value / (_ONE + exp(-value * (_GELU_LINEAR + _GELU_CUBIC * value * value)))
    else:
        for i in range(op.inputs):
            value = values[i]
            t = _ONE / (_ONE + _ERFC_SCALE * abs(value))
            tail = _HALF * t * (_E1 + t * (_E2 + t * (_E3 + t * (_E4 + t * _E5)))) * exp(-_HALF * value * value)
            values[i] = value * (tail if value < 0 else _ONE - tail)


@kernel
def _round(op: Any, x: Pointer) -> None:
    """The `inputs` values, as a quantised matrix takes them."""
    for group in range(op.inputs // GROUP):
        round_group(x + (op.source + group * GROUP), x + (op.target + group * GROUP_WORDS))


@kernel
def low_rank(op: Any, x: Pointer, adapter: int, index: int) -> None:
    """One value of A x."""
    entry = integers(op.adapters)
    if index < entry[3 * adapter]:
        x[op.target + index] = dot(floats(entry[3 * adapter + 1]) + index * op.inputs, x + op.source, op.inputs)


@kernel
def finish_linear(op: Any, x: Pointer, adapter: int, start: int, count: int) -> None:
    """For `count` outputs: their scales, their bias, B times the A x at `second`, and the sum into `residual`."""
    y = x + (op.target + start)
    scales = floats(op.scales) + start
    for i in range(count if op.scales else 0):
        y[i] *= scales[i]
    bias = floats(op.bias) + start
    for i in range(count if op.bias else 0):
        y[i] += bias[i]
    entry = integers(op.adapters)
    for index in range(entry[3 * adapter] if op.adapters else 0):
        up = floats(entry[3 * adapter + 2]) + (index * op.outputs + start)
        low = x[op.second + index]
        for i in range(count):
            y[i] += low * up[i]
    residual = x + (op.residual + start)
    for i in range(count if op.residual != NONE else 0):
        residual[i] += y[i]


@kernel
def _cached(op: Any, row: Any, head: int) -> tuple[int, int]:
    """The addresses of one head's keys and values."""
    before = 4 * (op.layer * op.kv_heads + head) * row.capacity
    return row.keys + before * op.inputs, row.values + before * (op.inputs + -op.inputs % PANEL)


@kernel
def _store(op: Any, x: Pointer, row: Any) -> None:
    """The keys at `source` and the values at `second`, in heads of size `inputs`, go into the KV cache."""
    size = op.inputs
    lane = row.position % PANEL
    for head in range(op.kv_heads):
        keys_at, values_at = _cached(op, row, head)
        keys = floats(keys_at) + ((row.position - lane) * size + lane)
        values = floats(values_at) + row.position * PANEL
        for i in range(size):
            keys[i * PANEL] = x[op.source + head * size + i]
            values[(i - i % PANEL) * row.capacity + i % PANEL] = x[op.second + head * size + i]


def attend(op: Any, x: Pointer, stride: int, row: Any, tokens: int, head: int, scratch: Pointer) -> None:
    """For consecutive tokens of one sequence, of which `row` is the first, all queries that share one KV head.

    A later token's value gets a weight of exactly 0, which leaves a sum's bits as they are.
    """
    size = op.inputs
    group = op.heads // op.kv_heads
    count = tokens * group
    length = row.position + tokens
    keys, values = _cached(op, row, head)
    width = size + length + 2 * PANEL | 16  # of a query's row in `scratch`: the query, later its result; its scores
    scores = scratch + (size + -size % PANEL)
    for query in range(count):
        source = x + (query // group * stride + op.source + (head * group + query % group) * size)
        for i in range(size):
            scratch[query * width + i] = source[i] * op.constant
    for start in range(0, length, PANEL):
        multiply(FLOAT32, keys + 4 * start * size, size, count, scratch, width, scores + start, width)
    for query in range(count):
        _softmax(scores + query * width, row.position + query // group + 1, length)
    for start in range(0, size, PANEL):
        multiply(FLOAT32, values + 4 * start * row.capacity, length, count, scores, width, scratch + start, width)
    for query in range(count):
        target = x + (query // group * stride + op.target + (head * group + query % group) * size)
        for i in range(size):
            target[i] = scratch[query * width + i]


attend = numba.njit(attend, inline="always")  # or the matmul would be compiled twice


def attention_scratch(head_size: int, queries: int, length: int) -> int:
    """How many values `attend` needs."""
    return queries * (head_size + length + 2 * PANEL + 16)


@kernel
def _softmax(scores: Pointer, visible: int, length: int) -> None:
    peak = highest(scores, visible)
    for i in range(visible):
        scores[i] = exp(scores[i] - peak)
    scale = _ONE / total(scores, visible)
    for i in range(visible):
        scores[i] *= scale
    for i in range(visible, length):
        scores[i] = 0


@kernel
def run_on_row(op: Any, x: Pointer, row: Any) -> None:
    if op.code <= LAYER_NORM:
        _normalise(op, x)
    elif op.code == ANGLES:
        _angles(op, x, row.position)
    elif op.code == ROTATE:
        _rotate(op, x)
    elif op.code == ROUND:
        _round(op, x)
    elif op.code == STORE:
        _store(op, x, row)
    else:
        _activate(op, x)
