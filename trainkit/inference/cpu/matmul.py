"""The matmul of one panel, as LLVM IR.

Each output has a SIMD lane of its own, and adds its inputs in order. No sum crosses lanes or threads, so a row has the
same bits in a tile of any height, and so in any batch. Weights in 16 bits are widened to float32 in registers.

Quantised weights are multiplied as integers, which CPUs do twice as fast. Their inputs come rounded to 16 bits, in
groups of `GROUP_WORDS` words: 32 values, their scale, and their sum.
"""

from collections.abc import Iterator

from llvmlite import ir
from numba import types
from numba.core import cgutils

from trainkit.inference.cpu.intrinsics import (
    FLOAT,
    FLOATS,
    I32,
    I64,
    Builder,
    Value,
    broadcast,
    call,
    constant,
    emit_prefetch,
    emitted,
    fma,
    load,
)
from trainkit.inference.cpu.matrix import (
    BFLOAT16,
    CACHE_LINE,
    FEATURES,
    FLOAT16,
    FLOAT32,
    HAS_FLOAT16,
    INT4,
    INT8,
    PANEL,
)
from trainkit.models.lm.quantize import GROUP

# Rows and lanes, such that a tile's sums stay in registers.
WIDE_TILES = [(12, 32), (8, 32), (4, 32), (3, 32), (2, 32), (1, 32)]
NARROW_TILES = [(6, 16), (4, 16), (3, 16), (2, 32), (1, 32)]
TILES = WIDE_TILES if "+avx512f" in FEATURES else NARROW_TILES
PREFETCH_BYTES = 4096  # ahead of the weights that are being read

GROUP_WORDS = GROUP // 2 + 2

_I8 = ir.IntType(8)
_I16 = ir.IntType(16)
_ELEMENTS = {FLOAT32: (FLOAT, 4), BFLOAT16: (_I16, 2)}
_ELEMENTS |= {FLOAT16: (ir.HalfType(), 2)} if HAS_FLOAT16 else {}
_SIGNATURE = ir.FunctionType(ir.VoidType(), [I64, I64, I64, I64, FLOAT.as_pointer(), I64, FLOAT.as_pointer(), I64])


@emitted(types.void, *[types.int64] * 4, FLOATS, types.int64, FLOATS, types.int64)
def multiply(builder: Builder, *arguments: Value) -> None:
    """Writes 32 values to each row of y. Takes the kind, the panel's address, the numbers of inputs and rows, x, its
    stride, y and its stride.
    """
    function = cgutils.get_or_insert_function(builder.module, _SIGNATURE, "trainkit_multiply")
    if function.is_declaration:
        function.linkage = "internal"
        function.attributes.add("noinline")
        _emit_multiply(ir.IRBuilder(function.append_basic_block()), *function.args)
    builder.call(function, arguments)


