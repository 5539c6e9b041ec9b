"""Muon's orthogonalisation for the outer step, with the same bits on any machine.

A matmul's rounding depends on the order of its sums, which differs by CPU and by the number of threads. So each factor
is first rounded to a multiple of 2^-24. Every partial sum is then a multiple of 2^-48 and is below 32, which float64
holds exactly.
"""

import numpy as np
from numpy.typing import NDArray

from trainkit.federated.protocol.weights import Vector, norm
from trainkit.training.optimizers.muon import COEFFICIENTS

STEPS = 5
SCALE = 2.0**24


def orthogonalised(step: Vector, rows: int) -> Vector:
    """A matrix, given row by row, with its singular values made nearly equal and its norm unchanged."""
    length = norm(step)
    if not length:
        return step
    a, b, c = COEFFICIENTS
    matrix = step.reshape(rows, -1).astype(np.float64) / length
    is_tall = rows > matrix.shape[1]
    x = _rounded(matrix.T if is_tall else matrix)
    for _ in range(STEPS):
        gram = _rounded(x @ x.T)
        x = _rounded(a * x + _rounded(b * gram + c * (gram @ gram)) @ x)
    result = (x.T if is_tall else x).astype(np.float32).ravel()
    return result * np.float32(length / norm(result))


def _rounded(matrix: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.rint(matrix * SCALE) / SCALE + 0.0  # the sum turns -0.0 into 0.0
