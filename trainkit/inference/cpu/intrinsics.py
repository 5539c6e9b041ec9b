"""What numba's Python cannot express, as LLVM IR: pointers, vectors and atomics. It names no CPU's instructions.

No operation here may be reordered by the compiler, so a result does not depend on the width of the CPU's registers.
"""

import ctypes
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

Builder = Any  # llvmlite's IRBuilder
Value = Any  # in the IR
Pointer = Any  # to float32, in a kernel. Adding an integer moves it by that many values.

FLOATS = types.CPointer(types.float32)
FLOAT = ir.FloatType()
I32 = ir.IntType(32)
I64 = ir.IntType(64)
LANES = 32  # partial sums of a reduction

if sys.platform == "win32":
    _YIELD = ctypes.windll.kernel32.SwitchToThread
else:
    _YIELD = ctypes.CDLL(None).sched_yield
binding.add_symbol("trainkit_yield", ctypes.cast(_YIELD, ctypes.c_void_p).value)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that only other kernels call."""
    return numba.njit(function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def emitted(result: Any, *parameters: Any) -> Callable[[Callable[..., Value]], Callable[..., Any]]:
    """Turns a function that writes IR, given a builder and the arguments' values, into one that kernels can call."""

    def declare(emit: Callable[..., Value]) -> Callable[..., Any]:
        def generate(context: Any, builder: Builder, _: Any, arguments: list[Value]) -> Value:
            return emit(builder, *cgutils.unpack_tuple(builder, arguments[0])) or context.get_dummy_value()

        def typer(_: Any, *arguments: Any) -> Any:
            return result(types.StarArgTuple.from_types(parameters)), generate

        return intrinsic(typer)

    return declare


def call(builder: Builder, name: str, result: Any, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def fma(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    """`a * b + c`, rounded once on any CPU that can."""
    suffix = f"v{a.type.count}f32" if isinstance(a.type, ir.VectorType) else "f32"
    return call(builder, f"llvm.fmuladd.{suffix}", a.type, a, b, c)


def constant(element: Any, lanes: int, value: float) -> Value:
    return ir.Constant(ir.VectorType(element, lanes), [value] * lanes)


def broadcast(builder: Builder, value: Value, lanes: int) -> Value:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, constant(I32, lanes, 0))


def load(builder: Builder, pointer: Value, element: Any, lanes: int) -> Value:
    return builder.load(builder.bitcast(pointer, ir.VectorType(element, lanes).as_pointer()), align=1)


@emitted(FLOATS, types.int64)
def floats(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, FLOAT.as_pointer())


@emitted(types.CPointer(types.int64), types.int64)
def integers(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, I64.as_pointer())


def record_reader(dtype: Any) -> Callable[[int, int], Any]:
    """For a numpy dtype with fields: a function from an array's address and an index to that record."""

    def record(builder: Builder, address: Value, index: Value) -> Value:
        start = builder.add(address, builder.mul(index, I64(dtype.itemsize)))
        return builder.inttoptr(start, ir.ArrayType(ir.IntType(8), dtype.itemsize).as_pointer())

    return emitted(numba.from_dtype(dtype), types.int64, types.int64)(record)


@emitted(FLOATS, FLOATS, types.int64)
def _moved(builder: Builder, pointer: Value, offset: Value) -> Value:
    return builder.gep(pointer, [offset])


def _add_to_pointer(pointer: Any, offset: Any) -> Any:
    return (lambda pointer, offset: _moved(pointer, offset)) if pointer == FLOATS else None


overload(operator.add, strict=False)(_add_to_pointer)


@emitted(types.void, types.int64)
def prefetch(builder: Builder, address: Value) -> None:
    emit_prefetch(builder, builder.inttoptr(address, cgutils.voidptr_t))


def emit_prefetch(builder: Builder, pointer: Value) -> None:
    """Any address will do, even one that is not mapped."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


@emitted(types.float32, types.float32)
def exp(builder: Builder, x: Value) -> Value:
    """Within two ulps, for `x` clamped to ±60. A loop that calls the C library's would not be vectorised."""
    for comparison, limit in (("<", FLOAT(-60)), (">", FLOAT(60))):
        x = builder.select(builder.fcmp_ordered(comparison, x, limit), limit, x)
    rounding = FLOAT(1.5 * 2**23 + 127)  # adding it leaves the biased exponent of 2 ** n in the lowest bits
    shifted = fma(builder, x, FLOAT(math.log2(math.e)), rounding)
    n = builder.fsub(shifted, rounding)
    for part in (355 / 512, math.log(2) - 355 / 512):  # n times the first is exact
        x = fma(builder, n, FLOAT(-part), x)
    series = FLOAT(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = fma(builder, series, x, FLOAT(1 / math.factorial(power)))
    return builder.fmul(series, builder.bitcast(builder.shl(builder.bitcast(shifted, I32), I32(23)), FLOAT))


def _reduce(builder: Builder, count: Value, pointers: list[Value], start: float, add: Any, merge: Any) -> Value:
    """`add` takes each value into one of `LANES` partial results, and `merge` joins those in pairs."""
    partial = cgutils.alloca_once_value(builder, constant(FLOAT, LANES, start))
    whole = builder.and_(count, I64(-LANES))
    with cgutils.for_range_slice(builder, I64(0), whole, I64(LANES)) as (index, _):
        vectors = [load(builder, builder.gep(pointer, [index]), FLOAT, LANES) for pointer in pointers]
        builder.store(add(*vectors, builder.load(partial)), partial)
    vector = builder.load(partial)
    while (half := vector.type.count // 2) > 0:
        lanes = [ir.VectorType(I32, half)(list(range(first, first + half))) for first in (0, half)]
        vector = merge(*(builder.shuffle_vector(vector, vector, chosen) for chosen in lanes))
    result = cgutils.alloca_once_value(builder, builder.extract_element(vector, I32(0)))
    with cgutils.for_range_slice(builder, whole, count, I64(1)) as (index, _):
        values = [builder.load(builder.gep(pointer, [index])) for pointer in pointers]
        builder.store(add(*values, builder.load(result)), result)
    return builder.load(result)


@emitted(types.float32, FLOATS, types.int64)
def total(builder: Builder, x: Value, count: Value) -> Value:
    return _reduce(builder, count, [x], 0, builder.fadd, builder.fadd)


@emitted(types.float32, FLOATS, FLOATS, types.int64)
def dot(builder: Builder, a: Value, b: Value, count: Value) -> Value:
    return _reduce(builder, count, [a, b], 0, lambda *values: fma(builder, *values), builder.fadd)


@emitted(types.float32, FLOATS, types.int64)
def highest(builder: Builder, x: Value, count: Value) -> Value:
    def higher(a: Value, b: Value) -> Value:
        return builder.select(builder.fcmp_ordered(">", a, b), a, b)

    return _reduce(builder, count, [x], -math.inf, higher, higher)


@emitted(types.int64, types.int64, types.int64)
def add_to_counter(builder: Builder, address: Value, amount: Value) -> Value:
    """Atomically. Returns the value before."""
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), amount, "seq_cst")


@emitted(types.int64, types.int64)
def read_counter(builder: Builder, address: Value) -> Value:
    """The caller then sees all that other threads wrote before they added to it."""
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "seq_cst", 8)


@emitted(types.void, types.int64)
def yield_core(builder: Builder, _: Value) -> None:
    call(builder, "trainkit_yield", I32)
