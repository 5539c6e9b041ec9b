"""The t-tests by which two groups of runs are compared."""

import math
import statistics

SIGNIFICANCE = 0.05  # a difference is significant if its p-value is below this
MAX_DEGREES_OF_FREEDOM = 20


def welch_p_value(first: list[float], second: list[float]) -> float:
    """The two-sided p-value of Welch's t-test. The degrees of freedom are rounded down and capped, which raises p."""
    errors = [statistics.variance(values) / len(values) for values in (first, second)]
    squares = errors[0] ** 2 / (len(first) - 1) + errors[1] ** 2 / (len(second) - 1)
    freedom = int(sum(errors) ** 2 / squares + 1e-9) if squares else 1
    return _p_value(statistics.fmean(first) - statistics.fmean(second), sum(errors), freedom)


def paired_p_value(differences: list[float], folds: int | None = None) -> float:
    """A paired t-test. Folds share most training examples, so they get the correction of Nadeau and Bengio (2003)."""
    overlap = 1 / (folds - 1) if folds else 0
    variance = statistics.variance(differences) * (1 / len(differences) + overlap)
    return _p_value(statistics.fmean(differences), variance, len(differences) - 1)


def _p_value(difference: float, variance: float, freedom: int) -> float:
    if not variance:
        return 0.0 if difference else 1.0
    freedom = min(freedom, MAX_DEGREES_OF_FREEDOM)
    # With t = sqrt(freedom) * tan(angle), Student's density is proportional to cos(angle) ** (freedom - 1).
    angle = math.atan(abs(difference) / math.sqrt(variance * freedom))
    return max(0.0, 1 - _cosine_integral(freedom - 1, angle) / _cosine_integral(freedom - 1, math.pi / 2))


def _cosine_integral(power: int, end: float) -> float:
    """The integral of cos(x) ** power from 0 to `end`, by the reduction formula."""
    if power < 2:
        return math.sin(end) if power else end
    return (math.cos(end) ** (power - 1) * math.sin(end) + (power - 1) * _cosine_integral(power - 2, end)) / power
