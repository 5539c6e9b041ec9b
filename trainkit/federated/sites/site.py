"""A site's turn: it scores the round's weights on the data that it holds back, trains, and protects its update."""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from trainkit.base.errors import TrainkitError
from trainkit.base.extras import require_extra
from trainkit.base.hashing import sha256_json
from trainkit.base.seeding import derive_seed
from trainkit.config.federated import SMALLEST_GROUP
from trainkit.config.schema import Config
from trainkit.federated.local_training import LocalTrainer, Volunteer
from trainkit.federated.protocol import secure_aggregation
from trainkit.federated.protocol.secure_aggregation import Group
from trainkit.federated.protocol.updates import vector_sha256
from trainkit.federated.protocol.weights import Arrays, Vector
from trainkit.federated.sites.budget import Budget
from trainkit.federated.sites.dp_sgd import PrivateTrainer
from trainkit.federated.sites.state import SiteState
from trainkit.runs.sites import Sums
from trainkit.training.evaluate import eval_subset, evaluate
from trainkit.training.runtime import Runtime
from trainkit.training.task import Task


class BudgetSpent(TrainkitError):
    """Another turn would take the site past its epsilon."""


@dataclass(frozen=True)
class SiteTurn:
    round: int
    weights: Vector
    group: Group | None
    terms: dict[str, Any]

    @property
    def id(self) -> str:
        """Turns with one id get the same update. With other members they must not: the two sums could be subtracted."""
        members = self.group and sorted(self.group.members)
        return sha256_json([self.round, vector_sha256(self.weights), self.terms, members])[:32]

    @property
    def mask_context(self) -> str:
        """Masks depend on it. So a coordinator that gives two sites different weights or terms gets a random sum."""
        return sha256_json([self.id, self.group and self.group.id])[:32]


class Site:
    def __init__(
        self, name: str, task: Task, model: nn.Module, config: Config, runtime: Runtime, state: SiteState
    ) -> None:
        if config.job.privacy:
            require_extra("privacy", "A job with differential privacy")
        self.name = name
        self.task = task
        self.state = state
        self.config = config
        self.budget = Budget(config, task.train_size, state) if config.job.privacy else None
        trainer_class = PrivateTrainer if self.budget else LocalTrainer
        self.trainer = trainer_class(task, model, config, runtime)
        self.volunteer = Volunteer(self.trainer)
        self.volunteer.restore(self._stored("volunteer"))
        if config.job.secure_aggregation:
            state.private_key = state.private_key or secure_aggregation.new_private_key()
        self.renew_nonce()

    @property
    def claims(self) -> dict[str, Any]:
        """What the coordinator is told of this site. Under secure aggregation, it is the site's entry in the group."""
        claims: dict[str, Any] = {"examples": self.task.train_size}
        if self.config.job.secure_aggregation:
            claims |= {"key": secure_aggregation.public_key(self.state.private_key), "nonce": self._nonce}
        return claims

    @property
    def epsilon(self) -> float | None:
        """What it has spent."""
        return self.budget.spent if self.budget else None

    def renew_nonce(self) -> None:
        """All masks depend on it, and it is never stored. So no copy of the state can lead to a mask being reused."""
        self._nonce = secrets.token_hex(16)
        self._used_contexts: set[str] = set()

    def score(self, weights: Vector) -> tuple[dict[str, Any], Sums]:
        """The metrics on its held-back examples, and the sums behind them."""
        if not self.task.val_size:
            return {}, {}
        trainer = self.trainer
        train = self.config.train
        self.volunteer.spec.load(trainer.model, weights)
        sums = evaluate(self.task, trainer.model, eval_subset(self.task, train), train, trainer.runtime, lambda _: None)
        metrics = self.task.figures(sums)
        counts = {
            metric.name: sums[metric.denominator]
            for metric in self.task.declared_metrics
            if metric.denominator and math.isfinite(metrics[metric.name])
        }
        return metrics, {name: (metrics[name] * count, count) for name, count in counts.items() if count}

    def train(self, turn: SiteTurn, after_step: Callable[[], None]) -> tuple[Arrays, float]:
        """The update, still without masks, and the training loss, which never leaves the site."""
        if self.budget:
            self._spend(self.budget, turn.round)
        last = self.state.last
        repeats = last["repeats"] + 1 if last.get("round") == turn.round else 0
        seed = derive_seed(self.config.seed, "site", self.name, repeats) % 2**31
        update, loss = self.volunteer.train(turn.weights, turn.round, None, seed, after_step)
        if self.budget:  # buffers get no noise, so they are sent back as they came
            parameter_count = self.volunteer.spec.parameter_count
            buffers = update["weights"][parameter_count:] if "weights" in update else update["buffers"]
            buffers[:] = turn.weights[parameter_count:]
        self._store(turn, update, repeats)
        return update, loss

    def stored_update(self, turn: SiteTurn) -> Arrays | None:
        """Sending it again costs no privacy, and gives the job the weights that it would have had with no restart."""
        if self.state.last.get("context") != turn.id:
            return None
        return {name: tensor.numpy() for name, tensor in self._stored("update").items()} or None

    def forget_update(self) -> None:
        self.state.last = self.state.last | {"context": None}
        self.state.save()

    def has_used_masks(self, turn: SiteTurn) -> bool:
        """If so it may send only the stored update, since two under one mask would reveal their difference."""
        return turn.mask_context in self._used_contexts

    def check_group(self, group: Group | None) -> Group:
        is_large = group and len(set(group.keys.values())) >= SMALLEST_GROUP
        if not (group and is_large and group.members.get(self.name) == self.claims):
            raise TrainkitError(
                f"The coordinator's group lacks this site's key, or has under {SMALLEST_GROUP} sites. "
                "Nothing was sent. Does another machine use this site's invite?"
            )
        if group.max_examples != self.config.job.max_examples:
            raise TrainkitError("The group's federated.max_examples is not the recipe's. Nothing was sent.")
        return group

    def masked(self, update: Arrays, turn: SiteTurn) -> Arrays:
        """The update as it may leave the site."""
        if not self.config.job.secure_aggregation:
            return update
        group = self.check_group(turn.group)
        self._used_contexts.add(turn.mask_context)
        difference = update["weights"] - turn.weights
        share = group.share_of(self.name)
        return secure_aggregation.masked(
            difference, share, self.name, self.state.private_key, group.keys, turn.mask_context
        )

    def _spend(self, budget: Budget, round_number: int) -> None:
        noise = budget.noise_for(round_number)
        if noise is None:
            raise BudgetSpent(
                f"{self.name} has spent epsilon {budget.spent:.3f} of {budget.epsilon:g}, and another round would "
                "exceed that. It trains this job no further."
            )
        assert isinstance(self.trainer, PrivateTrainer)
        self.trainer.noise_multiplier = noise
        budget.spend(noise)

    def _store(self, turn: SiteTurn, update: Arrays, repeats: int) -> None:
        """With the optimizer's state, from which the next round goes on after a restart."""
        if self.state.folder:
            tensors = {f"update.{name}": torch.from_numpy(array) for name, array in update.items()}
            tensors |= {f"volunteer.{name}": tensor for name, tensor in self.volunteer.state_if_accepted().items()}
            content = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
            self.state.save_update(content, context=turn.id, round=turn.round, repeats=repeats)

    def _stored(self, part: str) -> dict[str, Tensor]:
        content = self.state.last_update()
        tensors = safetensors.torch.load(content) if content else {}
        return {name.removeprefix(f"{part}."): tensors[name] for name in tensors if name.startswith(f"{part}.")}
