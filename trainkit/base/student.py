"""Student's t-distribution. scipy is an extra, and takes a second to import."""

import functools
import math

SIGNIFICANCE = 0.05  # a difference is significant if its p-value is below this
MAX_DEGREES_OF_FREEDOM = 1000  # more change a p-value by less than 0.001


def p_value(difference: float, variance: float, freedom: int) -> float:
    """Two-sided, for an estimate with this variance."""
    if not variance:
        return 0.0 if difference else 1.0
    freedom = min(freedom, MAX_DEGREES_OF_FREEDOM)
    # With t = sqrt(freedom) * tan(angle), the density is proportional to cos(angle) ** (freedom - 1).
    angle = math.atan(abs(difference) / math.sqrt(variance * freedom))
    return max(0.0, 1 - _cosine_integral(freedom - 1, angle) / _cosine_integral(freedom - 1, math.pi / 2))


@functools.cache
def critical_value(freedom: int) -> float:
    """How many standard errors a 95% interval reaches to each side."""
    low, high = 1.9, 13.0
    while high - low > 1e-6:
        middle = (low + high) / 2
        low, high = (middle, high) if p_value(middle, 1, freedom) > SIGNIFICANCE else (low, middle)
    return low


def _cosine_integral(highest: int, end: float) -> float:
    """The integral of cos(x) ** highest from 0 to `end`, by the reduction formula."""
    total = math.sin(end) if highest % 2 else end
    for power in range(2 + highest % 2, highest + 1, 2):
        total = (math.cos(end) ** (power - 1) * math.sin(end) + (power - 1) * total) / power
    return total
