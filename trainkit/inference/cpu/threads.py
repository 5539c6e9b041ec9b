"""The compiled loop in which all threads run a program. Python is entered once for a pass, and only by the caller.

Each thread takes the next task that none has taken, so one that is late or missing holds up no other.
"""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np

from trainkit.base.hashing import sha256_file
from trainkit.inference.cpu import kernels
from trainkit.inference.cpu.intrinsics import (
    add_to_counter,
    floats,
    integers,
    kernel,
    prefetch,
    read_counter,
    record_reader,
    yield_core,
)
from trainkit.inference.cpu.kernels import ATTEND, LINEAR, LOW_RANK, OP, ROW
from trainkit.inference.cpu.matmul import multiply
from trainkit.inference.cpu.matrix import CACHE_LINE, PANEL

_TASK_BYTES = 1 << 21  # of weights times rows. Longer tasks would leave threads idle at the end of an operation.
_SPINS = 2000  # before a waiting thread offers its core to another
_IDLE_YIELDS = 2000  # about a millisecond, for which a helper stays awake after a pass

# The byte offsets of what the threads share, each in a cache line of its own. `_PASSES` is odd while a pass runs.
_PASSES, _HELPERS_INSIDE, _TASKS_TAKEN, _TASKS_DONE, _PASS = range(0, 10 * CACHE_LINE, 2 * CACHE_LINE)


class Pass(NamedTuple):
    """Addresses and sizes."""

    ops: int
    op_count: int
    rows: int
    row_count: int
    blocks: int  # the rows at which attention's blocks of tokens start, and then the number of rows
    block_count: int
    activations: int
    stride: int
    scratch: int
    scratch_size: int  # in values, for each thread
    threads: int


_pass_at = record_reader(np.dtype([(name, np.int64) for name in Pass._fields], align=True))
_op_at = record_reader(OP)
_row_at = record_reader(ROW)


class Threads:
    """One thread at a time may call `run`."""

    def __init__(self) -> None:
        self._shared = np.zeros(_PASS // 8 + len(Pass._fields), np.int64)
        self._process = 0
        self._helpers: dict[int, Future[int]] = {}
        self.run(
            Pass._make([0] * len(Pass._fields))
        )  # loads the kernels now, and on a machine's first use compiles them

    def run(self, job: Pass) -> None:
        self._shared[_PASS // 8 :] = job
        if self._process != os.getpid():  # a forked process has none of its parent's threads
            self._process = os.getpid()
            self._pool = ThreadPoolExecutor(os.cpu_count(), "trainkit-kernels")
            self._helpers = {}
        for number in range(1, job.threads):
            if number not in self._helpers or self._helpers[number].done():
                self._helpers[number] = self._pool.submit(take_part, self._shared, number)
        take_part(self._shared, 0)


@kernel
def _wait(counter: int, value: int, next_read: int, size: int) -> None:
    """Until the counter reaches the value. Meanwhile it fetches the `size` bytes that the thread will read next."""
    spins = 0
    while read_counter(counter) < value:
        if spins * CACHE_LINE < size:
            prefetch(next_read + spins * CACHE_LINE)
        elif spins > _SPINS:
            yield_core(0)
        spins += 1


@kernel
def _work(shared: int, thread: int) -> None:
    """The caller, which is thread 0, also waits until every task is done."""
    job = _pass_at(shared + _PASS, 0)
    if thread and thread >= job.threads:
        return
    rows = job.row_count
    x = floats(job.activations)
    stride = job.stride
    ticket = add_to_counter(shared + _TASKS_TAKEN, 1)
    first_task = needed = 0
    for number in range(job.op_count):
        op = _op_at(job.ops, number)
        needed = first_task if op.waits else needed
        units = rows
        tasks = job.threads
        if op.code == LINEAR:
            units = -(-op.outputs // PANEL)
            tasks *= 1 + units * op.panel_bytes * rows // (job.threads * _TASK_BYTES)
        elif op.code == LOW_RANK:
            units *= op.outputs
        elif op.code == ATTEND:
            units = tasks = job.block_count * op.kv_heads
        tasks = min(tasks, units)
        while ticket < first_task + tasks:
            start = (ticket - first_task) * units // tasks
            end = (ticket - first_task + 1) * units // tasks
            _wait(shared + _TASKS_DONE, needed, op.weights + start * op.panel_bytes, (end - start) * op.panel_bytes)
            if op.code == LINEAR:
                for panel in range(start, end):
                    weights = op.weights + panel * op.panel_bytes
                    y = x + (op.target + panel * PANEL)
                    multiply(op.kind, weights, op.inputs, rows, x + op.source, stride, y, stride)
                count = min(end * PANEL, op.outputs) - start * PANEL
                for row in range(rows):
                    kernels.finish_linear(op, x + row * stride, _row_at(job.rows, row).adapter, start * PANEL, count)
            elif op.code == LOW_RANK:
                for unit in range(start, end):
                    row = unit // op.outputs
                    kernels.low_rank(op, x + row * stride, _row_at(job.rows, row).adapter, unit % op.outputs)
            elif op.code == ATTEND:
                head, block = divmod(start, job.block_count)
                row = integers(job.blocks)[block]
                tokens = integers(job.blocks)[block + 1] - row
                scratch = floats(job.scratch) + thread * job.scratch_size
                kernels.attend(op, x + row * stride, stride, _row_at(job.rows, row), tokens, head, scratch)
            else:
                for row in range(start, end):
                    kernels.run_on_row(op, x + row * stride, _row_at(job.rows, row))
            add_to_counter(shared + _TASKS_DONE, 1)
            ticket = add_to_counter(shared + _TASKS_TAKEN, 1)
        first_task += tasks
    _wait(shared + _TASKS_DONE, 0 if thread else first_task, 0, 0)


@kernel
def _enter_next_pass(shared: int, latest: int) -> int:
    """For a helper: waits for a pass after the `latest`, and returns its number. Returns 0 if none comes."""
    for _ in range(_IDLE_YIELDS):
        number = read_counter(shared + _PASSES)
        if number % 2 and number != latest:
            add_to_counter(shared + _HELPERS_INSIDE, 1)
            if read_counter(shared + _PASSES) == number:  # it has not ended meanwhile
                return number
            add_to_counter(shared + _HELPERS_INSIDE, -1)
        yield_core(0)
    return 0


def _compile(sources: list[str]) -> Callable[[Any, int], int]:
    """numba notices a change only in the file of the function that it caches, or in that function's closure."""
    version = hash(tuple(int(source[:8], 16) for source in sources))

    def take_part(memory: Any, thread: int) -> int:
        """A helper works on pass after pass. The caller returns once no helper can touch its pass's memory."""
        shared = np.int64(memory.ctypes.data)
        if thread:
            number = _enter_next_pass(shared, np.int64(0))
            while number:
                _work(shared, thread)
                add_to_counter(shared + _HELPERS_INSIDE, -1)
                number = _enter_next_pass(shared, number)
            return version
        integers(shared + _TASKS_TAKEN)[0] = integers(shared + _TASKS_DONE)[0] = 0
        add_to_counter(shared + _PASSES, 1)
        _work(shared, thread)
        add_to_counter(shared + _PASSES, 1)
        while read_counter(shared + _HELPERS_INSIDE):
            yield_core(0)
        return version

    compiled = numba.njit(take_part, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    with suppress(RuntimeError):  # no folder is writable, so each process compiles
        compiled.enable_caching()
    return compiled


take_part = _compile([sha256_file(path) for path in sorted(Path(__file__).parent.glob("*.py"))])
