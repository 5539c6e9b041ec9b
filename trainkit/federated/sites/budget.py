"""A site's privacy budget: what it has spent, and the noise with which the rest lasts to the end of the job.

Costs are in Rényi differential privacy (RDP), as a value for each order. They add up, and Opacus computes them.
"""

import bisect
import warnings
from functools import cache

import numpy as np
from numpy.typing import NDArray

from trainkit.base.errors import InputError
from trainkit.config.schema import Config
from trainkit.federated.sites.dp_sgd import sampling_rate
from trainkit.federated.sites.state import SiteState
from trainkit.runs.sites import RDP_ORDERS

# Times the planned noise, up to twice as much. Updates with more would do the model little good.
NOISE_FACTORS = [1.01**power for power in range(71)]

Cost = NDArray[np.float64]


class Budget:
    """The amounts are in `state`, which the caller saves."""

    def __init__(self, config: Config, records: int, state: SiteState) -> None:
        assert config.job.privacy
        self.epsilon = config.job.privacy.epsilon
        self.delta = min(config.job.privacy.delta, 0.1 / records)  # at 1 / records, a whole record may be given away
        self.rate = sampling_rate(config, records)
        self.planned_noise = _noise_multiplier(self.epsilon, self.delta, self.rate, config.train.steps)
        self._rules = config.job
        self._state = state

    @property
    def cost(self) -> Cost:
        own = (_cost_of_step(noise, rate) * steps for noise, rate, steps in self._state.history)
        return sum(own, np.array(self._state.inherited or [0.0] * len(RDP_ORDERS)))

    @property
    def spent(self) -> float:
        return self._epsilon_of(self.cost)

    def raise_to(self, recorded: list[float]) -> None:
        """Take on what the coordinator has recorded and the state lacks. Nothing that it says can lower the cost."""
        lacking = np.fmax(np.array(recorded) - self.cost, 0)
        self._state.inherited = (lacking + (self._state.inherited or 0)).tolist()

    def noise_for(self, round_number: int) -> float | None:
        """The least noise, from the planned one up, that lasts from that round to the end.

        If none does, it is the most. None if even that would take this round past the budget.
        """
        rounds_left = self._rules.rounds - round_number
        if self._affords(self.planned_noise, rounds_left):
            return self.planned_noise
        choices = [self.planned_noise * factor for factor in NOISE_FACTORS]
        least = bisect.bisect_left(choices, True, key=lambda noise: self._affords(noise, rounds_left))
        noise = choices[min(least, len(choices) - 1)]
        return noise if self._affords(noise, 1) else None

    def spend(self, noise: float) -> None:
        """For one round."""
        history = self._state.history
        steps = self._rules.local_steps
        if history and tuple(history[-1][:2]) == (noise, self.rate):
            steps += history[-1][2]
            history = history[:-1]
        self._state.history = [*history, (noise, self.rate, steps)]

    def _affords(self, noise: float, rounds: int) -> bool:
        more = _cost_of_step(noise, self.rate) * rounds * self._rules.local_steps
        return self._epsilon_of(self.cost + more) <= self.epsilon

    def _epsilon_of(self, cost: Cost) -> float:
        from opacus.accountants.analysis.rdp import get_privacy_spent

        if not cost.any():
            return 0.0
        with warnings.catch_warnings(action="ignore"):  # that a wider range of orders could give a lower epsilon
            return float(get_privacy_spent(orders=RDP_ORDERS, rdp=cost, delta=self.delta)[0])


@cache
def _cost_of_step(noise: float, rate: float) -> Cost:
    """It can take a second, and Opacus's own accountant would compute it again for every epsilon."""
    from opacus.accountants.analysis.rdp import compute_rdp

    return np.asarray(compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=RDP_ORDERS))


@cache
def _noise_multiplier(epsilon: float, delta: float, rate: float, steps: int) -> float:
    from opacus.accountants.utils import get_noise_multiplier

    try:
        with warnings.catch_warnings(action="ignore"):
            return float(
                get_noise_multiplier(target_epsilon=epsilon, target_delta=delta, sample_rate=rate, steps=steps)
            )
    except ValueError:
        raise InputError("No amount of noise gives that federated.privacy. Raise its epsilon or delta.") from None
