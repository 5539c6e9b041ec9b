"""How long a run will take, from the time that its steps and its evaluations have taken so far."""

from trainkit.config.train import TrainConfig


class TimeLeft:
    def __init__(self, config: TrainConfig) -> None:
        self._config = config
        self._first: float | None = None  # seconds a step at the first timing, which includes warming up
        self.steps = 0  # timed after those
        self.seconds = 0.0
        self.evaluation_seconds = 0.0  # of the latest evaluation, with its predictions

    def add_steps(self, count: int, seconds: float) -> None:
        if self._first is None:
            self._first = seconds / count
        else:
            self.steps += count
            self.seconds += seconds

    def at(self, step: int) -> float | None:
        if self._first is None:
            return None
        last, every = self._config.last_step, self._config.eval_every
        evaluations = (step < last) + ((last - 1) // every - step // every if every and step < last else 0)
        step_seconds = self.seconds / self.steps if self.steps else self._first
        return max(0, last - step) * step_seconds + evaluations * self.evaluation_seconds
