"""The keys of the `federated` block, which makes a config a job."""

from typing import Literal, Self

from pydantic import model_validator

from trainkit.config.section import BelowOne, Count, Positive, Section, derived, key

DEFAULT_DEADLINE = 180.0  # seconds


class FederatedConfig(Section):
    volunteers: Count = key(4, "How many `run` and `resume` simulate. A coordinator takes all who come.", le=256)
    k: Count = derived("Accepted updates that close a round. Default: `volunteers`.", le=1000)
    rounds: Count = derived("Default: what `train.steps` comes to, or 20.", le=99_999)
    local_steps: Count = key(20, "Steps that a volunteer makes in a round, each of `train.batch` examples.", le=10**6)
    shards: Count = derived("The parts that the training data is cut into. Default: `k`.", le=10**5)
    deadline: Positive | None = key(
        None,
        "Seconds after its first update at which a round closes with what it has. Default: 180, or 5 seconds after "
        "the last volunteer who is present has delivered.",
        le=10**7,
    )
    aggregator: Literal["mean", "median", "trimmed_mean", "clip"] = key("mean", "All but `mean` resist a bad minority.")
    trim: float = key(0.25, "The share that `trimmed_mean` drops at each end.", ge=0, lt=0.5)
    outer_lr: Positive = key(0.7, "The rate of the outer step. With 1 and no momentum, the weights are just averaged.")
    outer_momentum: BelowOne = key(0.6, "Its Nesterov momentum.")
    compress: Literal["none", "int8"] = key("none", "`int8` sends quantised differences, both ways.")
    validation_gate: bool = key(
        True, "Score each update, and refuse one that is much worse than the weights it came from."
    )
    keep_rounds: Count | Literal["all"] | None = key(
        None, "Newest rounds that keep what `aggregate` needs to work them out again; or `all`. Default: 2 GB of them."
    )

    @property
    def longest_wait(self) -> float:
        """Seconds after its first update by which a round has closed."""
        return self.deadline or DEFAULT_DEADLINE

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.k = self.k or self.volunteers
        self.shards = self.shards or self.k
        return self
