"""Which columns matter: how much a model's error grows when one column is shuffled among held-out rows."""

import numpy as np
import torch

from trainkit.base.console import Progress
from trainkit.data.examples import InputArray
from trainkit.experiment.evaluate import Scored
from trainkit.tasks.supervised import SupervisedTask

MAX_ROWS = 3000
MAX_PREDICTIONS = 400_000  # over all columns and shuffles
MAX_VALUES = 50_000_000  # of the rows' inputs
MAX_SHUFFLES = 10
BATCH = 512


def column_importance(scored: Scored) -> dict[str, float]:
    """By column, the most important first: the growth of the loss, or of a number's mean absolute error, as a share.

    Empty unless the model has several input columns.
    """
    task = scored.task
    if not isinstance(task, SupervisedTask):
        return {}
    positions = task.head.fitted.preprocessor.input_positions(task.val_raw)
    if len(positions) < 2:
        return {}
    width = sum(map(len, positions.values()))
    count = min(task.val_size, MAX_ROWS, max(200, min(MAX_PREDICTIONS // len(positions), MAX_VALUES // width)))
    rows = np.arange(count) * task.val_size // count
    inputs = task.val.inputs(rows)
    targets = torch.from_numpy(task.val.targets(rows))

    @torch.no_grad()
    def error(of: InputArray) -> float:
        batches = torch.from_numpy(of).split(BATCH)
        outputs = torch.cat([scored.loaded.model(batch.to(scored.loaded.device)).float().cpu() for batch in batches])
        figures = task.head.figures(task.head.measure(outputs, targets))
        return float(figures.get("val_mae", figures["val_loss"]))

    shuffles = min(MAX_SHUFFLES, max(1, MAX_PREDICTIONS // (count * len(positions))))
    draws = np.random.default_rng(0)
    growth = {}
    with scored.runtime.applied(), Progress("shuffling columns", len(positions)) as progress:
        usual = max(error(inputs), 1e-9)
        for name, own in progress.over(positions.items()):
            kept = inputs[:, own]
            errors = []
            for _ in range(shuffles):
                inputs[:, own] = kept[draws.permutation(count)]
                errors.append(error(inputs))
            inputs[:, own] = kept
            growth[name] = float(np.mean(errors) / usual - 1)
    return dict(sorted(growth.items(), key=lambda item: -item[1]))