@emitted(types.void, FLOATS, FLOATS)
def round_group(builder: Builder, source: Value, target: Value) -> None:
    """Writes one group of inputs as `multiply` takes it. A value that is not finite makes the scale so."""
    values = load(builder, source, FLOAT, GROUP)
    sizes = builder.and_(builder.bitcast(values, ir.VectorType(I32, GROUP)), constant(I32, GROUP, 2**31 - 1))
    peak = builder.bitcast(call(builder, f"llvm.vector.reduce.smax.v{GROUP}i32", I32, sizes), FLOAT)
    scale = fma(builder, peak, FLOAT(1 / 32_000), FLOAT(1e-30))
    rounding = constant(FLOAT, GROUP, 1.5 * 2**23)  # adding it leaves the nearest integer in the lowest bits
    shifted = fma(builder, values, broadcast(builder, builder.fdiv(FLOAT(1), scale), GROUP), rounding)
    rounded = builder.trunc(builder.bitcast(shifted, sizes.type), ir.VectorType(_I16, GROUP))
    builder.store(rounded, builder.bitcast(target, rounded.type.as_pointer()), align=4)
    total = call(builder, f"llvm.vector.reduce.add.v{GROUP}i32", I32, builder.sext(rounded, sizes.type))
    for index, value in enumerate([scale, builder.sitofp(total, FLOAT)], GROUP // 2):
        builder.store(value, builder.gep(target, [I64(index)]))


def _emit_multiply(
    builder: Builder, kind: Value, address: Value, inputs: Value, rows: Value, *pointers_and_strides: Value
) -> None:
    """Takes the highest tile that fits, until no row is left."""
    x, x_stride, y, y_stride = pointers_and_strides
    panel = builder.inttoptr(address, cgutils.voidptr_t)
    done = cgutils.alloca_once_value(builder, I64(0))
    next_tile = builder.append_basic_block()
    builder.branch(next_tile)
    builder.position_at_end(next_tile)
    first = builder.load(done)
    for height, lanes in TILES:
        with builder.if_then(builder.icmp_signed(">=", builder.sub(rows, first), I64(height))):
            numbers = [builder.add(first, I64(row)) for row in range(height)]
            x_rows = [builder.gep(x, [builder.mul(number, x_stride)]) for number in numbers]
            y_rows = [builder.gep(y, [builder.mul(number, y_stride)]) for number in numbers]
            for known in [*_ELEMENTS, INT8, INT4]:
                with (
                    builder.if_then(builder.icmp_signed("==", kind, I64(known))),
                    cgutils.for_range_slice(builder, I64(0), I64(PANEL), I64(lanes)) as (lane, _),
                ):
                    _emit_tile(builder, known, panel, inputs, lane, lanes, x_rows, y_rows)
            builder.store(builder.add(first, I64(height)), done)
            builder.branch(next_tile)
    builder.ret_void()


def _emit_tile(
    builder: Builder, kind: int, panel: Value, inputs: Value, lane: Value, lanes: int, x: list[Value], y: list[Value]
) -> None:
    sums = [cgutils.alloca_once_value(builder, constant(FLOAT, lanes, 0)) for _ in x]
    add_products = _add_integer_products if kind in (INT8, INT4) else _add_products
    add_products(builder, kind, panel, inputs, lane, x, sums)
    for row, total in zip(y, sums, strict=True):
        builder.store(builder.load(total), builder.bitcast(builder.gep(row, [lane]), total.type), align=4)


def _add_products(
    builder: Builder, kind: int, panel: Value, inputs: Value, lane: Value, x: list[Value], sums: list[Value]
) -> None:
    element, size = _ELEMENTS[kind]
    lanes = sums[0].allocated_type.count
    with cgutils.for_range(builder, inputs) as loop:
        start = _at(builder, panel, loop.index, PANEL * size)
        _prefetch(builder, start, PANEL * size)
        weights = _widened(builder, load(builder, _at(builder, start, lane, size), element, lanes))
        for row, total in zip(x, sums, strict=True):
            value = broadcast(builder, builder.load(builder.gep(row, [loop.index])), lanes)
            builder.store(fma(builder, value, weights, builder.load(total)), total)


def _add_integer_products(
    builder: Builder, kind: int, panel: Value, inputs: Value, lane: Value, x: list[Value], sums: list[Value]
) -> None:
    lanes = sums[0].allocated_type.count
    with cgutils.for_range(builder, builder.udiv(inputs, I64(GROUP))) as group:
        start = _at(builder, panel, group.index, PANEL * (GROUP if kind == INT8 else GROUP // 2 + 4))
        words = [_at(builder, row, group.index, GROUP_WORDS) for row in x]
        exact = [cgutils.alloca_once_value(builder, constant(I32, lanes, 0)) for _ in x]
        for pair, weights in (_int8_pairs if kind == INT8 else _int4_pairs)(builder, start, lane, lanes):
            for row, total in zip(words, exact, strict=True):
                both = builder.load(builder.bitcast(builder.gep(row, [pair]), I32.as_pointer()))
                values = builder.bitcast(broadcast(builder, both, lanes), weights.type)
                builder.store(builder.add(builder.load(total), _pair_sums(builder, values, weights)), total)
        if kind == INT4:
            _prefetch(builder, start, 4 * PANEL)
            halves = [_at(builder, _at(builder, start, I64(half), 2 * PANEL), lane, 2) for half in (0, 1)]
            scale, offset = (_widened(builder, load(builder, half, _I16, lanes)) for half in halves)
            offset = fma(builder, scale, constant(FLOAT, lanes, -8), offset)
        for row, products, total in zip(words, exact, sums, strict=True):
            x_scale, x_sum = (
                broadcast(builder, builder.load(builder.gep(row, [I64(GROUP // 2 + n)])), lanes) for n in (0, 1)
            )
            value = builder.sitofp(builder.load(products), x_scale.type)
            if kind == INT4:
                value = fma(builder, value, scale, builder.fmul(offset, x_sum))
            builder.store(fma(builder, value, x_scale, builder.load(total)), total)


def _int8_pairs(builder: Builder, start: Value, lane: Value, lanes: int) -> Iterator[tuple[Value, Value]]:
    """Opens a loop, and yields the index of a pair of inputs and its weights. What the caller emits is the body."""
    with cgutils.for_range(builder, I64(GROUP // 2)) as loop:
        line = _at(builder, start, loop.index, 2 * PANEL)
        _prefetch(builder, line, 2 * PANEL)
        stored = load(builder, _at(builder, line, lane, 2), _I8, 2 * lanes)
        yield loop.index, builder.sext(stored, ir.VectorType(_I16, 2 * lanes))


def _int4_pairs(builder: Builder, start: Value, lane: Value, lanes: int) -> Iterator[tuple[Value, Value]]:
    with cgutils.for_range(builder, I64(GROUP // 8)) as loop:
        line = _at(builder, start, builder.add(loop.index, I64(1)), 4 * PANEL)
        _prefetch(builder, line, 4 * PANEL)
        stored = load(builder, _at(builder, line, lane, 4), _I16, 2 * lanes)
        for nibble in range(4):
            shifted = builder.lshr(stored, constant(_I16, 2 * lanes, 4 * nibble))
            pair = builder.add(builder.mul(loop.index, I64(4)), I64(nibble))
            yield pair, builder.and_(shifted, constant(_I16, 2 * lanes, 15))


def _pair_sums(builder: Builder, a: Value, b: Value) -> Value:
    """The sums of neighbouring products, in 32 bits. On x86, LLVM makes this one instruction."""
    count = a.type.count
    products = builder.mul(*(builder.sext(vector, ir.VectorType(I32, count)) for vector in (a, b)))
    lanes = [ir.VectorType(I32, count // 2)(list(range(first, count, 2))) for first in (0, 1)]
    return builder.add(*(builder.shuffle_vector(products, products, chosen) for chosen in lanes))


def _widened(builder: Builder, stored: Value) -> Value:
    lanes = stored.type.count
    wide = ir.VectorType(FLOAT, lanes)
    if stored.type.element == _I16:  # bfloat16 is the upper half of a float32
        extended = builder.zext(stored, ir.VectorType(I32, lanes))
        return builder.bitcast(builder.shl(extended, constant(I32, lanes, 16)), wide)
    return builder.fpext(stored, wide)


def _at(builder: Builder, start: Value, index: Value, size: int) -> Value:
    return builder.gep(start, [builder.mul(index, I64(size))])


def _prefetch(builder: Builder, start: Value, size: int) -> None:
    for offset in range(0, size, CACHE_LINE):
        emit_prefetch(builder, builder.gep(start, [I64(PREFETCH_BYTES + offset)]))
