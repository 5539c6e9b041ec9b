"""How probabilities compare with the truth: by threshold, and as a calibration curve."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

THRESHOLDS = (0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
BINS = 10
ROWS_A_BIN = 20  # at least


def by_threshold(probabilities: NDArray[Any], is_true: NDArray[np.bool_]) -> list[dict[str, Any]]:
    """For each threshold: the examples whose probability is above it, and how many of them have the label."""
    rows = []
    support = int(is_true.sum())
    for threshold in THRESHOLDS:
        is_flagged = probabilities > threshold
        flagged = int(is_flagged.sum())
        right = int((is_flagged & is_true).sum())
        rates = {"precision": right / flagged if flagged else None, "recall": right / support if support else None}
        rows.append({"threshold": threshold, "flagged": flagged, "right": right, **rates})
    return rows


def reliability(probabilities: NDArray[Any], is_true: NDArray[np.bool_]) -> dict[str, Any]:
    """In bins of equal size: the mean probability, and the share that came true."""
    bins = np.array_split(np.argsort(probabilities), int(np.clip(len(probabilities) // ROWS_A_BIN, 1, BINS)))
    return {
        "predicted": [float(probabilities[rows].mean()) for rows in bins],
        "observed": [float(is_true[rows].mean()) for rows in bins],
        "examples": [len(rows) for rows in bins],
    }
