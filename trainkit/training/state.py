"""The loop's state, apart from tensors. Checkpoints store it, so a resumed run decides as an uninterrupted one does."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from trainkit.config.train import TrainConfig
from trainkit.runs.metrics import LOSS, metric_named
from trainkit.training.evaluate import Sums, figures_of
from trainkit.training.task import Task

FAR_BEHIND = 0.02  # as a share of the best score
PAST_BEST_EVALUATIONS = 5


@dataclass(frozen=True)
class State:
    step: int = 0  # updates made
    val_step: int | None = None  # the step of the latest evaluation
    sums: dict[str, float] = field(default_factory=dict)  # of that evaluation; none if it had values for each example
    metrics: dict[str, float] = field(default_factory=dict)
    covers_all: bool = False  # whether it covered the whole validation set, or only the evaluation subset
    warnings: list[str] = field(default_factory=list)
    score: float | None = None  # its train.metric on the evaluation subset, which chooses the best checkpoint
    best_score: float | None = None
    evaluations_since_best: int = 0
    evaluations_far_behind: int = 0  # the latest ones, in a row, whose score was FAR_BEHIND the best
    # If step 0 is evaluated: the metrics on the evaluation subset then, and at the latest evaluation.
    before: dict[str, float] = field(default_factory=dict)
    after: dict[str, float] = field(default_factory=dict)
    before_intervals: dict[str, list[float]] = field(default_factory=dict)  # if `measure` lists its `examples`

    def stepped(self) -> Self:
        return replace(self, step=self.step + 1)

    def scored(self, task: Task, sums: Sums, metric: str | None, covers_all: bool) -> Self:
        """After an evaluation on the evaluation subset."""
        state = self.measured(task, sums, covers_all)
        criterion = metric_named(metric or LOSS.name, task.declared_metrics)
        score = state.metrics.get(criterion.name)
        sign = criterion.sign
        is_best = score is not None and (self.best_score is None or sign * score < sign * self.best_score)
        best = self.best_score
        is_far_behind = score is not None and best is not None and sign * (score - best) > FAR_BEHIND * abs(best)
        return replace(
            state,
            val_step=self.step,
            after=state.metrics if self.before else {},
            sums={} if any(isinstance(value, list) for value in sums.values()) else sums,
            score=None if score is None else float(score),
            best_score=score if is_best else self.best_score,
            evaluations_since_best=0 if is_best else self.evaluations_since_best + 1,
            evaluations_far_behind=self.evaluations_far_behind + 1 if is_far_behind else 0,
        )

    def measured(self, task: Task, sums: Sums, covers_all: bool) -> Self:
        return replace(
            self, metrics=figures_of(task, sums), warnings=task.validation_warnings(sums), covers_all=covers_all
        )

    def info(self) -> dict[str, Any]:
        """Its part of checkpoint.json, where the metrics are stored as `figures`."""
        loop = {"figures" if name == "metrics" else name: value for name, value in asdict(self).items()}
        latest = self.metrics | {"val_step": self.val_step}
        return {"score": self.score if self.is_evaluated else None, "figures": latest, "loop": loop}

    @classmethod
    def from_info(cls, info: dict[str, Any]) -> Self:
        return cls(**{"metrics" if name == "figures" else name: value for name, value in info["loop"].items()})

    @property
    def is_evaluated(self) -> bool:
        return self.val_step == self.step

    @property
    def is_best(self) -> bool:
        return self.is_evaluated and self.evaluations_since_best == 0

    def is_out_of_patience(self, config: TrainConfig) -> bool:
        return config.patience is not None and self.evaluations_since_best >= config.patience

    def is_at_end(self, config: TrainConfig) -> bool:
        return self.step >= config.last_step or self.is_out_of_patience(config) or self.is_past_best(config)

    def is_past_best(self, config: TrainConfig) -> bool:
        """Plainly so: the best is in the first half of the steps so far, and the score has stayed well behind it."""
        is_long_ago = 2 * self.evaluations_since_best * config.eval_every >= self.step
        return bool(config.stop_past_best) and is_long_ago and self.evaluations_far_behind >= PAST_BEST_EVALUATIONS

    def is_finished(self, config: TrainConfig) -> bool:
        return self.is_at_end(config) and (bool(config.refit_steps) or (self.is_evaluated and self.covers_all))

    def is_multiple_of(self, every: int) -> bool:
        return bool(every and self.step and self.step % every == 0)
