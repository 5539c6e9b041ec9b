"""The keys of the `federated` block, which makes a config a job."""

from pathlib import PureWindowsPath
from typing import Annotated, Literal, Self

from pydantic import field_validator, model_validator

from trainkit.config.section import (
    BelowOne,
    Conflict,
    Count,
    Fixed,
    Names,
    NotNegative,
    Positive,
    Section,
    derived,
    key,
)

DEFAULT_DEADLINE = 180.0  # seconds
DEFAULT_DENSITY = 0.18
DEFAULT_LABEL_SKEW = 0.5
SMALLEST_GROUP = 3  # of two sites, each could subtract its own update from the sum


def is_site_name(name: str) -> bool:
    return 1 <= len(name) <= 60 and name.isprintable() and name == name.strip()


class Privacy(Section):
    epsilon: Positive = key(3.0, "Each site's budget for the whole job. Lower is more private.", ge=0.2, le=1000)
    delta: float = key(1e-5, "A site lowers it to 0.1 / the number of its records, if that is less.", ge=1e-12, lt=1)
    clip: Positive = key(1.0, "The largest L2 norm of one record's gradient.")


class FederatedConfig(Section):
    volunteers: Count = key(
        4, "The number of volunteers that `run` and `resume` simulate. A coordinator accepts any number.", le=256
    )
    k: Count = derived("The number of accepted updates that closes a round. Default: `volunteers`.", le=1000)
    rounds: Count = derived(
        "The number of rounds. Default: `train.steps` / `local_steps` rounded up, or else 20.", le=99_999
    )
    local_steps: Count = key(20, "Optimizer steps per volunteer per round, each of `train.batch` examples.", le=10**6)
    shards: Annotated[Count, Fixed("the recorded rounds used those shards")] = derived(
        "The number of shards that the training data is split into. Default: `k`.", le=10**5
    )
    deadline: Positive | None = key(
        None,
        "Seconds from a round's first update until it closes with the updates received so far. Default: 180, or 5 "
        "seconds after the last active volunteer has sent its update; but named `sites` with `local_data` are "
        "always waited for.",
        le=10**7,
    )
    aggregator: Literal["mean", "median", "trimmed_mean", "clip"] = key(
        "mean", "How updates are combined. All but `mean` are robust to a minority of bad ones."
    )
    trim: float = key(0.25, "The fraction of values that `trimmed_mean` drops at each end.", ge=0, lt=0.5)
    outer_optimizer: Literal["nesterov", "muon"] | None = key(
        None,
        "`muon` also orthogonalises the outer step of each hidden layer's matrix, and keeps its norm. It speeds up "
        "a transformer that is trained from scratch. Default: `nesterov`.",
    )
    outer_lr: Positive = key(0.7, "The outer optimizer's learning rate. 1 with no momentum is plain weight averaging.")
    outer_momentum: BelowOne = key(0.6, "The outer optimizer's Nesterov momentum.")
    momentum_schedule: Literal["constant", "ramp"] | None = key(
        None,
        "`ramp` raises the outer momentum from 0 over the first half of the rounds, and lowers it to 0 over the last "
        "quarter. Default: `constant`.",
    )
    proximal: NotNegative | None = key(
        None, "FedProx's mu: the strength of an L2 penalty on the distance from the round's starting weights."
    )
    compress: Literal["none", "int8", "sparse"] = key(
        "none", "`int8` sends quantised weight deltas, in both directions. `sparse` sends only the largest ones."
    )
    density: float | None = key(
        None, f"The fraction of the deltas that `sparse` sends. Default: {DEFAULT_DENSITY}.", gt=0, le=1
    )
    validation_gate: bool = key(
        True,
        "Evaluate each update, and refuse it if its loss is much worse than that of its starting weights. "
        "With `local_data` the default is `false`, since an honest site's data may differ from the sample.",
    )
    keep_rounds: Count | Literal["all"] | None = key(
        None,
        "How many recent rounds keep the files that `aggregate` recomputes them from, or `all`. Default: as many as "
        "fit in 2 GB.",
    )
    sites: Names | None = key(
        None, "The names of the only sites that may train. Each needs its own invite: `job invite --name SITE`."
    )
    local_data: Annotated[bool | None, Fixed("a run has one data set")] = key(
        None, "Each site trains on its own files. `data.path` is then a sample that may be shared."
    )
    site_paths: Names | None = key(
        None,
        "The files from which `run` simulates sites: one for each, or one to be split. Default: `data.path` is split.",
    )
    label_skew: Annotated[float | None, Fixed("a run has one data set")] = key(
        None,
        "When one file is split into sites: the fraction of its examples that are split by label and not at random. "
        f"Default: {DEFAULT_LABEL_SKEW}.",
        ge=0,
        le=1,
    )
    max_examples: Count | None = key(
        None, "The most examples that a site counts for in the mean. Default: four times the round's median."
    )
    secure_aggregation: Annotated[bool | None, Fixed("the sites joined on those terms")] = key(
        None, "Sites mask their updates, so that the coordinator learns only their sum."
    )
    privacy: Annotated[Privacy | None, Fixed("the sites joined on those terms")] = key(
        None, "DP-SGD at each site; see below. It needs the extra `privacy`."
    )

    @property
    def longest_wait(self) -> float:
        """The most seconds that a round stays open after its first update."""
        return self.deadline or DEFAULT_DEADLINE

    @property
    def sent_density(self) -> float | None:
        """None unless the updates are sparse."""
        return self.density or DEFAULT_DENSITY if self.compress == "sparse" else None

    @property
    def validates_on_whole_sample(self) -> bool:
        """It does unless the simulated sites are split from the sample. A coordinator sets `site_paths` to []."""
        return self.site_paths is not None

    @property
    def splits_off_sample(self) -> bool:
        """Whether `data.path` holds protected records, and only its validation split stands for the public sample."""
        return bool(self.privacy) and not self.validates_on_whole_sample

    @property
    def site_names(self) -> list[str]:
        """Sites that are not named are called after their files, or else numbered."""
        stems = [PureWindowsPath(path).name.partition(".")[0][:60] for path in self.site_paths or []]
        are_names = len(set(stems)) == self.volunteers > 1 and all(map(is_site_name, stems))
        return self.sites or (stems if are_names else [f"site-{number + 1}" for number in range(self.volunteers)])

    @property
    def protects_records(self) -> bool:
        return bool(self.privacy or self.secure_aggregation)

    @property
    def waits_for_sites(self) -> bool:
        """Whether a round waits for its named sites however long they take, so that a restart changes nothing."""
        return bool(self.local_data and self.sites and not self.deadline)

    def momentum_in(self, number: int) -> float:
        """Early updates all point one way, so that momentum would overshoot. Late ones are mostly noise."""
        if self.momentum_schedule != "ramp":
            return self.outer_momentum
        return self.outer_momentum * min(1, 2 * number / self.rounds, 4 * (self.rounds - 1 - number) / self.rounds)

    @field_validator("sites")
    @classmethod
    def _are_names(cls, names: list[str] | None) -> list[str] | None:
        if names is not None and not (0 < len(set(names)) == len(names) <= 256 and all(map(is_site_name, names))):
            raise ValueError("should be 1 to 256 different names, each of 1 to 60 printable characters")
        return names

    @model_validator(mode="after")
    def _complete(self) -> Self:
        for name in ("site_paths", "label_skew", "max_examples", "secure_aggregation", "privacy"):
            if getattr(self, name) and not self.local_data:
                raise Conflict(name, "is for sites with their own data. Add federated.local_data=true.")
        if self.density and self.compress != "sparse":
            raise Conflict("density", "is for federated.compress=sparse. Remove it.")
        if self.local_data and "validation_gate" not in self.model_fields_set:
            self.validation_gate = False
        if len(files := self.site_paths or []) > 1:
            if self.sites and len(self.sites) != len(files):
                raise Conflict(
                    "site_paths", f"has {len(files)} files, and federated.sites has {len(self.sites)} names."
                )
            self.volunteers = len(files)
        if self.secure_aggregation:
            self.sites = self.site_names
            self._check_secure_aggregation(self.sites)
            self.k = len(self.sites)
        if self.sites:
            self.volunteers = len(self.sites)
            self.k = min(self.k or len(self.sites), len(self.sites))
        self.k = self.k or self.volunteers
        self.shards = self.shards or self.k
        return self

    def _check_secure_aggregation(self, sites: list[str]) -> None:
        if len(sites) < SMALLEST_GROUP:
            raise Conflict(
                "secure_aggregation",
                f"needs {SMALLEST_GROUP} sites or more, and there are {len(sites)}. Add a site, or for a new job set "
                "federated.secure_aggregation=false.",
            )
        allowed = {"aggregator": "mean", "compress": "none", "validation_gate": False}
        for name, value in allowed.items():
            if getattr(self, name) != value:
                raise Conflict(
                    name, f"needs single updates, which secure aggregation hides. Set it to {str(value).lower()}."
                )
        if self.deadline:
            raise Conflict("deadline", "cannot go with secure aggregation, whose rounds wait for all sites. Remove it.")
