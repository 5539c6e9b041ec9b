"""The keys of the `federated` block, which makes a config a job."""

from typing import Literal, Self

from pydantic import model_validator

from trainkit.config.section import BelowOne, Count, Positive, Section, derived, key

DEFAULT_DEADLINE = 180.0  # seconds


class FederatedConfig(Section):
    volunteers: Count = key(
        4, "The number of volunteers that `run` and `resume` simulate. A coordinator accepts any number.", le=256
    )
    k: Count = derived("The number of accepted updates that closes a round. Default: `volunteers`.", le=1000)
    rounds: Count = derived(
        "The number of rounds. Default: `train.steps` / `local_steps` rounded up, or else 20.", le=99_999
    )
    local_steps: Count = key(20, "Optimizer steps per volunteer per round, each of `train.batch` examples.", le=10**6)
    shards: Count = derived("The number of shards that the training data is split into. Default: `k`.", le=10**5)
    deadline: Positive | None = key(
        None,
        "Seconds from a round's first update until it closes with the updates received so far. Default: 180, or 5 "
        "seconds after the last active volunteer has sent its update.",
        le=10**7,
    )
    aggregator: Literal["mean", "median", "trimmed_mean", "clip"] = key(
        "mean", "How updates are combined. All but `mean` are robust to a minority of bad ones."
    )
    trim: float = key(0.25, "The fraction of values that `trimmed_mean` drops at each end.", ge=0, lt=0.5)
    outer_lr: Positive = key(0.7, "The outer optimizer's learning rate. 1 with no momentum is plain weight averaging.")
    outer_momentum: BelowOne = key(0.6, "The outer optimizer's Nesterov momentum.")
    compress: Literal["none", "int8"] = key("none", "`int8` sends quantised weight deltas, in both directions.")
    validation_gate: bool = key(
        True, "Evaluate each update, and refuse it if its loss is much worse than that of its starting weights."
    )
    keep_rounds: Count | Literal["all"] | None = key(
        None,
        "How many recent rounds keep the files that `aggregate` recomputes them from, or `all`. Default: as many as "
        "fit in 2 GB.",
    )

    @property
    def longest_wait(self) -> float:
        """The most seconds that a round stays open after its first update."""
        return self.deadline or DEFAULT_DEADLINE

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.k = self.k or self.volunteers
        self.shards = self.shards or self.k
        return self
