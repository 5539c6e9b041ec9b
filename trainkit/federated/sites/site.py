"""A site's turn: it scores the round's weights on the data that it holds back, trains, and protects its update."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from trainkit.base.errors import InputError, TrainkitError
from trainkit.base.extras import require_extra
from trainkit.base.hashing import sha256_json
from trainkit.base.seeding import derive_seed
from trainkit.config.federated import SMALLEST_GROUP
from trainkit.config.schema import Config
from trainkit.federated import masks
from trainkit.federated.group import Group
from trainkit.federated.sites.dp_sgd import History, PrivateTrainer, epsilon_of
from trainkit.federated.sites.state import SiteState
from trainkit.federated.updates import vector_sha256
from trainkit.federated.volunteer import LocalTrainer, Volunteer
from trainkit.federated.weights import Arrays, Vector
from trainkit.runs.metrics import DENOMINATORS
from trainkit.runs.sites import Sums
from trainkit.training.evaluate import eval_subset, evaluate
from trainkit.training.runtime import Runtime
from trainkit.training.task import Task


class BudgetSpent(TrainkitError):
    """Another turn would take the site past its epsilon."""


@dataclass(frozen=True)
class SiteTurn:
    number: int
    weights: Vector
    group: Group | None

    @property
    def context(self) -> str:
        """Masks depend on it. So a coordinator that gives two sites different weights gets a random sum."""
        return sha256_json([self.number, vector_sha256(self.weights), self.group and self.group.id])[:32]


def terms_of(config: Config) -> dict[str, Any]:
    """The protections that a job promises its sites. Empty if it has none."""
    return {
        key: value for key, value in config.job.to_dict().items() if key in ("privacy", "secure_aggregation") and value
    }


class Site:
    def __init__(
        self, name: str, task: Task, model: nn.Module, config: Config, runtime: Runtime, state: SiteState
    ) -> None:
        if terms := terms_of(config):
            require_extra("privacy", "A job with secure aggregation or differential privacy")
        if state.terms and state.terms != terms:
            raise InputError(f"This site joined the job with {state.terms}, and it now has {terms}. Nothing was sent.")
        self.name, self.task, self.state, self._config = name, task, state, config
        self.trainer = (PrivateTrainer if config.job.privacy else LocalTrainer)(task, model, config, runtime)
        self.volunteer = Volunteer(self.trainer)
        state.terms = terms
        if config.job.secure_aggregation:
            state.private_key = state.private_key or masks.new_private_key()
        state.save()

    @property
    def key(self) -> str | None:
        return masks.public_key(self.state.private_key) if self.state.private_key else None

    @property
    def epsilon(self) -> float | None:
        """What it has spent."""
        privacy = self._config.job.privacy
        return epsilon_of(self.state.history, privacy.delta) if privacy else None

    def score(self, weights: Vector) -> tuple[dict[str, Any], Sums]:
        """The metrics on its held-back examples, and the sums that may be reported. None is of a single example."""
        if not self.task.val_size:
            return {}, {}
        trainer, train = self.trainer, self._config.train
        self.volunteer.layout.load(trainer.model, weights)
        sums = evaluate(self.task, trainer.model, eval_subset(self.task, train), train, trainer.runtime, lambda _: None)
        metrics = self.task.figures(sums)
        counts = {name: sums[over] for name, over in DENOMINATORS.items() if math.isfinite(metrics.get(name, math.nan))}
        return metrics, {name: (metrics[name] * count, count) for name, count in counts.items() if count}

    def train(self, turn: SiteTurn, after_step: Callable[[], None]) -> tuple[Arrays, float]:
        """The update as it may leave the site, and the training loss, which may not. The caller saves the state."""
        history, earlier = self._history_after_turn(), self.state.contexts.get(str(turn.number), [])
        group = self._checked(turn.group) if self._config.job.secure_aggregation else None
        assert not (group and turn.context in earlier), "two updates under one mask would reveal their difference"
        seed = derive_seed(self._config.seed, "site", self.name, len(earlier)) % 2**31
        update, loss = self.volunteer.train(turn.weights, turn.number, None, seed, after_step)
        if self._config.job.privacy:  # buffers get no noise, so they are sent back as they came
            trained = self.volunteer.layout.trained
            (update["weights"][trained:] if "weights" in update else update["buffers"])[:] = turn.weights[trained:]
        self.state.history, self.state.contexts[str(turn.number)] = history, [*earlier, turn.context]
        if group:
            difference, share = update["weights"] - turn.weights, group.share_of(self.name)
            update = masks.masked(difference, share, self.name, self.state.private_key, group.keys, turn.context)
        return update, loss

    def has_used_masks(self, turn: SiteTurn) -> bool:
        return bool(turn.group) and turn.context in self.state.contexts.get(str(turn.number), [])

    def change_key(self) -> None:
        self.state.private_key = masks.new_private_key()
        self.state.save()

    def _history_after_turn(self) -> History:
        if not isinstance(trainer := self.trainer, PrivateTrainer):
            return []
        mechanism, steps, history = (trainer.noise_multiplier, trainer.rate), self.volunteer.steps, self.state.history
        if history and tuple(history[-1][:2]) == mechanism:
            history, steps = history[:-1], steps + history[-1][2]
        if epsilon_of(history := [*history, (*mechanism, steps)], trainer.privacy.delta) > trainer.privacy.epsilon:
            raise BudgetSpent(
                f"{self.name} has spent epsilon {self.epsilon:.3f} of {trainer.privacy.epsilon:g}, and another round "
                "would exceed that. It trains this job no further."
            )
        return history

    def _checked(self, group: Group | None) -> Group:
        own = {"key": self.key, "examples": self.task.train_size}
        if not group or len(set(group.keys.values())) < SMALLEST_GROUP or group.members.get(self.name) != own:
            raise TrainkitError(
                f"The coordinator's group lacks this site's key, or has under {SMALLEST_GROUP} sites. "
                "Nothing was sent. Does another machine use this site's invite?"
            )
        return group
