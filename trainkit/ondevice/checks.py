"""Validates a learner's inputs and outputs: the shapes and values of tensors, and the limits."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from trainkit.base import units
from trainkit.base.errors import InputError, TrainkitError
from trainkit.tasks.tensor_spec import TensorSpec
from trainkit.training.task import Batch

MAX_OUTPUT = 128 << 20  # bytes
MAX_THREADS = 8
LR_RANGE = (1e-6, 1.0)


def checked_batch(parts: Sequence[TensorSpec], given: Sequence[Any]) -> Batch:
    batch = tuple(part.checked(one) for part, one in zip(parts, given, strict=True))
    if len({len(tensor) for tensor in batch}) > 1:
        raise InputError(f"Every tensor needs a row for each example, and these have {[len(one) for one in batch]}.")
    if len(parts) == 2 and parts[1].values and parts[1].shape and batch[0].shape != batch[1].shape:
        raise InputError(f"The targets should have the inputs' shape, {tuple(batch[0].shape)}: a token for each token.")
    return batch


def checked_lr(lr: Any) -> float:
    if isinstance(lr, bool) or not isinstance(lr, int | float) or not LR_RANGE[0] <= lr <= LR_RANGE[1]:
        raise InputError(f"The learning rate should be from {LR_RANGE[0]:g} to {LR_RANGE[1]:g}, not {lr!r}.")
    return float(lr)


def checked_threads(threads: Any) -> int:
    if type(threads) is not int or not 1 <= threads <= MAX_THREADS:
        raise InputError(f"A learner uses 1 to {MAX_THREADS} threads, not {threads!r}.")
    return threads


def check_output(output: Any, times: int = 1) -> None:
    """Refuse an output that is too large or not finite. `times` scales one example's output up to the batch."""
    for tensor in _tensors_in(output):
        if (size := tensor.nbytes * times) > MAX_OUTPUT:
            raise InputError(
                f"The output would be {units.size(size)}, and the limit is 128 MiB. Give fewer examples at once."
            )
        if not tensor.isfinite().all():
            raise TrainkitError("The model's output is not finite. Are the inputs on the scale that it was trained on?")


def _tensors_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, Mapping | list | tuple):
        for inner in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors_in(inner)
