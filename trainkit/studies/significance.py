"""The t-tests by which two groups of runs are compared."""

import statistics

from trainkit.base.student import p_value


def welch_p_value(first: list[float], second: list[float]) -> float:
    """The two-sided p-value of Welch's t-test. The degrees of freedom are rounded down, which raises p."""
    errors = [statistics.variance(values) / len(values) for values in (first, second)]
    squares = errors[0] ** 2 / (len(first) - 1) + errors[1] ** 2 / (len(second) - 1)
    freedom = int(sum(errors) ** 2 / squares + 1e-9) if squares else 1
    return p_value(statistics.fmean(first) - statistics.fmean(second), sum(errors), freedom)


def paired_p_value(differences: list[float], folds: int | None = None) -> float:
    """A paired t-test. Folds share most training examples, so they get the correction of Nadeau and Bengio (2003)."""
    overlap = 1 / (folds - 1) if folds else 0
    variance = statistics.variance(differences) * (1 / len(differences) + overlap)
    return p_value(statistics.fmean(differences), variance, len(differences) - 1)


def examples_p_value(difference: float, first: list[float], second: list[float]) -> float:
    """For two models on the same examples, from their jackknife deviations. For a mean it is the paired t-test."""
    variance = sum((ours - theirs) ** 2 for ours, theirs in zip(first, second, strict=True))
    return p_value(difference, variance, len(first) - 1)
